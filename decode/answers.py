"""Answering a batch of queries with the models' back ends."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf, isnan
from typing import Any

import numpy as np
import torch
from torch import Tensor

from valuetree.decode import sampler
from valuetree.decode.backends.base import Backend
from valuetree.decode.prefix import Node, Prefix
from valuetree.decode.queries import (
    AdvantagesQuery,
    BestQuery,
    LikenessQuery,
    Options,
    OptionsQuery,
    Query,
    SampleQuery,
    ValueQuery,
)
from valuetree.errors import ValuetreeError
from valuetree.runtime.batching import logit_slices, padded


@dataclass(eq=False)
class Models:
    """The models of one decoding, by role."""

    policy: Backend
    critic: Backend | None = None
    reference: Backend | None = None
    amateur: Backend | None = None
    reward: Callable[[Sequence[Prefix]], Sequence[float]] | None = None
    """The normalised reward of each prefix's text."""
    banned: Sequence[int] = ()
    kl_coef: float = 0.0
    gamma: float = 1.0
    keep_logprobs: bool = False
    """Note each sampled token's log-probability, which spares PPO a forward pass."""

    def __post_init__(self) -> None:
        roles = {"policy": self.policy, "critic": self.critic, "reference": self.reference, "amateur": self.amateur}
        self.backends = {role: backend for role, backend in roles.items() if backend is not None}
        self._banned = torch.tensor(list(self.banned), dtype=torch.long, device=self.policy.device)

    @torch.inference_mode()
    def answer(self, query: Query, nodes: Sequence[Node], details: Sequence[Any] = ()) -> Sequence[Any]:
        """An answer for each node."""
        prefixes = [node.prefix for node in nodes]
        match query:
            case OptionsQuery():
                return [each for part in self._parts(prefixes) for each in self._options(query, prefixes[part])]
            case BestQuery():
                return [each for part in self._parts(prefixes) for each in self._best(query, prefixes[part])]
            case SampleQuery():
                return [
                    each for part in self._parts(prefixes) for each in self._sample(query, nodes[part], details[part])
                ]
            case AdvantagesQuery():
                return self._advantages(prefixes, details)
            case LikenessQuery():
                return self.policy.likeness(prefixes).tolist()
            case ValueQuery("reward"):
                if self.reward is None:
                    raise _undeclared("reward")
                return self.reward(prefixes)
        values = self._backend("critic").values(prefixes).tolist()
        _possible(values)
        return values

    def count_speculative(self, query: Query, rows: int) -> None:
        for backend in [self.critic] if isinstance(query, ValueQuery) else [self.policy, self.reference]:
            if backend is not None:
                backend.counters.speculative += rows

    def _backend(self, role: str) -> Backend:
        if role not in self.backends:
            raise _undeclared(role)
        return self.backends[role]

    def _logits(self, prefixes: Sequence[Prefix], role: str) -> Tensor:
        return self._backend(role).logits(prefixes).index_fill_(1, self._banned, -inf)

    def _parts(self, prefixes: Sequence[Prefix]) -> list[slice]:
        """Run the transformers on all prefixes at once, then take the vocabulary-wide part a slice at a time."""
        for backend in (self.policy, self.reference, self.amateur):
            if backend is not None:
                backend.run(prefixes)
        return logit_slices(len(prefixes), self.policy.device)

    def _advantages(self, prefixes: Sequence[Prefix], tokens: Sequence[Sequence[int]]) -> list[list[float]]:
        rows = self._backend("critic").advantages(prefixes, padded(tokens, self.policy.device)["input_ids"]).tolist()
        _possible([sum(row) for row in rows])
        return [row[: len(own)] for row, own in zip(rows, tokens, strict=True)]

    def _options(self, query: OptionsQuery, prefixes: Sequence[Prefix]) -> Iterator[Options]:
        logits = self._logits(prefixes, "policy")
        best, tokens = sampler.top_k(logits, query.k)
        ratios = torch.zeros_like(best)
        if self.reference is not None:
            reference = self._logits(prefixes, "reference").log_softmax(1).gather(1, tokens)
            ratios = logits.log_softmax(1).gather(1, tokens) - reference
        probabilities = logits.div_(query.temperature).softmax(1).gather(1, tokens)
        best, tokens, *figures = torch.stack([best, tokens.float(), probabilities, ratios]).cpu()  # One transfer.
        for scores, *columns in zip(*(each.tolist() for each in (best, tokens.long(), *figures)), strict=True):
            count = _possible(scores)
            yield Options(*(column[:count] for column in columns))

    def _best(self, query: BestQuery, prefixes: Sequence[Prefix]) -> Iterator[dict[int, float]]:
        scores = query.scorer(partial(self._logits, prefixes))
        # Unlike topk, max breaks ties towards the lowest id, as transformers' greedy search does.
        best, tokens = scores.max(1, keepdim=True) if query.k == 1 else sampler.top_k(scores, query.k)
        for ids, values in torch.stack([tokens.float(), best], 1).tolist():
            yield dict(zip(map(int, ids), values[: _possible(values)], strict=False))

    def _sample(self, query: SampleQuery, nodes: Sequence[Node], seeds: Sequence[int]) -> Iterator[Node]:
        rows = {node: row for row, node in enumerate(dict.fromkeys(nodes))}
        scores = query.scorer(partial(self._logits, [node.prefix for node in rows]))
        if len(rows) < len(nodes):
            scores = scores[[rows[node] for node in nodes]]
        tokens = sampler.sample(scores, np.array(seeds, np.uint64), query.params)
        if self.keep_logprobs:
            scores = scores.div_(query.params.temperature).log_softmax(1)
        ids, chosen = torch.stack([tokens.float(), scores.gather(1, tokens[:, None])[:, 0]]).tolist()
        _possible(chosen)
        for node, token, logprob in zip(nodes, ids, chosen, strict=True):
            child = node.child(int(token))
            child.prefix.logprob = logprob if self.keep_logprobs else 0.0
            yield child


def _undeclared(need: str) -> ValuetreeError:
    return ValuetreeError(f'the method asks the {need}, so its needs() must hold "{need}"')


def _possible(scores: list[float]) -> int:
    """How many scores are above minus infinity. NaN stops the decoding, which would otherwise go on at random."""
    if isnan(sum(scores)):
        raise ValuetreeError("a model returned NaN: check its weights, or try --dtype float32 or bfloat16")
    return len(scores) - scores.count(-inf)
