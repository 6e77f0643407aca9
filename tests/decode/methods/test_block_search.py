"""`block-search`."""

from math import inf

import pytest
import torch

from tests.support.toy import Toy
from valuetree.decode.answers import Models
from valuetree.decode.driver import Driver
from valuetree.decode.engine import Job
from valuetree.decode.methods.block_search import BlockSearch
from valuetree.decode.prefix import Task

PIECES = ["a", "b", "ab", "ba", "bab", "\n"]


def spell(before, tokens):
    return "".join(PIECES[token] for token in tokens)


class Counting(Toy):
    """Values a text by how many of its tokens are 0."""

    def values(self, prefixes):
        return torch.tensor([float(text.count(0)) for text in self._read(prefixes)])


@pytest.mark.parametrize("blocks", [{"block_tokens": 2}, {"block_end": "\n"}])
def test_block_search_values_whole_blocks_and_keeps_the_best(blocks):
    critic, task = Counting(), Task([1], 8, spell=spell)
    method = BlockSearch(num_beams=2, candidates=100, **blocks)
    [finished] = Driver(Models(Toy(lambda tokens: [0.0, *[-inf] * 4, 0.0]), critic), method, 0, 1).run(
        [Job(0, task, [0])]
    )
    valued = [text[1:] for text in critic.asked]
    assert all(len(text) == 8 or (text[-1] == 5 if "block_end" in blocks else len(text) % 2 == 0) for text in valued)
    assert min(map(len, valued)) == (1 if "block_end" in blocks else 2)
    assert finished.tokens.count(0) == max(text.count(0) for text in valued if len(text) == 8) >= 7
