"""All that a method may ask of the networks. Answers are computed in batches and remembered on the nodes."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import inf, isnan
from random import Random

import numpy as np
import torch
from torch import Tensor

from valuetree.core.batching import logit_slices
from valuetree.core.errors import ValuetreeError
from valuetree.decode import choosing
from valuetree.decode.method import Filters, Guide, Steps
from valuetree.decode.network import Network
from valuetree.decode.tree import Node, Options

Scorer = Callable[["Models", Sequence[Node]], Tensor]
"""Scores [nodes, vocabulary] for the next token."""
Asked = Sequence[tuple[Node, Iterable[Node]]]
_FREE_ROWS, _STEM_A_ROW = 64, 160


def policy_logits(models: "Models", nodes: Sequence[Node]) -> Tensor:
    return models.logits(models.policy, nodes)


@dataclass(eq=False)
class Models:
    policy: Network
    critic: Network | None = None
    reference: Network | None = None
    amateur: Network | None = None
    reward: Callable[[Sequence[Node]], Sequence[float]] | None = None
    """The normalised reward of each node's text."""
    banned: Sequence[int] = ()
    kl_coef: float = 0.0
    gamma: float = 1.0
    keep_logprobs: bool = False
    """Note each drawn token's log-probability, which spares PPO a forward pass."""
    _banned: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self._banned = torch.tensor(list(self.banned), dtype=torch.long, device=self.policy.device)

    @property
    def networks(self) -> dict[str, Network]:
        named = {"policy": self.policy, "critic": self.critic, "reference": self.reference, "amateur": self.amateur}
        return {name: network for name, network in named.items() if network is not None}

    def options(self, node: Node, k: int, temperature: float = 1.0, then: Iterable[Node] = ()) -> Steps[Options]:
        """The k likeliest next tokens, with probabilities over the whole vocabulary. One k a decoding.

        `then` are the nodes likeliest to be asked about next. They fill a batch's idle rows.
        """
        if node.options is None:
            yield (self._expand, k, temperature), ((node, then),)
        if node.unused_options:
            node.unused_options = False
            self._count_speculative(-1, self.policy, self.reference)
        assert node.options is not None
        return node.options

    def value(self, node: Node, then: Iterable[Node] = ()) -> Steps[float]:
        """The critic's value of one node. `then` is as for `options`."""
        if node.value is None:
            yield (self._value,), ((node, then),)
        if node.unused_value:
            node.unused_value = False
            self._count_speculative(-1, self.critic)
        assert node.value is not None
        return node.value

    def values(self, nodes: Sequence[Node], guide: Guide = "critic") -> Steps[list[float]]:
        """The critic's value of each node, or the normalised reward of its text."""
        fill, attribute = (self._value, "value") if guide == "critic" else (self._score, "score")
        if unknown := [(node, ()) for node in nodes if getattr(node, attribute) is None]:
            yield (fill,), unknown
        return [getattr(node, attribute) for node in nodes]

    def draw(
        self, nodes: Sequence[Node], rng: Random, filters: Filters, scorer: Scorer = policy_logits
    ) -> Steps[list[Node]]:
        """One sampled child of each node."""
        return (yield (self._draw, filters, scorer), [(node, rng.getrandbits(64)) for node in nodes])

    def best(
        self, nodes: Sequence[Node], k: int, scorer: Scorer = policy_logits
    ) -> Steps[list[list[tuple[int, float]]]]:
        """Each node's k best next tokens with their scores, leaving out those scored minus infinity."""
        return (yield (self._best, k, scorer), nodes)

    def likeness(self, nodes: Sequence[Node]) -> Steps[list[float]]:
        """The largest cosine between the policy's state at each node and at any earlier token."""
        return (yield (self._likeness,), nodes)

    def logits(self, network: Network | None, nodes: Sequence[Node]) -> Tensor:
        """For scorers, which run inside a batch."""
        assert network is not None, "the method must list it in needs()"
        return network.logits([node.prefix for node in nodes]).index_fill_(1, self._banned, -inf)

    def _chunks(self, nodes: Sequence[Node]) -> list[slice]:
        """Run the transformers on all nodes at once, then take the vocabulary-wide part a slice at a time."""
        for network in (self.policy, self.reference, self.amateur):
            if network is not None:
                network.run([node.prefix for node in nodes])
        return logit_slices(len(nodes), self.policy.device)

    def _filled(self, asked: Asked, unknown: str) -> tuple[list[Node], list[Node]]:
        """The nodes asked about, once each, and guesses to fill the idle rows, taken from each search in turn."""
        nodes = dict(asked)
        # Below this many rows, a pass spends so much on reading the weights that a fair guess pays for its row.
        idle = (_FREE_ROWS if self.policy.device.type == "cpu" else 3 * _FREE_ROWS) - len(nodes)
        # A long prompt's KV is read once a pass too, and that can cost more than a row: a guess may save a pass.
        stems = {node.prefix.task: node.prefix.task.stem // _STEM_A_ROW for node in nodes if node.prefix.task.stem}
        idle = max(idle, sum(min(rows, 4) + 1 for rows in stems.values()) - len(nodes))
        guesses: dict[Node, None] = {}
        turns = deque(map(iter, nodes.values()))
        while turns and len(guesses) < idle:
            then = turns.popleft()
            for node in then:
                if getattr(node, unknown) is None and node not in nodes and node not in guesses:
                    guesses[node] = None
                    turns.append(then)
                    break
        return list(nodes), list(guesses)

    def _count_speculative(self, rows: int, *networks: Network | None) -> None:
        for network in filter(None, networks):
            network.speculative_rows += rows

    def _expand(self, asked: Asked, k: int, temperature: float) -> None:
        nodes, guesses = self._filled(asked, "options")
        for node in guesses:
            node.unused_options = True
        self._count_speculative(len(guesses), self.policy, self.reference)
        nodes += guesses
        for chunk in self._chunks(nodes):
            logits = policy_logits(self, nodes[chunk])
            best, tokens = choosing.top_k(logits, k)
            ratios = torch.zeros_like(best)
            if self.reference is not None:
                reference = self.logits(self.reference, nodes[chunk]).log_softmax(1).gather(1, tokens)
                ratios = logits.log_softmax(1).gather(1, tokens) - reference
            probabilities = logits.div_(temperature).softmax(1).gather(1, tokens)
            best, tokens, *figures = torch.stack([best, tokens.float(), probabilities, ratios]).cpu()  # One transfer.
            lists = (each.tolist() for each in (best, tokens.long(), *figures))
            for node, scores, ids, *rest in zip(nodes[chunk], *lists, strict=True):
                if (count := _possible(scores)) < len(scores):
                    ids, *rest = (each[:count] for each in (ids, *rest))
                node.options = Options(ids, *rest)

    def _best(self, nodes: Sequence[Node], k: int, scorer: Scorer) -> list[list[tuple[int, float]]]:
        found = []
        for chunk in self._chunks(nodes):
            scores = scorer(self, nodes[chunk])
            # Unlike topk, max breaks ties towards the lowest id, as transformers' greedy search does.
            best, tokens = scores.max(1, keepdim=True) if k == 1 else choosing.top_k(scores, k)
            for ids, values in torch.stack([tokens.float(), best], 1).tolist():
                found.append(list(zip(map(int, ids), values[: _possible(values)], strict=False)))
        return found

    def _draw(self, asked: Sequence[tuple[Node, int]], filters: Filters, scorer: Scorer) -> list[Node]:
        nodes, seeds = [node for node, _ in asked], np.array([seed for _, seed in asked], np.uint64)
        drawn = []
        for chunk in self._chunks(nodes):
            rows = {node: row for row, node in enumerate(dict.fromkeys(nodes[chunk]))}
            scores = scorer(self, list(rows))
            if len(rows) < len(seeds[chunk]):
                scores = scores[[rows[node] for node in nodes[chunk]]]
            tokens = choosing.draw(scores, seeds[chunk], filters)
            if self.keep_logprobs:
                scores = scores.div_(filters.temperature).log_softmax(1)
            ids, chosen = torch.stack([tokens.float(), scores.gather(1, tokens[:, None])[:, 0]]).tolist()
            _possible(chosen)
            for node, token, logprob in zip(nodes[chunk], ids, chosen, strict=True):
                drawn.append(node.child(int(token)))
                drawn[-1].prefix.logprob = logprob if self.keep_logprobs else 0.0
        return drawn

    def _value(self, asked: Asked) -> None:
        assert self.critic is not None, "the method must list it in needs()"
        nodes, guesses = self._filled(asked, "value")
        for node in guesses:
            node.unused_value = True
        self._count_speculative(len(guesses), self.critic)
        nodes += guesses
        values = self.critic.values([node.prefix for node in nodes]).tolist()
        _possible(values)
        for node, value in zip(nodes, values, strict=True):
            node.value = value

    def _score(self, asked: Asked) -> None:
        assert self.reward is not None, "the method must list it in needs()"
        nodes = list(dict.fromkeys(node for node, _ in asked))
        for node, score in zip(nodes, self.reward(nodes), strict=True):
            node.score = score

    def _likeness(self, nodes: Sequence[Node]) -> list[float]:
        return self.policy.likeness([node.prefix for node in nodes]).tolist()


def _possible(scores: list[float]) -> int:
    """How many scores are above minus infinity. NaN stops the decoding, which would otherwise go on at random."""
    if isnan(sum(scores)):
        raise ValuetreeError("a model returned NaN: check its weights, or try --dtype float32 or bfloat16")
    return len(scores) - scores.count(-inf)
