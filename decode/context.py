"""A method's way to the models. Each question is a generator, to be called with `yield from`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import exp
from random import Random
from typing import Any

from valuetree.decode.draw_rule import Choice, Rule, SamplingParams
from valuetree.decode.next_tokens import KL_CANDIDATES, BlockQuery, Options, OptionsQuery
from valuetree.decode.requests import (
    AdvantagesRequest,
    BlocksRequest,
    Guide,
    LikenessRequest,
    OptionsRequest,
    Pause,
    RecordsRequest,
    Role,
    Run,
    RunsRequest,
    ScoredRequest,
    Scorer,
    Steps,
    ValuesRequest,
)
from valuetree.decode.tree import Node, Prefix
from valuetree.errors import ValuetreeError, nan_error


@dataclass
class Search:
    """One sample's random stream, its questions, and what it has decided so far."""

    rng: Random
    banned: frozenset[int] = frozenset()
    kl_coef: float = 0.0
    gamma: float = 1.0
    recording: bool = False
    trees: list[dict[str, Any]] = field(default_factory=list)
    """While recording, a method adds the tree behind each token."""
    remaining: Callable[[Search], Steps[None]] | None = None
    """Does the work in hand on a copy of its state. A method that sets it gets prefetch."""
    decided: Sequence[Prefix] = ()
    logprobs: list[float] | None = None
    """Of the tokens that `extend` drew, if the job keeps them."""
    choices: list[Choice] | None = None
    """How each steered token of the result was drawn. It is None unless the job measures its KL."""
    sampling: Rule | None = None
    """How every token of the result was sampled from the policy, if it was."""
    among: int = 1
    """How many whole samples the result was picked from."""
    takes_blocks: bool = False
    """Whether the policy is far away, so that `sample_until` asks it for many tokens at a time."""

    def decide(self, *nodes: Node) -> None:
        """Promise that the result goes on from one of these nodes, so that it can be streamed."""
        self.decided = [node.prefix for node in nodes]

    def options(self, node: Node, k: int, temperature: float = 1.0) -> Steps[Options]:
        """The k likeliest next tokens, with probabilities over the whole vocabulary."""
        query = OptionsQuery(k, temperature, self.banned)
        prefix = node.prefix
        if query not in prefix.answers:
            yield OptionsRequest("policy", (prefix,), query)
        return prefix.answers[query]

    def value(self, node: Node, guide: Guide = "critic") -> Steps[float]:
        """The critic's value of the node, or the reward of its text."""
        prefix = node.prefix
        if guide not in prefix.answers:
            yield ValuesRequest(guide, (prefix,))
        return prefix.answers[guide]

    def ranks(self, nodes: Sequence[Node], guide: Guide) -> Steps[list[float]]:
        """Numbers to order texts by. A reward's parts are normalised, and no score ranks last."""
        return self.values(nodes, "ranking" if guide == "reward" else guide)

    def values(self, nodes: Sequence[Node], guide: Role = "critic") -> Steps[list[float]]:
        """`value` for several nodes at once."""
        unknown = [node.prefix for node in nodes if guide not in node.prefix.answers]
        if unknown:
            yield ValuesRequest(guide, unknown)
        return [node.prefix.answers[guide] for node in nodes]

    def advantages(self, node: Node, tokens: Sequence[int]) -> Steps[list[float]]:
        """What each of these next tokens would add to the critic's value."""
        request = AdvantagesRequest("critic", [node.prefix], tokens)
        yield request
        return request.found

    def sample(
        self, nodes: Sequence[Node], params: SamplingParams | None = None, **sampling: Any
    ) -> Steps[list[Node]]:
        """One sampled child of each node. `sampling` takes the fields of `SamplingParams`."""
        params = params or SamplingParams.parse(sampling)
        if self.takes_blocks:
            return [path[0] for path in (yield from self.blocks(nodes, params, 1))]
        return (yield from self.grow(nodes, Rule.of(params), length=1))

    def extend(self, node: Node, rule: Rule, length: int | None = None) -> Steps[Node]:
        """Write on the result by a rule, to its end or for `length` tokens, as a stream."""
        run = self._run(node, rule, length)
        run.logprobs = self.logprobs
        run.choices = self.choices
        return self._extend(RunsRequest("policy", [node.prefix], [run], decides=True))

    def _extend(self, request: RunsRequest) -> Steps[Node]:
        [run] = request.runs
        [node] = yield from _grown(request)
        self.decide(node)
        if self.recording and run.rule.strength is not None:
            parents = [each.parent for each in node.prefix.generated(run.first) if each.parent]
            records = RecordsRequest("policy", parents, run.rule)
            yield records
            self.trees += records.found
        return node

    def grow(
        self,
        nodes: Sequence[Node],
        rule: Rule,
        length: int | None = None,
        pause: Pause | None = None,
    ) -> Steps[list[Node]]:
        """Where a run from each node stops: at its end, after `length` tokens, or by `pause`.

        It keeps no hold on the nodes that it starts from, which would keep all below them alive.
        """
        runs = [self._run(node, rule, length, pause) for node in nodes]
        return _grown(RunsRequest("policy", [node.prefix for node in nodes], runs))

    def _run(self, node: Node, rule: Rule, length: int | None, pause: Pause | None = None) -> Run:
        if node.done:
            raise ValuetreeError("the method went on from a finished node: check node.done first")
        first = node.prefix.depth
        limit = node.prefix.task.max_new_tokens
        last = min(first + (length or limit), limit)
        return Run(node, rule, self.rng.getrandbits(63), first, last, pause)

    def blocks(
        self, nodes: Sequence[Node], params: SamplingParams, length: int | None = None
    ) -> Steps[list[list[Node]]]:
        """With `takes_blocks`: a sampled path from each node, of `length` tokens or to the end."""
        if not nodes:
            return []
        will_measure = self.choices is not None and self.sampling is not None
        query = BlockQuery(params, self.banned, length, will_measure and params.temperature != 1)
        seeds = [self.rng.getrandbits(64) for _ in nodes]
        request = BlocksRequest("policy", [node.prefix for node in nodes], query, seeds)
        yield request
        listing = OptionsQuery(KL_CANDIDATES, 1.0, self.banned)
        paths = []
        for node, block in zip(nodes, request.found, strict=True):
            path = [node]
            for token in block.tokens:
                if not path[-1].done:
                    path.append(path[-1].child(token))
            for before, options in zip(path, block.options, strict=False):
                before.prefix.answers[listing] = options
            paths.append(path[1:])
        return paths

    def sampled_with(self, rule: Rule, among: int = 1) -> None:
        """State that the result is one of `among` plain samples, from which its KL follows."""
        self.sampling = rule
        self.among = among

    def choose(self, options: Options, logits: Sequence[float]) -> int:
        """Draw the result's next token in proportion to exp(logit), and return its index.

        The logits are those of the first options. Any others have no chance.
        """
        if self.choices is not None:
            unsteered = options.unsteered or options.logprobs
            self.choices.append(Choice(options.tokens, unsteered, logits))
        top = max(logits)
        weights = [exp(logit - top) for logit in logits]
        return self.rng.choices(range(len(weights)), weights)[0]

    def best_by(
        self, scorer: Scorer, nodes: Sequence[Node], k: int
    ) -> Steps[list[dict[int, float]]]:
        """Each node's k best next tokens with their scores, less those scored minus infinity."""
        if not nodes:
            return []
        request = ScoredRequest("policy", [node.prefix for node in nodes], scorer, k)
        yield request
        return request.found

    def sample_by(self, scorer: Scorer, node: Node) -> Steps[Node]:
        """A child, drawn with the scores as logits."""
        request = ScoredRequest("policy", [node.prefix], scorer, 1, self.rng.getrandbits(63))
        yield request
        [[token]] = request.found
        return node.child(token)

    def likeness(self, nodes: Sequence[Node]) -> Steps[list[float]]:
        """The largest cosine between the policy's state at each node and at any earlier token."""
        if not nodes:
            return []
        request = LikenessRequest("policy", [node.prefix for node in nodes])
        yield request
        return request.found


def _grown(request: RunsRequest) -> Steps[list[Node]]:
    try:
        if request.runs:
            yield request
        if any(run.met_nan for run in request.runs):
            raise nan_error()
        return [run.node for run in request.runs]
    finally:
        for run in request.runs:
            run.close()
