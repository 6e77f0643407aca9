"""Beam search over sampled blocks of tokens, such as the steps of an argument, ranked by a guide."""

from typing import Self

from pydantic import model_validator

from valuetree.decode.methods.base import Method, Need, sample_until
from valuetree.decode.prefix import Node
from valuetree.decode.queries import Guide, SamplingParams, Search, Steps
from valuetree.runtime.settings import Tokens, Width


class BlockSearch(Method, SamplingParams):
    num_beams: Width = 2
    """Width of the beam search."""
    candidates: Width = 4
    """How many blocks to sample after each text."""
    block_tokens: Tokens = 8
    """The length of a block."""
    block_end: str | None = None
    """A block ends after this text instead, such as a line break."""
    guide: Guide = "critic"
    """What values a text."""

    @model_validator(mode="after")
    def _one_kind_of_block(self) -> Self:
        if self.block_end and "block_tokens" in self.model_fields_set:
            raise ValueError("--block_end ignores --block_tokens: drop one of them")
        return self

    def needs(self) -> set[Need]:
        return {self.guide}

    def decode(self, node: Node, search: Search) -> Steps[Node]:
        beams = [node] * self.num_beams
        del node  # Holding the root would keep every node below it alive.
        while not all(beam.done for beam in beams):
            starts = [beam for beam in beams if not beam.done] * self.candidates
            blocks = yield from sample_until(starts, search, self, self.ends_block)
            texts = list(dict.fromkeys([*(beam for beam in beams if beam.done), *blocks]))
            values = dict(zip(texts, (yield from search.values(texts, self.guide)), strict=True))
            beams = sorted(texts, key=values.__getitem__, reverse=True)[: self.num_beams]
            search.decide(*beams)
        return beams[0]

    def ends_block(self, node: Node, length: int) -> bool:
        if self.block_end:
            return node.prefix.ends_in([self.block_end], node.prefix.depth - length)
        return length == self.block_tokens
