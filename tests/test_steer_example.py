"""examples/steer.py, a method of one's own."""

import runpy

import numpy as np
import pytest

import valuetree
from tests.support import decoding
from tests.support.paths import ROOT
from tests.support.toy import Toy, fold

Steer = runpy.run_path(str(ROOT / "examples/steer.py"))["Steer"]


def test_it_keeps_the_rules():
    valuetree.check_method(Steer)


@pytest.mark.parametrize(
    ("scores", "kept"),
    [([0.5], 0), ([0.1, 0.2, 0.9], 2), ([0.1, 0.4, 0.2, 0.3], 1)],
    ids=["first", "third", "none"],
)
def test_steer_stops_at_the_first_accepted_text_or_keeps_the_best(scores, kept):
    critic, judged = Toy(), []

    def reward(prefixes):
        [prefix] = prefixes
        if "score" not in prefix.answers:
            prefix.answers["score"] = scores[len(judged)]
            judged.append(prefix.tokens())
        return [prefix.answers["score"]]

    [tokens] = decoding.decode(
        decoding.roles(Toy(), critic, reward=reward), Steer(steered_attempts=3), [[1]], 12
    ).values()
    assert (len(judged), tokens) == (len(scores), judged[kept])
    assert bool(critic.asked) == (len(scores) > 1)


@pytest.mark.parametrize(("keep", "kept"), [(0, [0]), (4, [4, 2, 1]), (99, [5])])
def test_a_rewrite_keeps_an_ever_shorter_opening_and_proposes_nothing_under_the_floor(keep, kept):
    judged = []

    def reward(prefixes):
        [prefix] = prefixes
        if "score" not in prefix.answers:
            judged.append(prefix.tokens())
        return [prefix.answers.setdefault("score", 0.0)]

    # Plain samples all but never take token 0, and over the floor there is nothing else.
    policy = Toy(lambda tokens: [1.0] + [0.0] * 2999)
    decoding.decode(
        decoding.roles(policy, Toy(), reward=reward),
        Steer(steered_attempts=len(kept), keep=keep, floor=0.5),
        [[1]],
        6,
    )
    first, *rewrites = judged
    assert 0 not in first
    assert [text[: count + 1] for text, count in zip(rewrites, kept, strict=True)] == [
        [*first[:n], 0] for n in kept
    ]


@pytest.mark.parametrize("weight", [0.0, 3.0])
def test_steer_takes_the_best_proposal_that_repeats_no_trigram(weight):
    logits = [1.0, 0.7, 0.4, 0.1, -9.0]
    method = Steer(
        plain_attempts=0, steered_attempts=1, branching=4, proposals=4, policy_weight=weight
    )
    [tokens] = decoding.decode(
        decoding.roles(Toy(lambda tokens: logits), Toy()), method, [[1]], 20
    ).values()
    expected = []
    for _ in range(20):
        trigrams = [expected[start : start + 3] for start in range(len(expected) - 2)]
        allowed = [token for token in range(4) if [*expected[-2:], token] not in trigrams] or range(
            4
        )
        expected.append(
            max(allowed, key=lambda a: np.sin(0.11 * fold([1, *expected, a])) + weight * logits[a])
        )
    assert tokens == expected
