"""Filters and draws, against transformers, against a plain version, and by their distribution."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from valuetree.decode import sampling
from valuetree.decode.candidates import RowRule, Shortlister
from valuetree.decode.draw_rule import Rule

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
}
FILTERS = [
    {},
    {"temperature": 0.6},
    {"top_k": 4},
    {"top_p": 0.5},
    {"top_p": 0.01},
    {"min_p": 0.2},
    {"typical_p": 0.6},
    {"top_k": 9, "top_p": 0.8, "temperature": 2.0},
    {"top_p": 0.9, "min_p": 0.05, "typical_p": 0.7},
]


def random_logits(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)) * 1.5


def warped(logits, filters):
    own = [WARPERS[name](filters[name]) for name in WARPERS if name in filters]
    return transformers.LogitsProcessorList(own)(None, logits[None]).softmax(1)[0]


def keys(seeds, positions):
    return torch.from_numpy(sampling.noise_keys(*np.broadcast_arrays(seeds, positions)))


def candidates(logits, filters, **more):
    rules = [RowRule(Rule(**each, **more)) for each in filters]
    return Shortlister(rules, logits.device).of_logits([], logits.clone())


@pytest.mark.parametrize("filters", FILTERS)
def test_draws_follow_transformers_warpers(filters):
    logits = random_logits(23)
    logits[7] = -torch.inf
    expected = warped(logits, filters)
    found = candidates(logits.repeat(40_000, 1), [filters] * 40_000)
    tokens, logprobs = sampling.draw(found.logits, found.tokens, keys(np.arange(40_000), 3))
    shares = tokens[:, 0].bincount(minlength=23) / 40_000
    assert not shares[expected == 0].any()
    torch.testing.assert_close(shares, expected, atol=0.008, rtol=0)
    torch.testing.assert_close(logprobs.exp(), expected[tokens])


@pytest.mark.parametrize("spread", [0.3, 1, 3])
@pytest.mark.parametrize("name", ["top_p", "typical_p"])
def test_a_large_vocabulary_keeps_the_tokens_that_transformers_keeps(name, spread):
    logits = spread * random_logits(6, 5000)
    filters = [{name: mass} for mass in (0.1, 0.5, 0.9, 0.99, 0.999)] + [{}]
    found = candidates(logits, filters).logits > -torch.inf
    expected = torch.stack(list(map(warped, logits, filters))) > 0
    assert (found != expected).sum(1).max() <= 1  # Rounding may move the last one.


def test_rows_with_other_filters_share_a_call():
    logits = random_logits(len(FILTERS), 40)
    found = candidates(logits, FILTERS, branching=40)
    chances = torch.zeros_like(logits).scatter(1, found.tokens, found.logits.softmax(1))
    torch.testing.assert_close(chances, torch.stack(list(map(warped, logits, FILTERS))))


def test_a_draw_is_the_gumbel_maximum_under_the_same_noise():
    logits = random_logits(200, 30)
    tokens = torch.arange(100, 130).expand(200, -1)
    own_keys = keys(np.arange(200), 0)
    expected = (logits.double() - sampling.noise(own_keys, tokens).double().log()).argmax(1) + 100
    assert torch.equal(sampling.draw(logits, tokens, own_keys)[0][:, 0], expected)
    # A token's noise is its own, wherever it stands in the shortlist.
    assert torch.equal(sampling.draw(logits.flip(1), tokens.flip(1), own_keys)[0][:, 0], expected)


def test_noise_is_exponential_and_new_at_each_seed_position_and_token():
    seeds, positions = np.divmod(np.arange(40_000), 200)
    noise = sampling.noise(keys(seeds, positions), torch.arange(8)).view(200, 200, 8)
    assert (float(noise.mean()), float(noise.std())) == pytest.approx((1, 1), abs=0.01)
    for dimension in range(3):
        pair = torch.stack([noise.flatten(), noise.roll(1, dimension).flatten()])
        assert abs(pair.corrcoef()[0, 1]) < 0.01


@given(width=st.integers(1, 9000), k=st.integers(1, 12), last_is_best=st.booleans())
def test_top_k_by_blocks_is_exact(width, k, last_is_best):
    order = torch.randperm(3 * width, generator=torch.Generator().manual_seed(width))
    scores = order.view(3, width).float()
    scores[:, -1] += 1e5 * last_is_best
    expected = tuple(scores.topk(min(k, width)))
    torch.testing.assert_close(tuple(sampling.best(scores, k)), expected, atol=0, rtol=0)
