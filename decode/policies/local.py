"""A policy that is a language model in this process."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from math import inf
from typing import Self

import numpy as np
import torch
from torch import Tensor

from valuetree.decode import sampling
from valuetree.decode.backends.runner import Runner
from valuetree.decode.constraints import constrain
from valuetree.decode.next_tokens import Options, OptionsQuery
from valuetree.decode.policies.base import PolicyAbility
from valuetree.decode.policies.options import as_options, by_query
from valuetree.decode.tree import Prefix
from valuetree.runtime.batching import logit_slices
from valuetree.runtime.transfers import upload


class LocalPolicy:
    """The transformer reads a whole batch at once, and its logits are made a slice at a time."""

    abilities: frozenset[PolicyAbility] = frozenset({"options"})

    def __init__(self, runner: Runner, name: str = "policy") -> None:
        self._runner = runner
        self._is_constrained = name != "amateur"  # Its penalties would cancel the expert's.
        self.caches: Mapping[str, Runner] = {name: runner}

    @property
    def base(self) -> Self:
        """It wraps no other policy."""
        return self

    def read(self, prefixes: Sequence[Prefix]) -> None:
        """Run the transformer on the prefixes that it has not seen."""
        self._runner.run(prefixes)

    def options(self, prefixes: Sequence[Prefix], queries: Sequence[OptionsQuery]) -> list[Options]:
        """Each prefix's likeliest next tokens."""
        self.read(prefixes)
        return by_query(self._options, prefixes, queries)

    def _options(self, prefixes: Sequence[Prefix], query: OptionsQuery) -> list[Options]:
        tables = []
        for part in logit_slices(len(prefixes), self._runner.device, self._runner.vocabulary):
            logits = self.logits(prefixes[part], query.banned)
            top, tokens = sampling.best(logits, query.k)
            probabilities = logits.softmax(1).gather(1, tokens)
            # The likeliest token's probability never underflows, so the others' logs come from it.
            logprobs = top - top[:, :1] + probabilities[:, :1].log()
            if query.temperature != 1:
                probabilities = logits.div_(query.temperature).softmax(1).gather(1, tokens)
            tables.append(torch.stack([tokens.float(), probabilities, logprobs]))
        return as_options(torch.cat(tables, 1))

    def logits(self, prefixes: Sequence[Prefix], banned: frozenset[int]) -> Tensor:
        """[prefixes, vocabulary]. Samples often stand at one prefix, which is projected once."""
        distinct = list(dict.fromkeys(prefixes))
        logits = self._runner.logits(distinct)
        if self._is_constrained:
            constrain(logits, distinct)
        if banned:
            columns = upload(tokens_below(banned, logits.shape[1]), logits.device)
            logits.index_fill_(1, columns, -inf)
        if len(distinct) == len(prefixes):
            return logits
        rows = {prefix: row for row, prefix in enumerate(distinct)}
        return logits.index_select(0, upload([rows[each] for each in prefixes], logits.device))

    def own_logits(self, prefixes: Sequence[Prefix]) -> Tensor:
        """The same, whatever their tasks' constraints."""
        return self._runner.logits(prefixes)

    def prompt_logits(self, root: Prefix) -> Iterator[Tensor]:
        """In slices, the logits that predict each token of a prompt but its first."""
        return self._runner.prompt_logits(root)

    def logits_of(self, prefixes: Sequence[Prefix], tokens: Tensor) -> Tensor:
        """[prefixes, K], on the device that the tokens came on."""
        return self._runner.logits_of(prefixes, tokens).to(tokens.device)

    def likeness(self, prefixes: Sequence[Prefix]) -> list[float]:
        """By the last layer's states."""
        return self._runner.likeness(prefixes).tolist()


@lru_cache(maxsize=16)
def tokens_below(tokens: frozenset[int], vocabulary: int) -> np.ndarray:
    """Those that a model of this vocabulary has a logit for."""
    return np.array([token for token in tokens if token < vocabulary], np.int64)
