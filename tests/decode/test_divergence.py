"""`kl`, against its definition."""

from math import log

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM

import valuetree
from tests.support import plain, tiny
from valuetree.storage.checkpoints import open_checkpoint

IDS = tiny.tokenizer()("we").input_ids


def kl(logits, untrained):
    kept = logits > -torch.inf
    q, p = logits[kept].log_softmax(0), untrained[kept].log_softmax(0)
    return float((q.exp() * (q - p)).sum())


def test_sampling_a_trained_policy_is_measured_over_the_tokens_that_could_be_drawn(run):
    policy = AutoPeftModelForCausalLM.from_pretrained(open_checkpoint(run).policy)
    [row] = valuetree.Decoder(run).decode(["we"], "sample", top_p=0.7, temperature=0.8, kl=True)
    expected = 0
    for end in range(len(row["token_ids"])):
        text = IDS + row["token_ids"][:end]
        logits = transformers.TopPLogitsWarper(0.7)(None, plain.logits(policy, text)[None] / 0.8)
        expected += kl(logits[0], plain.logits(tiny.language_model("gpt2"), text))
    assert row["kl"] == pytest.approx(expected, abs=1e-3)
    assert expected > 0.05


@pytest.mark.parametrize("untrained", [False, True])
@pytest.mark.parametrize("method", ["guided", "mcts"])
def test_a_methods_own_draws_are_measured_over_its_candidates(run, assets, method, untrained):
    decoder = valuetree.Decoder(assets.gpt2, critic=run) if untrained else valuetree.Decoder(run)
    own = {"anneal": False} if method == "mcts" else {"strength": 50}
    [row] = decoder.decode(["we"], method, branching=6, trees=1, kl=True, **own)
    expected = 0
    for end, tree in enumerate(row["trees"]):
        children = tree["children"]
        weights = [
            each["visits"] ** 0.5 if method == "mcts" else each["chance"] for each in children
        ]
        q = torch.tensor(weights, dtype=torch.float64) / sum(weights)
        logits = plain.logits(tiny.language_model("gpt2"), IDS + row["token_ids"][:end])
        p = logits[[each["token"] for each in children]].log_softmax(0)
        expected += float((q * (q.log() - p)).nansum())
    assert (row["kl"], row["kl_candidates"]) == (pytest.approx(expected, abs=2e-3), 6)


@pytest.mark.parametrize(
    ("method", "settings", "nats"),
    [
        ("greedy", {}, 0),
        ("sample", {"top_k": 5}, 0),
        ("best-of-n", {"candidates": 4}, log(4) - 3 / 4),
        ("block-search", {}, None),
    ],
)
def test_plain_decoding_has_0_and_choosing_has_a_bound(run, assets, method, settings, nats):
    [row] = valuetree.Decoder(assets.gpt2, critic=run).decode(["we"], method, kl=True, **settings)
    assert row.get("kl") == pytest.approx(nats)
    assert row.get("kl_is_bound", False) == (method == "best-of-n")


def test_a_chosen_text_is_bounded_by_its_own_log_ratio(run):
    policy = AutoPeftModelForCausalLM.from_pretrained(open_checkpoint(run).policy)
    [row] = valuetree.Decoder(run).decode(["we"], "best-of-n", candidates=4, kl=True)
    expected = log(4) - 3 / 4
    for end, token in enumerate(row["token_ids"]):
        text = IDS + row["token_ids"][:end]
        q, p = (plain.logits(each, text) for each in (policy, tiny.language_model("gpt2")))
        expected += float(q.log_softmax(0)[token] - p.log_softmax(0)[token])
    assert (row["kl"], row["kl_is_bound"]) == (pytest.approx(expected, abs=1e-3), True)
