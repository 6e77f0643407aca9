"""Beam search over sampled blocks, such as the steps of an argument."""

from typing import Self

from pydantic import model_validator
from typing_extensions import override

from valuetree.decode.context import Search
from valuetree.decode.draw_rule import SamplingParams
from valuetree.decode.methods.base import Asks, Method, Need, ranking_needs, sample_until
from valuetree.decode.next_tokens import BlockQuery
from valuetree.decode.requests import Guide, Steps
from valuetree.decode.tree import Node
from valuetree.runtime.settings import Tokens, Width

_MOST_BLOCKS = 1_000_000


class BlockSearch(Method, SamplingParams):
    """Extends a few texts by sampled blocks of tokens, and keeps the best after each block."""

    num_beams: Width = 2
    """How many texts are kept after each block."""
    candidates: Width = 4
    """How many blocks to sample after each text."""
    block_tokens: Tokens = 8
    """The length of a block."""
    block_end: str | None = None
    """A block ends after this text instead, such as a line break."""
    guide: Guide = "critic"
    """Whether the critic or the reward scores the texts."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.block_end and "block_tokens" in self.model_fields_set:
            raise ValueError("--block_end ignores --block_tokens: drop one of them")
        if self.num_beams * self.candidates > _MOST_BLOCKS:
            raise ValueError(
                f"--num_beams times --candidates is past the limit of {_MOST_BLOCKS:,}: lower one"
            )
        return self

    @override
    def needs(self) -> set[Need]:
        return ranking_needs(self.guide)

    @override
    def asks(self) -> Asks:
        return Asks(BlockQuery(self, length=self.block_tokens), self.num_beams * self.candidates)

    @override
    def decode(self, node: Node, search: Search) -> Steps[Node]:
        beams = [node] * self.num_beams
        del node  # Holding the root would keep every node below it alive.
        pause = self.ends_block if self.block_end else None
        longest = None if self.block_end else self.block_tokens
        while not all(beam.done for beam in beams):
            starts = [beam for beam in beams if not beam.done] * self.candidates
            blocks = yield from sample_until(starts, search, self, pause, longest)
            finished = [beam for beam in beams if beam.done]
            texts = list({tuple(text.tokens): text for text in finished + blocks}.values())
            ranks = yield from search.ranks(texts, self.guide)
            rank_of = dict(zip(texts, ranks, strict=True))
            beams = sorted(texts, key=rank_of.__getitem__, reverse=True)[: self.num_beams]
            search.decide(*beams)
        return beams[0]

    def ends_block(self, node: Node, length: int) -> bool:
        """Whether a block of this many tokens has come to `block_end`."""
        return node.prefix.ends_in([str(self.block_end)], node.prefix.depth - length)
