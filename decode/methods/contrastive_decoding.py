"""Contrastive decoding (Li et al. 2022, arXiv 2210.15097), as the paper defines it.

The authors' program shortlists by the expert's one-step probability and does not renormalise the
amateur, so its text differs.
"""

from math import inf, log
from typing import TYPE_CHECKING, Literal, Self

from pydantic import model_validator
from typing_extensions import override

from valuetree.decode.context import Search
from valuetree.decode.methods.base import Method, Need
from valuetree.decode.requests import Logits, Steps
from valuetree.decode.tree import Node
from valuetree.runtime.settings import Fraction, Positive, Width

if TYPE_CHECKING:
    from torch import Tensor


class ContrastiveDecoding(Method):
    """Prefers the tokens that the model likes and a weaker one does not."""

    amateur: str | None = None
    """The weak model. It must share the expert's tokenizer."""
    alpha: Fraction = 0.1
    """Only tokens at least this share as likely as the expert's favourite are plausible."""
    amateur_temperature: Positive = 0.5
    """Divides the amateur's logits; the paper uses 0.5 for GPT-2 and 1 for OPT."""
    amateur_context: Literal["last-token", "full"] = "last-token"
    """How much of the prompt the amateur sees."""
    num_beams: Width = 5
    """How many texts the beam search keeps."""
    do_sample: bool = False
    """Sample from the scores instead of searching."""

    @model_validator(mode="after")
    def _beams_or_sampling(self) -> Self:
        if self.do_sample and "num_beams" in self.model_fields_set and self.num_beams > 1:
            raise ValueError("--do_sample ignores --num_beams: drop one of them")
        return self

    @override
    def needs(self) -> set[Need]:
        return {"amateur", "logits"}

    def scores(self, logits: Logits) -> "Tensor":
        """log p_expert - log p_amateur for plausible tokens, and minus infinity for the rest."""
        expert = logits("policy")
        amateur = logits("amateur")
        # Models pad one vocabulary to different widths.
        width = min(expert.shape[1], amateur.shape[1])
        expert = expert[:, :width].log_softmax(1)
        amateur = (amateur[:, :width] / self.amateur_temperature).log_softmax(1)
        # At alpha 0 the floor still rules out banned tokens, whose difference would be NaN.
        floor = expert.amax(1, keepdim=True) + (log(self.alpha) if self.alpha else -1e30)
        return (expert - amateur).masked_fill_(expert < floor, -inf)

    @override
    def decode(self, node: Node, search: Search) -> Steps[Node]:
        if self.do_sample:
            return self._sample(node, search)
        return self._beam_search([(0.0, node)], search)

    def _sample(self, node: Node, search: Search) -> Steps[Node]:
        while not node.done:
            node = yield from search.sample_by(self.scores, node)
            search.decide(node)
        return node

    def _beam_search(self, beams: list[tuple[float, Node]], search: Search) -> Steps[Node]:
        while not all(node.done for _, node in beams):
            growing = [beam for beam in beams if not beam[1].done]
            nodes = [node for _, node in growing]
            choices = yield from search.best_by(self.scores, nodes, self.num_beams)
            beams = [beam for beam in beams if beam[1].done] + [
                (total + score, parent.child(token))
                for (total, parent), choice in zip(growing, choices, strict=True)
                for token, score in choice.items()
            ]
            beams = sorted(beams, key=lambda beam: -beam[0])[: self.num_beams]
            search.decide(*(node for _, node in beams))
        return beams[0][1]
