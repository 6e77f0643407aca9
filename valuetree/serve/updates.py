"""What a request hears from the engine, with the scores that only the engine's thread can get."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from valuetree.decode.engine.jobs import Decided, Finished, Job
from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.tree import Prefix
from valuetree.serve import scores
from valuetree.serve.requests import CheckedRequest
from valuetree.serve.scores import Chance


class Update(NamedTuple):
    """What is new in one choice. Its chances and values are empty unless they were asked for."""

    job: Job
    sample: int
    tokens: list[int]
    reason: str | None
    """Why it has finished, if it has."""
    chances: Sequence[Chance]
    values: Sequence[float]
    prompt_chances: Sequence[Chance | None]


class JobWatcher:
    """Turns the events of one of a request's jobs into updates, and posts them."""

    def __init__(
        self, request: CheckedRequest, model: LocalPolicy, post: Callable[[Update], object]
    ) -> None:
        self._request = request
        self._model = model
        self._post = post
        self._reported: Counter[int] = Counter()  # How many tokens of each sample.
        self._prompt_chances: Sequence[Chance | None] = ()

    def __call__(self, event: Decided | Finished, path: Sequence[Prefix]) -> None:
        """As the engine's watcher."""
        request = self._request
        new = path[self._reported[event.sample] :] if request.generates else []
        self._reported[event.sample] = len(path)
        reason: str | None = None
        if isinstance(event, Finished):
            reason = event.reason if request.generates else "length"
        count = request.body.alternatives
        if count is not None and request.echoes and not self._prompt_chances:
            root = cast(Prefix, path[0].parent)
            self._prompt_chances = scores.prompt_chances(self._model, root, count)
        update = Update(
            event.job,
            event.sample,
            tokens=[prefix.token for prefix in new],
            reason=reason,
            chances=[] if count is None else scores.completion_chances(self._model, new, count),
            values=scores.values(event.job.settings, new) if request.body.return_values else [],
            prompt_chances=self._prompt_chances,
        )
        self._post(update)
