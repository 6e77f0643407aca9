"""`block-search`."""

from math import inf

import pytest

from tests.support import decoding
from tests.support.toy import Toy, counting_critic, spell
from valuetree import ValuetreeError
from valuetree.decode.methods.block_search import BlockSearch
from valuetree.decode.text.task import Task


@pytest.mark.parametrize("blocks", [{"block_tokens": 2}, {"block_end": "\n"}])
def test_block_search_values_whole_blocks_and_keeps_the_best(blocks):
    critic, task = counting_critic(), Task([1], 8, spell=spell)
    method = BlockSearch(num_beams=2, candidates=100, **blocks)
    policy = Toy(lambda tokens: [0.0, *[-inf] * 4, 0.0])
    [finished] = decoding.finished(decoding.roles(policy, critic), method, task)
    valued = [text[1:] for text in critic.asked]
    assert all(
        len(text) == 8 or (text[-1] == 5 if "block_end" in blocks else len(text) % 2 == 0)
        for text in valued
    )
    assert min(map(len, valued)) == (1 if "block_end" in blocks else 2)
    assert finished.tokens.count(0) == max(text.count(0) for text in valued if len(text) == 8) >= 7


def test_too_many_blocks_are_refused():
    with pytest.raises(ValuetreeError, match="past the limit"):
        BlockSearch.parse({"num_beams": 10_000, "candidates": 10_000})
