"""The baselines and the contrastive methods."""

from collections import Counter
from functools import cache
from math import log

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import decoding, plain, tiny
from tests.support.toy import Toy, fold
from valuetree.decode.backends.choose import verified
from valuetree.decode.methods.best_of_n import BestOfN
from valuetree.decode.methods.contrastive_decoding import ContrastiveDecoding
from valuetree.decode.methods.contrastive_search import ContrastiveSearch
from valuetree.decode.methods.guided import Guided
from valuetree.decode.methods.sample import Greedy, Sample
from valuetree.decode.methods.stepwise_value import StepwiseValue

TOKEN = st.integers(0, tiny.VOCABULARY - 1)
PROMPTS = st.lists(
    st.lists(TOKEN, min_size=1, max_size=6) | st.lists(TOKEN, min_size=66, max_size=70),
    min_size=1,
    max_size=3,
)


@cache
def pair(kind, seed=0, **changes):
    model = tiny.language_model(kind, seed, **changes)
    return model, verified(model)


def shares(found, size):
    counts = Counter(tokens[0] for tokens in found.values())
    return [counts[token] / len(found) for token in range(size)]


@pytest.mark.parametrize("kind", ["gpt2", "opt", "llama", "gemma2"])
def test_greedy_equals_transformers(kind):
    model, network = pair(kind)
    prompts = [[5], [9, 4, 17, 6], list(range(3, 30))]
    for (number, _), tokens in decoding.decode(
        decoding.roles(network), Greedy(), prompts, 25, [tiny.EOS]
    ).items():
        ids = torch.tensor([prompts[number]])
        assert (
            tokens
            == model.generate(
                ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=25
            )[0, ids.shape[1] :].tolist()
        )


@pytest.mark.parametrize("guide", ["critic", "reward"])
def test_best_of_n_keeps_the_best_finished_candidate(guide):
    judge = Toy()
    models = decoding.roles(
        Toy(), judge, reward=lambda prefixes: judge.values(prefixes)[:, 0].tolist()
    )
    [tokens] = decoding.decode(
        models, BestOfN(candidates=9, guide=guide), [[1]], 6, stop=[4]
    ).values()
    assert len(judge.asked) == 9
    assert all(len(text) == 7 or text[-1] == 4 for text in judge.asked)
    assert (1, *tokens) == max(judge.asked, key=lambda text: np.sin(0.11 * fold(text)))


@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_stepwise_value_samples_with_values_as_logits(weight):
    policy = Toy(lambda tokens: [log(0.5), log(0.3), log(0.15), log(0.05)])
    found = decoding.decode(
        decoding.roles(policy, Toy()),
        StepwiseValue(branching=3, policy_weight=weight),
        [[2]],
        1,
        samples=6000,
        batch_size=6000,
    )
    values = torch.tensor([np.sin(0.11 * ((31 * 220 + token + 1) % 9973)) for token in range(3)])
    expected = (values + weight * torch.tensor([0.5, 0.3, 0.15]).log()).softmax(0)
    assert shares(found, 4) == pytest.approx([*expected.tolist(), 0], abs=0.02)


def test_sample_draws_at_its_temperature_among_its_top_k():
    policy = Toy(lambda tokens: [log(0.4), log(0.3), log(0.2), log(0.1)])
    method = Sample(temperature=0.5, top_k=3)
    found = decoding.decode(decoding.roles(policy), method, [[2]], 1, samples=3000, batch_size=3000)
    assert shares(found, 4) == pytest.approx([16 / 29, 9 / 29, 4 / 29, 0], abs=0.025)


def test_a_banned_token_is_never_sampled():
    found = decoding.decode(
        decoding.roles(Toy(lambda tokens: [9.0, 0.0, 0.0])),
        Sample(),
        [[1]],
        8,
        stop=[0],
        samples=20,
        banned=frozenset([0]),
    )
    assert all(len(tokens) == 8 and 0 not in tokens for tokens in found.values())


@given(
    settings=st.builds(
        ContrastiveDecoding,
        alpha=st.sampled_from([0.0, 0.1, 0.6]),
        amateur_temperature=st.sampled_from([0.5, 1.0]),
        amateur_context=st.sampled_from(["last-token", "full"]),
        num_beams=st.integers(1, 4),
    ),
    kind=st.sampled_from(["gpt2", "llama"]),
    prompts=PROMPTS,
    stop=st.sets(TOKEN, max_size=5),
)
def test_contrastive_decoding_equals_a_plain_version(settings, kind, prompts, stop):
    (expert, policy), (amateur, weak) = pair(kind), pair("gpt2", 1)
    weak.last_token_only = settings.amateur_context == "last-token"
    for (number, _), tokens in decoding.decode(
        decoding.roles(policy, amateur=weak), settings, prompts, 5, stop
    ).items():
        assert tokens == plain.contrastive_decoding(
            expert, amateur, prompts[number], 5, stop, settings
        )


@given(
    settings=st.builds(
        ContrastiveSearch,
        branching=st.integers(1, 5),
        penalty_alpha=st.sampled_from([0.0, 0.3, 0.6, 0.9]),
    ),
    kind=st.sampled_from(["gpt2", "llama"]),
    prompts=PROMPTS,
    stop=st.sets(TOKEN, max_size=3),
)
def test_contrastive_search_equals_a_plain_version(settings, kind, prompts, stop):
    model, network = pair(kind)
    for (number, _), tokens in decoding.decode(
        decoding.roles(network), settings, prompts, 5, stop
    ).items():
        assert tokens == plain.contrastive_search(model, prompts[number], 5, stop, settings)


def contrast(expert, amateur, samples=1, **settings):
    networks = [Toy(lambda tokens, each=each: list(map(log, each))) for each in (expert, amateur)]
    method = ContrastiveDecoding(amateur_temperature=1, **settings)
    return decoding.decode(
        decoding.roles(networks[0], amateur=networks[1]),
        method,
        [[0]],
        1,
        samples=samples,
        batch_size=samples,
    )


def test_the_mask_fixes_a_false_positive():
    # The ratios are 1, 2, 0.5 and 1000: a token that neither model believes in wins.
    expert, amateur = [0.4, 0.4, 0.199, 1e-3], [0.4, 0.2, 0.399999, 1e-6]
    assert contrast(expert, amateur, alpha=0) == {(0, 0): [3]}
    assert contrast(expert, amateur, alpha=0.1) == {(0, 0): [1]}  # 0.001 < 0.1 x 0.4


def test_the_mask_fixes_a_false_negative():
    # Both models are sure of token 0, as of "corn" after "uni", so its ratio of 0.99 loses.
    expert, amateur = [0.97, 0.02, 0.01], [0.98, 0.01, 0.01]
    assert contrast(expert, amateur, alpha=0) == {(0, 0): [1]}
    assert contrast(expert, amateur, alpha=0.1) == {(0, 0): [0]}  # 0.02 < 0.1 x 0.97


def test_contrastive_sampling_is_in_proportion_to_the_ratios():
    found = contrast(
        [0.4, 0.4, 0.199, 1e-3], [0.4, 0.2, 0.399999, 1e-6], samples=5000, do_sample=True
    )
    assert shares(found, 4) == pytest.approx([1 / 3.5, 2 / 3.5, 0.5 / 3.5, 0], abs=0.02)


@pytest.mark.parametrize("strength", [0.0, 1.5])
def test_guided_tilts_the_likeliest_tokens_by_their_advantages(strength):
    policy, critic = Toy(lambda tokens: [log(0.5), log(0.3), log(0.15), log(0.05)]), Toy()
    found = decoding.decode(
        decoding.roles(policy, critic),
        Guided(branching=3, strength=strength),
        [[2]],
        1,
        samples=6000,
        batch_size=6000,
    )
    values = torch.tensor([np.sin(0.11 * fold([2, token])) for token in range(3)])
    expected = (strength * values + torch.tensor([0.5, 0.3, 0.15]).log()).softmax(0)
    assert shares(found, 4) == pytest.approx([*expected.tolist(), 0], abs=0.02)
