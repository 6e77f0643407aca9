"""Spend search only on the texts that need it.

A text is first sampled plainly, and kept if the reward accepts it. Otherwise it is written again with the
critic steering: each token is the best of a few that the policy proposes. Most texts cost one sample and
one reward, and keep the policy's own wording.
"""

from collections.abc import Sequence
from math import log
from typing import Annotated

from pydantic import Field

from valuetree.decode.methods.base import Method, Need
from valuetree.decode.prefix import Node
from valuetree.decode.queries import SamplingParams, Search, Steps
from valuetree.runtime.settings import Fraction, NonNegative, Width


class Steer(Method, SamplingParams):
    plain_attempts: Annotated[int, Field(ge=0, le=10_000)] = 1
    """Plain samples to try first. The sampling settings apply to these."""
    steered_attempts: Width = 5
    """Steered texts to try after them. One attempt in all needs no reward."""
    accept: float = 0.5
    """Stop at the first text whose raw reward reaches this; if none does, the best is kept."""
    branching: Width = 10
    """How many of the likeliest next tokens to consider."""
    proposals: Width = 3
    """How many of them are drawn for the critic to value."""
    policy_weight: NonNegative = 0.1
    """Weight of the policy's log-probability beside the value."""
    floor: Fraction = 0.0
    """Propose no token under this share of the likeliest one's probability."""
    keep: Annotated[int, Field(ge=0)] = 0
    """The first rewrite keeps this many tokens of the text that failed, and each later one half as many."""

    def needs(self) -> set[Need]:
        return {"critic", "reward"} if self.plain_attempts + self.steered_attempts > 1 else {"critic"}

    def decode(self, node: Node, search: Search) -> Steps[Node]:
        if "reward" not in self.needs():
            return (yield from self.steered(node, search))
        scored: list[tuple[float, Node]] = []
        for attempt in range(self.plain_attempts + self.steered_attempts):
            if attempt < self.plain_attempts:
                text = node
                while not text.done:
                    [text] = yield from search.sample([text], self)
            else:
                failed = scored[-1][1].prefix.tokens()[:-1] if scored else []
                opening = failed[: self.keep >> (attempt - self.plain_attempts)]
                text = yield from self.steered(node, search, opening)
            score = yield from search.value(text, "reward")
            scored.append((score, text))
            if score >= self.accept:
                break
        return max(scored, key=lambda each: each[0])[1]

    def steered(self, node: Node, search: Search, opening: Sequence[int] = ()) -> Steps[Node]:
        written = list(opening)
        for token in opening:
            node = node.child(token)
        while not node.done:
            options = yield from search.options(node, self.branching)
            possible = [(token, p) for token, p in zip(options.tokens, options.probabilities, strict=True) if p > 0]
            # A critic likes praise just as much the second time, so no trigram may come twice.
            repeats = {written[i + 2] for i in range(len(written) - 2) if written[i : i + 2] == written[-2:]}
            fresh = [(token, p) for token, p in possible if token not in repeats] or possible
            fresh = [(token, p) for token, p in fresh if p >= self.floor * fresh[0][1]]
            # The first arrivals of an exponential race are a sample without replacement.
            proposed = sorted(fresh, key=lambda option: search.rng.expovariate(option[1]))[: self.proposals]
            values = yield from search.values([node.child(token) for token, _ in proposed])
            merits = [value + self.policy_weight * log(p) for value, (_, p) in zip(values, proposed, strict=True)]
            written.append(proposed[merits.index(max(merits))][0])
            node = node.child(written[-1])
        return node
