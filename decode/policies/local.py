"""A policy that is a language model in this process."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from torch import Tensor

from valuetree.decode.backends.runner import Runner
from valuetree.decode.caches import Cache
from valuetree.decode.policies import from_logits
from valuetree.decode.policies.base import Distribution, PolicyAbility
from valuetree.decode.prefix import Prefix
from valuetree.decode.queries import Drawn, Options, OptionsQuery, SampleQuery
from valuetree.runtime.batching import logit_slices


class LocalPolicy:
    """The transformer reads a whole batch at once, and its logits are made a slice at a time."""

    abilities: frozenset[PolicyAbility] = frozenset({"options", "logits"})

    def __init__(self, runner: Runner, name: str = "policy") -> None:
        self._runner = runner
        self.caches: Mapping[str, Cache] = {name: runner}

    @property
    def base(self) -> Self:
        """It wraps no other policy."""
        return self

    def read(self, prefixes: Sequence[Prefix]) -> None:
        """Run the transformer on the prefixes that it has not seen."""
        self._runner.run(prefixes)

    def options(self, prefixes: Sequence[Prefix], queries: Sequence[OptionsQuery]) -> list[Options]:
        """Each prefix's likeliest next tokens."""
        found = []
        for part in self._slices(prefixes):
            found += from_logits.options(self._runner.logits(prefixes[part]), queries[part])
        return found

    def sample(
        self, prefixes: Sequence[Prefix], queries: Sequence[SampleQuery], seeds: Sequence[int]
    ) -> list[Drawn]:
        """A next token for each prefix."""
        found = []
        for part in self._slices(prefixes):
            logits = self._logits_of_repeated(prefixes[part])
            found += from_logits.sample(logits, queries[part], seeds[part])
        return found

    def distribution(self, prefixes: Sequence[Prefix], query: SampleQuery) -> Distribution:
        """It samples from the whole vocabulary."""
        logits = self.logits(prefixes, query.banned)
        return Distribution(None, logits, logits)

    def logits(self, prefixes: Sequence[Prefix], banned: frozenset[int]) -> Tensor:
        """[prefixes, vocabulary]"""
        return from_logits.without(self._runner.logits(prefixes), banned)

    def prompt_logits(self, root: Prefix) -> Iterator[Tensor]:
        """In slices, the logits that predict each token of a prompt but its first."""
        return self._runner.prompt_logits(root)

    def logits_of(self, prefixes: Sequence[Prefix], tokens: Tensor) -> Tensor:
        """[prefixes, K], on the device that the tokens came on."""
        return self._runner.logits_of(prefixes, tokens.to(self._runner.device)).to(tokens.device)

    def likeness(self, prefixes: Sequence[Prefix]) -> list[float]:
        """By the last layer's states."""
        return self._runner.likeness(prefixes).tolist()

    def _slices(self, prefixes: Sequence[Prefix]) -> list[slice]:
        self.read(prefixes)
        return logit_slices(len(prefixes), self._runner.device)

    def _logits_of_repeated(self, prefixes: Sequence[Prefix]) -> Tensor:
        """Sibling samples often stand at one prefix, which is projected once."""
        rows = {prefix: row for row, prefix in enumerate(dict.fromkeys(prefixes))}
        logits = self._runner.logits(list(rows))
        if len(rows) == len(prefixes):
            return logits
        return logits[[rows[prefix] for prefix in prefixes]]
