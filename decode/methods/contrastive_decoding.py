"""Contrastive decoding (Li et al. 2022, arXiv 2210.15097), as the paper defines it.

The authors' program shortlists by the expert's one-step probability and does not renormalise the
amateur, so its text differs.
"""

from math import inf, log
from typing import TYPE_CHECKING, Literal, Self

from pydantic import model_validator

from valuetree.decode.methods.base import Method, Need
from valuetree.decode.prefix import Node
from valuetree.decode.queries import Logits, SamplingParams, Search, Steps
from valuetree.runtime.settings import Fraction, Positive, Width

if TYPE_CHECKING:
    from torch import Tensor


class ContrastiveDecoding(Method):
    amateur: str | None = None
    """The weak model. It must share the expert's tokenizer."""
    alpha: Fraction = 0.1
    """Only tokens at least this share as likely as the expert's favourite are plausible."""
    amateur_temperature: Positive = 0.5
    """Divides the amateur's logits; the paper uses 0.5 for GPT-2 and 1 for OPT."""
    amateur_context: Literal["last-token", "full"] = "last-token"
    """How much of the prompt the amateur sees."""
    num_beams: Width = 5
    """Width of the beam search."""
    do_sample: bool = False
    """Sample from the scores instead of searching."""

    @model_validator(mode="after")
    def _beams_or_sampling(self) -> Self:
        if self.do_sample and "num_beams" in self.model_fields_set and self.num_beams > 1:
            raise ValueError("--do_sample ignores --num_beams: drop one of them")
        return self

    def needs(self) -> set[Need]:
        return {"amateur"}

    def scores(self, logits: Logits) -> "Tensor":
        """log p_expert - log p_amateur for plausible tokens, and minus infinity for the rest."""
        expert, amateur = logits("policy"), logits("amateur")
        width = min(expert.shape[1], amateur.shape[1])  # Models pad one vocabulary to different widths.
        expert = expert[:, :width].log_softmax(1)
        amateur = (amateur[:, :width] / self.amateur_temperature).log_softmax(1)
        floor = expert.amax(1, keepdim=True) + log(self.alpha) if self.alpha else expert.new_tensor(-1e30)
        return (expert - amateur).masked_fill_(expert < floor, -inf)

    def decode(self, node: Node, search: Search) -> Steps[Node]:
        return self.sample(node, search) if self.do_sample else self.beam_search([(0.0, node)], search)

    def sample(self, node: Node, search: Search) -> Steps[Node]:
        while not node.done:
            [node] = yield from search.sample([node], SamplingParams(), self.scores)
            search.decide(node)
        return node

    def beam_search(self, beams: list[tuple[float, Node]], search: Search) -> Steps[Node]:
        while not all(node.done for _, node in beams):
            growing = [beam for beam in beams if not beam[1].done]
            choices = yield from search.best([node for _, node in growing], self.num_beams, self.scores)
            beams = [beam for beam in beams if beam[1].done] + [
                (total + score, parent.child(token))
                for (total, parent), choice in zip(growing, choices, strict=True)
                for token, score in choice.items()
            ]
            beams = sorted(beams, key=lambda beam: -beam[0])[: self.num_beams]
            search.decide(*(node for _, node in beams))
        return beams[0][1]
