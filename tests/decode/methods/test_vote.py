"""`vote`."""

from collections import Counter
from math import inf

import pytest
import torch

from tests.support.toy import Toy
from valuetree.decode.answers import Models
from valuetree.decode.driver import Driver
from valuetree.decode.engine import Job
from valuetree.decode.methods.vote import Vote
from valuetree.decode.prefix import Task

PIECES = ["a", "b", "ab", "ba", "bab", "\n"]


def spell(before, tokens):
    return "".join(PIECES[token] for token in tokens)


class Counting(Toy):
    """Values a text by how many of its tokens are 0."""

    def values(self, prefixes):
        return torch.tensor([float(text.count(0)) for text in self._read(prefixes)])


def test_vote_takes_the_commonest_answer_or_the_best_valued():
    def winners(**settings):
        # The likeliest token gives no answer.
        policy = Toy(lambda tokens: [0.0, 0.5, -inf, -inf, -inf, 1.5])
        driver = Driver(
            Models(policy, Counting()), Vote(candidates=300, answer="[ab]", **settings), 0, 8
        )
        return Counter(
            each.tokens[0] for each in driver.run([Job(0, Task([1], 1, spell=spell), range(8))])
        )

    assert winners() == {1: 8}
    assert winners(guide="critic") == {0: 8}


@pytest.mark.parametrize(
    ("pattern", "text", "answer"),
    [
        (None, "3 + 4 is 1,200.0.", "1200"),
        (None, "5-3 is -2.5", "-2.5"),
        (None, "none", None),
        (r"is (\w+)", "is a, is b", "b"),
    ],
)
def test_an_answer_is_the_last_match(pattern, text, answer):
    assert Vote(answer=pattern).answer_in(text) == answer
