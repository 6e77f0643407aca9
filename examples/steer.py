"""Spend search only on the texts that need it.

    valuetree decode --checkpoint runs/demo --method examples/steer.py:Steer --prompt TEXT

A text is first sampled plainly, and kept if the reward accepts it. Otherwise it is written again
with the critic steering: each token is the best of a few that the policy proposes. Most texts cost
one sample and one reward, and keep the policy's own wording.
"""

from math import log

from pydantic import Field

import valuetree


class Steer(valuetree.Method):
    """Samples plainly, and lets the critic rewrite only the texts that the reward rejects."""

    plain_attempts: int = Field(1, ge=0)
    """Plain samples to try first."""
    temperature: float = Field(1.0, gt=0)
    """Divides the logits of the plain samples."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Plain samples are among the likeliest tokens that together hold this probability."""
    steered_attempts: int = Field(5, ge=1)
    """Steered texts to try after them. One attempt in all needs no reward."""
    accept: float = 0.5
    """Stop at the first text whose raw reward reaches this; if none does, the best is kept."""
    branching: int = Field(10, ge=1)
    """How many of the likeliest next tokens to consider."""
    proposals: int = Field(3, ge=1)
    """How many candidate tokens the critic scores at each step."""
    policy_weight: float = Field(0.1, ge=0)
    """Weight of the policy's log-probability beside the value."""
    floor: float = Field(0.0, ge=0, le=1)
    """Propose no token under this share of the likeliest one's probability."""
    keep: int = Field(0, ge=0)
    """The first rewrite keeps this many tokens of the failed text, and each later one half."""

    def needs(self):
        return (
            {"critic", "reward"} if self.plain_attempts + self.steered_attempts > 1 else {"critic"}
        )

    def decode(self, node, search):
        if "reward" not in self.needs():
            return (yield from self.steered(node, search, []))
        texts = []
        scores = []
        for attempt in range(self.plain_attempts + self.steered_attempts):
            if attempt < self.plain_attempts:
                text = yield from self.plain(node, search)
            else:
                failed = texts[-1].tokens[:-1] if texts else []
                kept = self.keep >> (attempt - self.plain_attempts)
                text = yield from self.steered(node, search, failed[:kept])
            [score] = yield from search.values([text], "reward")
            if score >= self.accept:
                return text
            texts.append(text)
            scores.append(score)
        return texts[scores.index(max(scores))]

    def plain(self, node, search):
        while not node.done:
            [node] = yield from search.sample(
                [node], temperature=self.temperature, top_p=self.top_p
            )
        return node

    def steered(self, node, search, opening):
        for token in opening:
            node = node.child(token)
        while not node.done:
            options = yield from search.options(node, self.branching)
            proposed = self.propose(options, node.tokens, search.rng)
            children = [node.child(token) for token in proposed]
            values = yield from search.values(children)
            merits = [
                value + self.policy_weight * log(probability)
                for value, probability in zip(values, proposed.values(), strict=True)
            ]
            node = children[merits.index(max(merits))]
        return node

    def propose(self, options, written, rng):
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
