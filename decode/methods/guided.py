"""Sampling tilted by the critic's all-token head (as in RAD-Q, arXiv 2407.04615).

With a critic that predicts the reward, and its estimate A of what each token adds,

    log q = log p + the proxy's term + strength A.

That pushes as hard after the goal is met as before. A goal critic predicts L, the logit of the
chance that the text meets the goal if it goes on unsteered (as in FUDGE, arXiv 2104.05218). With dL
its estimate of what each token adds to L, tau the logit of `confidence`, and A its other parts,

    log q = log p + sigmoid(2 (tau - L)) the proxy's term + strength log sigmoid(L + dL - tau) + A.
"""

from itertools import accumulate
from math import exp, inf, log, log1p
from typing import Annotated, Any

from pydantic import Field
from typing_extensions import override

from valuetree.decode.methods.base import Asks, Method, Need
from valuetree.decode.prefix import Node
from valuetree.decode.queries import Mass, Options, OptionsQuery, Outlook, Steps
from valuetree.decode.search import Search
from valuetree.runtime.settings import Fraction, NonNegative, Positive, Width

CONFIDENCE = 0.88


class Guided(Method):
    """Samples, tilted towards the critic's favourites. A run's stored defaults replace these."""

    strength: NonNegative = 8.0
    """How hard the critic steers. With a goal critic, --mix alone weighs its other parts."""
    branching: Width = 30
    """How many of the likeliest next tokens to consider."""
    confidence: Annotated[float | None, Field(gt=0, lt=1)] = None
    """With a goal critic, steering eases off once the chance of the goal passes this."""
    temperature: Positive = 1.0
    """Divides the steered logits before sampling."""
    top_p: Mass = 1.0
    """Sample among the likeliest tokens that together hold this probability."""
    min_p: Fraction = 0.0
    """Sample among the tokens that are at least this share as likely as the likeliest."""

    @override
    def needs(self) -> set[Need]:
        return {"critic", "token head"}

    @override
    def asks(self) -> Asks:
        return Asks(OptionsQuery(self.branching, before_proxy=True))

    @override
    def decode(self, node: Node, search: Search) -> Steps[Node]:
        while not node.done:
            node = yield from self.step(node, search)
            search.decide(node)
        return node

    def step(self, node: Node, search: Search) -> Steps[Node]:
        """Draw one token."""
        options = yield from search.options(node, self.branching, before_proxy=True)
        outlook = yield from search.outlook(node, options.tokens)
        logits = self.logits(options, outlook)
        if search.recording:
            value = yield from search.value(node)
            advantages = yield from search.advantages(node, options.tokens)
            tree = _as_data(node, value, options, advantages, logits)
            search.trees.append(self._with_steering(tree, options, outlook))
        return node.child(options.tokens[search.choose(options, logits)])

    def logits(self, options: Options, outlook: Outlook) -> list[float]:
        """What the options are drawn by, with minus infinity for those that are filtered out."""
        if outlook.goal_logit is None:
            pairs = zip(options.logprobs, outlook.advantages, strict=True)
            logits = [logprob + self.strength * advantage for logprob, advantage in pairs]
        else:
            logits = self._easing_off(options, outlook, outlook.goal_logit)
        return self._filtered(logits)

    def unsteered_chances(self, options: Options) -> list[float]:
        """What the options would be drawn by with no proxy and no critic."""
        return _softmax(self._filtered(options.logprobs_before_proxy()))

    def _filtered(self, logits: list[float]) -> list[float]:
        if self.temperature != 1:
            logits = [logit / self.temperature for logit in logits]
        if self.top_p == 1 and not self.min_p:
            return logits
        lowest = self._lowest_kept(logits)
        return [logit if logit >= lowest else -inf for logit in logits]

    def _margin(self, goal_logit: float) -> float:
        confidence = self.confidence or CONFIDENCE
        return goal_logit - log(confidence / (1 - confidence))

    def _easing_off(self, options: Options, outlook: Outlook, goal_logit: float) -> list[float]:
        margin = self._margin(goal_logit)
        proxy_share = _sigmoid(-2 * margin)
        strength = self.strength * outlook.goal_weight
        terms = options.proxy_terms or [0.0] * len(options.tokens)
        columns = options.logprobs_before_proxy(), terms, outlook.goal_changes, outlook.advantages
        return [
            logprob + proxy_share * term + strength * _log_sigmoid(margin + change) + others
            for logprob, term, change, others in zip(*columns, strict=True)
        ]

    def _lowest_kept(self, logits: list[float]) -> float:
        ordered = sorted(logits, reverse=True)
        masses = list(accumulate(exp(logit - ordered[0]) for logit in ordered))
        last_in_nucleus = sum(mass < self.top_p * masses[-1] for mass in masses)
        by_share = ordered[0] + log(self.min_p) if self.min_p else -inf
        return max(ordered[last_in_nucleus], by_share)

    def _with_steering(
        self, tree: dict[str, Any], options: Options, outlook: Outlook
    ) -> dict[str, Any]:
        """The record of a choice, with how hard it was steered."""
        children = tree["children"]
        pairs = zip(children, self.unsteered_chances(options), strict=True)
        tree["moved"] = sum(abs(child["chance"] - chance) for child, chance in pairs) / 2
        if outlook.goal_logit is not None:
            tree["goal_chance"] = _sigmoid(outlook.goal_logit)
            # The slope of the goal's term in dL, as a share of its steepest.
            tree["strength_share"] = _sigmoid(-self._margin(outlook.goal_logit))
            for child, change in zip(children, outlook.goal_changes, strict=True):
                child["goal_chance"] = _sigmoid(outlook.goal_logit + change)
        return tree


def _log_sigmoid(x: float) -> float:
    return min(x, 0) - log1p(exp(-abs(x)))


def _sigmoid(x: float) -> float:
    return exp(_log_sigmoid(x))


def _softmax(logits: list[float]) -> list[float]:
    top = max(logits)
    weights = [exp(logit - top) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]


def _as_data(
    node: Node, value: float, options: Options, advantages: list[float], logits: list[float]
) -> dict[str, Any]:
    """A choice in the form of a search tree, one level deep."""
    columns = options.tokens, options.probabilities, advantages, _softmax(logits)
    children = [
        {
            "token": token,
            "prior": prior,
            "advantage": advantage,
            "value": value + advantage,
            "chance": chance,
        }
        for token, prior, advantage, chance in zip(*columns, strict=True)
    ]
    return {"token": node.prefix.token, "value": value, "children": children}
