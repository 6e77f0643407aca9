"""Spend search only on the texts that need it.

A text is first sampled plainly, and kept if the reward accepts it. Otherwise it is written again
with the critic steering: each token is the best of a few that the policy proposes. Most texts cost
one sample and one reward, and keep the policy's own wording.
"""

from collections.abc import Sequence
from math import inf, log
from random import Random
from typing import Annotated

from pydantic import Field
from typing_extensions import override

from valuetree.decode.methods.base import Method, Need, sample_until
from valuetree.decode.prefix import Node
from valuetree.decode.queries import Options, SamplingParams, Steps
from valuetree.decode.search import Search
from valuetree.runtime.settings import Fraction, NonNegative, Width


class Steer(Method, SamplingParams):
    """Samples plainly, and lets the critic rewrite only the texts that the reward rejects."""

    plain_attempts: Annotated[int, Field(ge=0, le=10_000)] = 1
    """Plain samples to try first. The sampling settings apply to these."""
    steered_attempts: Width = 5
    """Steered texts to try after them. One attempt in all needs no reward."""
    accept: float = 0.5
    """Stop at the first text whose raw reward reaches this; if none does, the best is kept."""
    branching: Width = 10
    """How many of the likeliest next tokens to consider."""
    proposals: Width = 3
    """How many candidate tokens the critic scores at each step."""
    policy_weight: NonNegative = 0.1
    """Weight of the policy's log-probability beside the value."""
    floor: Fraction = 0.0
    """Propose no token under this share of the likeliest one's probability."""
    keep: Annotated[int, Field(ge=0)] = 0
    """The first rewrite keeps this many tokens of the failed text, and each later one half."""

    @override
    def needs(self) -> set[Need]:
        if self.plain_attempts + self.steered_attempts > 1:
            return {"critic", "reward", "ranking"}
        return {"critic"}

    @override
    def decode(self, node: Node, search: Search) -> Steps[Node]:
        if "reward" not in self.needs():
            return (yield from self._steered(node, search))
        texts: list[Node] = []
        for attempt in range(self.plain_attempts + self.steered_attempts):
            if attempt < self.plain_attempts:
                [text] = yield from sample_until([node], search, self)
            else:
                failed = texts[-1].tokens[:-1] if texts else []
                kept = self.keep >> (attempt - self.plain_attempts)
                text = yield from self._steered(node, search, failed[:kept])
            texts.append(text)
            score = yield from search.value(text, "reward")
            [rank] = yield from search.ranks([text], "reward")
            if score >= self.accept and rank > -inf:
                return text
        ranks = yield from search.ranks(texts, "reward")
        return texts[ranks.index(max(ranks))]

    def _steered(self, node: Node, search: Search, opening: Sequence[int] = ()) -> Steps[Node]:
        for token in opening:
            node = node.child(token)
        while not node.done:
            options = yield from search.options(node, self.branching)
            proposed = self._propose(options, node.tokens, search.rng)
            children = [node.child(token) for token in proposed]
            values = yield from search.values(children)
            merits = [
                value + self.policy_weight * log(probability)
                for value, probability in zip(values, proposed.values(), strict=True)
            ]
            node = children[merits.index(max(merits))]
        return node

    def _propose(self, options: Options, written: list[int], rng: Random) -> dict[int, float]:
        """A few tokens, sampled without replacement, with their probabilities."""
        pairs = zip(options.tokens, options.probabilities, strict=True)
        possible = {token: probability for token, probability in pairs if probability > 0}
        # A critic likes praise just as much the second time, so no trigram may come twice.
        trigrams = zip(written, written[1:], written[2:], strict=False)
        repeats = {third for first, second, third in trigrams if [first, second] == written[-2:]}
        allowed = [token for token in possible if token not in repeats] or list(possible)
        least = self.floor * possible[allowed[0]]
        allowed = [token for token in allowed if possible[token] >= least]
        # The first arrivals of an exponential race are a sample without replacement.
        arrivals = sorted(allowed, key=lambda token: rng.expovariate(possible[token]))
        return {token: possible[token] for token in arrivals[: self.proposals]}
