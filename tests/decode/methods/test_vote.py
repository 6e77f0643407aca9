"""`vote`."""

from collections import Counter
from math import inf

import pytest

from tests.support import decoding
from tests.support.toy import Toy, counting_critic, spell
from valuetree.decode.methods.final_answer import answer_in
from valuetree.decode.methods.vote import Vote
from valuetree.decode.text.task import Task


def test_vote_takes_the_commonest_answer_or_the_best_valued():
    def winners(**settings):
        # The likeliest token gives no answer.
        policy = Toy(lambda tokens: [0.0, 0.5, -inf, -inf, -inf, 1.5])
        method = Vote(candidates=300, answer="[ab]", **settings)
        roles = decoding.roles(policy, counting_critic())
        found = decoding.finished(roles, method, Task([1], 1, spell=spell), samples=8)
        return Counter(each.tokens[0] for each in found)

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
    assert answer_in(text, pattern) == answer
