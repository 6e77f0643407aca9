"""What every remote policy does, and the one for a server that gives tokens."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from math import exp, log
from typing import Self

from valuetree.decode.backends.runner import Runner
from valuetree.decode.next_tokens import (
    KL_CANDIDATES,
    Block,
    BlockQuery,
    Options,
    OptionsQuery,
    Query,
)
from valuetree.decode.policies.base import PolicyAbility
from valuetree.decode.policies.remote.dialects import Likeliest, Server
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Prefix
from valuetree.errors import ValuetreeError
from valuetree.runtime.endpoint import RefusedError

_SEEDS = 2**31


class RemotePolicy(ABC):
    """Each sample is a request with its own seed.

    A request is kept on its prefix. When the engine halves a batch to find the job that failed,
    nothing is asked again, and a dead server is waited for only once.
    """

    abilities: frozenset[PolicyAbility]
    caches: Mapping[str, Runner] = {}

    def __init__(self, server: Server) -> None:
        self.server = server
        self.endpoint = server.endpoint

    @property
    def base(self) -> Self:
        """It wraps no other policy."""
        return self

    def read(self, prefixes: Sequence[Prefix]) -> None:  # noqa: B027
        """Nothing can be asked before the query is known."""

    def extend(
        self, prefixes: Sequence[Prefix], queries: Sequence[BlockQuery], seeds: Sequence[int]
    ) -> list[Block]:
        """A sampled block after each prefix."""
        rows = list(zip(prefixes, zip(queries, seeds, strict=True), strict=True))
        new = [(prefix, key) for prefix, key in rows if key not in prefix.answers]
        calls = []
        for prefix, (query, seed) in new:
            room = prefix.task.max_new_tokens - prefix.depth
            calls.append(self._call(prefix, min(query.length or room, room), query, seed % _SEEDS))
        for (prefix, key), pending in zip(new, self.endpoint.start(calls), strict=True):
            prefix.answers[key] = pending
        for prefix, key in rows:  # None is left running when another fails.
            prefix.answers[key].wait()
        return [prefix.answers[key].get() for prefix, key in rows]

    def check(self, query: Query | None, tasks: Sequence[Task], banned: frozenset[int]) -> None:
        """Refuse a method that would put this query, if the server could not answer it."""
        if isinstance(query, BlockQuery):
            self.server.sampling(query.params, seed=0)

    def can_measure_kl(self) -> bool:
        """Whether the server gives the log-probabilities for that."""
        return False

    @abstractmethod
    def options(self, prefixes: Sequence[Prefix], queries: Sequence[OptionsQuery]) -> list[Options]:
        """Each prefix's likeliest next tokens."""

    @abstractmethod
    def _call(
        self, prefix: Prefix, length: int, query: BlockQuery, seed: int
    ) -> Callable[[], Block]:
        """A request for one block, to be made in another thread. It must not hold the prefix."""


class TokenPolicy(RemotePolicy):
    """A server that shares our tokenizer, and lists its likeliest tokens."""

    abilities: frozenset[PolicyAbility] = frozenset({"options", "blocks"})

    def __init__(self, server: Server, vocabulary: int) -> None:
        """The ids from `vocabulary` up only pad the model's output layer."""
        super().__init__(server)
        self._vocabulary = vocabulary
        self._confirm = cache(lambda count: self._likeliest([[0]], count))

    def check(self, query: Query | None, tasks: Sequence[Task], banned: frozenset[int]) -> None:
        """One small request shows whether it lists enough tokens."""
        super().check(query, tasks, banned)
        if isinstance(query, OptionsQuery):
            self._confirm(self._count(query._replace(banned=banned)))

    def can_measure_kl(self) -> bool:
        """Unless it was started with a lower limit than usual."""
        try:
            self._confirm(self._count(OptionsQuery(KL_CANDIDATES)))
        except RefusedError:
            return False
        return True

    def send_for(self, prefixes: Sequence[Prefix], queries: Sequence[OptionsQuery]) -> None:
        """The prefixes that want as many tokens go together."""
        by_count: defaultdict[int, dict[Prefix, None]] = defaultdict(dict)
        for prefix, count in zip(prefixes, map(self._count, queries), strict=True):
            if ("sent", count) not in prefix.answers:
                by_count[count][prefix] = None
        for count, own in by_count.items():
            prompts = list(map(_ids, own))
            [pending] = self.endpoint.start([partial(self._likeliest, prompts, count)])
            for row, prefix in enumerate(own):
                prefix.answers["sent", count] = pending, row

    def options(self, prefixes: Sequence[Prefix], queries: Sequence[OptionsQuery]) -> list[Options]:
        """Each prefix's likeliest next tokens."""
        self.send_for(prefixes, queries)
        found = []
        for prefix, query in zip(prefixes, queries, strict=True):
            pending, row = prefix.answers["sent", self._count(query)]
            found.append(self._as_options(pending.get()[row], query))
        return found

    def _count(self, query: OptionsQuery) -> int:
        """How many tokens to ask for, of which some may be banned."""
        if query.temperature != 1:
            raise ValuetreeError(
                "a server gives probabilities only at temperature 1, and this method asks for "
                f"them at {query.temperature:g}: for mcts, give --prior_temperature 1"
            )
        return min(query.k + len(query.banned), self._vocabulary)

    def _likeliest(self, prompts: Sequence[Sequence[int]], count: int) -> list[Likeliest]:
        size = self.endpoint.concurrency
        parts = (prompts[start : start + size] for start in range(0, len(prompts), size))
        needs = f"this method needs the server's {count} likeliest tokens"
        flag = self.server.habits.more_logprobs
        fix = f"start it with {flag} {count}" if flag else "lower --branching"
        try:
            found = [listed for part in parts for listed in self.server.likeliest(part, count)]
        except RefusedError as error:
            if "logprobs" in error.said:
                raise RefusedError(f"{needs}: {fix} ({error})") from None
            raise RefusedError(f"{needs}, but {error}") from None
        fewest = min(map(len, found))
        if fewest < count:
            raise RefusedError(f"{needs}: {fix} (it listed {fewest})")
        return found

    def _as_options(self, listed: Likeliest, query: OptionsQuery) -> Options:
        allowed = [each for each in listed.keys() - query.banned if 0 <= each < self._vocabulary]
        tokens = sorted(allowed, key=lambda token: (-listed[token], token))[: query.k]
        # The banned tokens' share goes to the rest. Rounding must not take it past what they hold.
        banned = sum(exp(listed[token]) for token in listed.keys() & query.banned)
        rest = max(1 - banned, sum(exp(listed[token]) for token in allowed), 1e-300)
        logprobs = [listed[token] - log(rest) for token in tokens]
        return Options(tokens, list(map(exp, logprobs)), logprobs)

    def _call(
        self, prefix: Prefix, length: int, query: BlockQuery, seed: int
    ) -> Callable[[], Block]:
        return partial(self._write, _ids(prefix), prefix.task.stop, length, query, seed)

    def _write(
        self, prompt: list[int], ends: frozenset[int], length: int, query: BlockQuery, seed: int
    ) -> Block:
        count = min(KL_CANDIDATES, self._vocabulary) if query.keep_options else 0
        written, has_ended, listed = self.server.complete(prompt, length, query, seed, count)
        tokens = [token for token in written if token < self._vocabulary]
        asked = OptionsQuery(KL_CANDIDATES, 1.0, query.banned)
        options = [self._as_options(each, asked) for each in listed if len(listed) == len(tokens)]
        if has_ended and ends.isdisjoint(tokens[-1:]):
            if not ends:
                raise ValuetreeError("the server ended a text, but --tokenizer has no end token")
            tokens.append(min(ends))
        if not tokens:
            raise ValuetreeError("the server wrote only tokens that --tokenizer does not have")
        return Block(tokens, options)


def _ids(prefix: Prefix) -> list[int]:
    return [*prefix.task.ids, *prefix.tokens()]
