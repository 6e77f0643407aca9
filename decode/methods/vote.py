"""Self-consistency (Wang et al. 2022, arXiv 2203.11171)."""

from collections import defaultdict
from math import exp

from typing_extensions import override

from valuetree.decode.context import Search
from valuetree.decode.draw_rule import Rule, SamplingParams
from valuetree.decode.methods.base import Asks, Method, Need, ranking_needs, sample_until
from valuetree.decode.methods.final_answer import answers_in
from valuetree.decode.next_tokens import BlockQuery
from valuetree.decode.requests import Guide, Steps
from valuetree.decode.tree import Node
from valuetree.runtime.settings import Pattern, Width


class Vote(Method, SamplingParams):
    """Draw several whole samples, and return one that gives the commonest answer."""

    candidates: Width = 10
    """How many whole samples to choose among."""
    answer: Pattern | None = None
    """A regular expression whose last match, or that match's first group, is the answer.
    By default it is what the last \\boxed{} holds, or else the last number."""
    guide: Guide | None = None
    """Weigh each vote by the exponential of its text's value under this."""

    def needs(self) -> set[Need]:
        """Only its guide. A reward is normalised, since the weights depend on its scale."""
        needs = ranking_needs(self.guide)
        return needs | {"scale"} if self.guide == "reward" else needs

    @override
    def asks(self) -> Asks:
        return Asks(BlockQuery(self), self.candidates)

    def decode(self, node: Node, search: Search) -> Steps[Node]:
        """The best-valued sample of the winning answer. Any answer beats giving none."""
        search.sampled_with(Rule.of(self), among=self.candidates)
        sampling = sample_until([node] * self.candidates, search, self)
        del node  # Holding the root would keep every node below it alive.
        samples = yield from sampling
        search.rng.shuffle(samples)  # A server's come shortest first, and length must break no tie.
        values = [0.0] * len(samples)
        if self.guide:
            values = yield from search.ranks(samples, self.guide)
        top = max(values)  # It is minus infinity if the reward scored none of them.
        weights = [1.0 if value == top else exp(value - top) for value in values]
        answers = answers_in([sample.text for sample in samples], self.answer)
        votes: dict[str | None, float] = defaultdict(float)
        for answer, weight in zip(answers, weights, strict=True):
            votes[answer] += weight
        winner = max(votes, key=lambda answer: (answer is not None, votes[answer]))
        voters = [number for number, answer in enumerate(answers) if answer == winner]
        return samples[max(voters, key=weights.__getitem__)]
