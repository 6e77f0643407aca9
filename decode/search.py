"""A method's way to the models. Each question is a generator, to be called with `yield from`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import exp
from random import Random
from typing import Any, get_args

from valuetree.decode.prefix import Node, Prefix
from valuetree.decode.queries import (
    KL_CANDIDATES,
    AdvantagesQuery,
    BlockQuery,
    Choice,
    Guide,
    LikenessQuery,
    Options,
    OptionsQuery,
    Outlook,
    Request,
    Role,
    SampleQuery,
    SamplingParams,
    ScoredQuery,
    Scorer,
    Steps,
    ValueQuery,
)

_VALUES = {role: ValueQuery(role) for role in get_args(Role)}


@dataclass
class Search:
    """One sample's random stream, its questions, and what it has decided so far."""

    rng: Random
    banned: frozenset[int] = frozenset()
    kl_coef: float = 0.0
    gamma: float = 1.0
    keep_logprobs: bool = False
    recording: bool = False
    trees: list[dict[str, Any]] = field(default_factory=list)
    """While recording, a tree search adds the tree behind each token."""
    remaining: Callable[[Search], Steps[Any]] | None = None
    """Does the work in hand on a copy of its state. A method that sets it gets prefetch."""
    decided: Sequence[Prefix] = ()
    choices: list[Choice] | None = None
    """How each token of the result was drawn. It is None unless the job measures its KL."""
    sampling: SampleQuery | None = None
    """In place of `choices`: how every token of the result was sampled from the policy."""
    among: int = 1
    """How many whole samples the result was picked from."""
    takes_blocks: bool = False
    """Whether the policy is far away, so that `sample_until` asks it for many tokens at a time."""

    def decide(self, *nodes: Node) -> None:
        """Promise that the result goes on from one of these nodes, so that it can be streamed."""
        self.decided = [node.prefix for node in nodes]

    def options(
        self, node: Node, k: int, temperature: float = 1.0, before_proxy: bool = False
    ) -> Steps[Options]:
        """The k likeliest next tokens, with probabilities over the whole vocabulary."""
        query = OptionsQuery(k, temperature, self.banned, before_proxy)
        options = node.prefix.answers.get(query)
        if options is None:
            [options] = yield Request("policy", query, [node.prefix])
        return options

    def value(self, node: Node, guide: Guide = "critic") -> Steps[float]:
        """The critic's value of the node, or the reward of its text."""
        query = _VALUES[guide]
        value = node.prefix.answers.get(query)
        if value is None:
            [value] = yield Request(guide, query, [node.prefix])
        return value

    def values(self, nodes: Sequence[Node], guide: Guide = "critic") -> Steps[list[float]]:
        """`value` for several nodes at once."""
        return self._numbers(nodes, _VALUES[guide])

    def ranks(self, nodes: Sequence[Node], guide: Guide) -> Steps[list[float]]:
        """Numbers to order texts by. A reward's parts are normalised, and no score ranks last."""
        return self._numbers(nodes, _VALUES["ranking" if guide == "reward" else guide])

    def _numbers(self, nodes: Sequence[Node], query: ValueQuery) -> Steps[list[float]]:
        unknown = [node.prefix for node in nodes if query not in node.prefix.answers]
        if unknown:
            yield Request(query.role, query, unknown)
        return [node.prefix.answers[query] for node in nodes]

    def advantages(self, node: Node, tokens: Sequence[int]) -> Steps[list[float]]:
        """What each of these next tokens would add to the critic's value."""
        [outlook] = yield Request("critic", AdvantagesQuery(), [node.prefix], [tokens])
        return outlook.advantages

    def outlook(self, node: Node, tokens: Sequence[int]) -> Steps[Outlook]:
        """Like `advantages`, with the chance of the goal apart if the critic predicts that."""
        query = AdvantagesQuery(goal_apart=True)
        [outlook] = yield Request("critic", query, [node.prefix], [tokens])
        return outlook

    def sample(
        self, nodes: Sequence[Node], params: SamplingParams | None = None, **sampling: Any
    ) -> Steps[list[Node]]:
        """One sampled child of each node. `sampling` takes the fields of `SamplingParams`."""
        if not nodes:
            return []
        params = params or SamplingParams.parse(sampling)
        query = SampleQuery(params, self.banned, self.keep_logprobs)
        seeds = [self.rng.getrandbits(64) for _ in nodes]
        drawn = yield Request("policy", query, [node.prefix for node in nodes], seeds)
        children = []
        for node, (token, logprob) in zip(nodes, drawn, strict=True):
            child = node.child(token)
            child.prefix.logprob = logprob
            children.append(child)
        return children

    def blocks(
        self, nodes: Sequence[Node], params: SamplingParams, length: int | None = None
    ) -> Steps[list[list[Node]]]:
        """With `takes_blocks`: a sampled path from each node, of `length` tokens or to the end."""
        will_measure = self.choices is not None and self.sampling is not None
        query = BlockQuery(params, self.banned, length, will_measure and params.temperature != 1)
        seeds = [self.rng.getrandbits(64) for _ in nodes]
        blocks = yield Request("policy", query, [node.prefix for node in nodes], seeds)
        listing = OptionsQuery(KL_CANDIDATES, 1.0, self.banned)
        paths = []
        for node, block in zip(nodes, blocks, strict=True):
            path = [node]
            for token in block.tokens:
                if not path[-1].done:
                    path.append(path[-1].child(token))
            for before, options in zip(path, block.options, strict=False):
                before.prefix.answers[listing] = options
            paths.append(path[1:])
        return paths

    def sampled_with(self, params: SamplingParams, among: int = 1) -> None:
        """State that the result is one of `among` plain samples, from which its KL follows."""
        self.sampling = SampleQuery(params, self.banned)
        self.among = among

    def choose(self, options: Options, logits: Sequence[float]) -> int:
        """Draw the result's next token in proportion to exp(logit), and return its index.

        The logits are those of the first options. Any others have no chance.
        """
        top = max(logits)
        weights = [exp(logit - top) for logit in logits]
        self.note_choice(options, weights)
        return self.rng.choices(range(len(weights)), weights)[0]

    def note_choice(self, options: Options, weights: Sequence[float]) -> None:
        """State that the result's next token is drawn in proportion to these weights."""
        if self.choices is not None:
            total = sum(weights)
            self.choices.append(Choice(options, [weight / total for weight in weights]))

    def best_by(
        self, scorer: Scorer, nodes: Sequence[Node], k: int
    ) -> Steps[list[dict[int, float]]]:
        """Each node's k best next tokens with their scores, less those scored minus infinity."""
        return (yield Request("policy", ScoredQuery(scorer, k), [node.prefix for node in nodes]))

    def sample_by(self, scorer: Scorer, node: Node) -> Steps[Node]:
        """A child, drawn with the scores as logits."""
        seed = self.rng.getrandbits(64)
        [drawn] = yield Request("policy", ScoredQuery(scorer, 0), [node.prefix], [seed])
        return node.child(drawn.token)

    def likeness(self, nodes: Sequence[Node]) -> Steps[list[float]]:
        """The largest cosine between the policy's state at each node and at any earlier token."""
        return (yield Request("policy", LikenessQuery(), [node.prefix for node in nodes]))
