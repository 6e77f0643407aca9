"""Filling a small batch with what its searches are likely to ask next. It changes no result."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from typing_extensions import override

from valuetree.decode.context import Search
from valuetree.decode.engine.jobs import JobSettings
from valuetree.decode.engine.sequence import RunningSample
from valuetree.decode.next_tokens import NO_OPTIONS, Options, OptionsQuery
from valuetree.decode.requests import Guide, OptionsRequest, Request, Steps, ValuesRequest
from valuetree.decode.tree import Node, Prefix
from valuetree.runtime.batching import sizes_for

_PROMPT_TOKENS_PER_ROW = 160
_LONG_PROMPT = 64


class _Guessing(Search):
    """An unexpanded node leads nowhere, and one with no value has its nearest ancestor's."""

    @override
    def options(self, node: Node, k: int, temperature: float = 1.0) -> Steps[Options]:
        query = OptionsQuery(k, temperature, self.banned)
        options = _known(node.prefix, query)
        if options is None:
            yield OptionsRequest("policy", (node.prefix,), query)
        return options or NO_OPTIONS

    @override
    def value(self, node: Node, guide: Guide = "critic") -> Steps[float]:
        prefix = node.prefix
        value = _known(prefix, guide)
        if value is None:
            yield ValuesRequest(guide, (prefix,))
        while value is None and prefix.parent:
            prefix = prefix.parent
            value = _known(prefix, guide)
        return value or 0.0


def _known(prefix: Prefix, key: Hashable) -> Any:
    return prefix.answers.get(key, prefix.prefetched.get(key))


def choose(batch: Sequence[RunningSample]) -> list[tuple[Request, JobSettings]]:
    """Requests for the idle rows of a batch."""
    first = batch[0].request
    if not isinstance(first, OptionsRequest) and first.key != "critic":
        return []
    asked = {prefix for each in batch for prefix in each.request.prefixes}
    # A long prompt's KV is read once a pass, which can cost more than a row does.
    lengths = (len(task.ids) for task in {prefix.task for prefix in asked})
    worthwhile = sum(min(n // _PROMPT_TOKENS_PER_ROW, 4) + 1 for n in lengths if n > _LONG_PROMPT)
    rows = max(sizes_for(batch[0].settings.roles.device).free_rows, worthwhile)
    # A fuller batch takes longer, which a sample with no patience would have to wait for.
    if len(asked) >= rows or not all(each.settings.patience for each in batch):
        return []

    chosen = []
    turns = deque((each, _upcoming(each)) for each in batch if each.search.remaining)
    while turns and len(asked) < rows:
        running, guesses = turns.popleft()
        guess = next((each for each in guesses if each.prefixes[0] not in asked), None)
        if guess is not None:
            asked.add(guess.prefixes[0])
            chosen.append((guess, running.settings))
            turns.append((running, guesses))
    return chosen


def set_aside(guesses: Sequence[tuple[Request, JobSettings]]) -> None:
    """Keep their answers apart until they are asked for, so that costs count only needed rows."""
    for request, settings in guesses:
        [prefix] = request.prefixes
        prefix.prefetched[request.key] = prefix.answers.pop(request.key)
        settings.roles.count_guesses(request.role, 1)


def _upcoming(running: RunningSample) -> Iterator[Request]:
    """A search's next requests that are like its present one, by running it on guessed answers."""
    search = running.search
    if search.remaining:
        steps = search.remaining(_Guessing(search.rng, search.banned))
        yield from (request for request in steps if request.key == running.request.key)
