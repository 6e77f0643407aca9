"""A user's function in TRL's convention: `f(prompts, completions, **columns) -> list[float]`."""

import asyncio
import inspect
import math
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Self

from valuetree.data.chats import Messages
from valuetree.errors import ValuetreeError, brief
from valuetree.rewards.code_identity import dependency_digest, function_digest, short_hash
from valuetree.rewards.reward import RewardInput, Score
from valuetree.rewards.terms import Term
from valuetree.runtime.user_code import load_attribute, place_of

_LOOP_LOCK = threading.Lock()


class FunctionReward:
    """Calls the function with the arguments that it takes, and checks what it returns."""

    def __init__(
        self, function: Callable[..., Any], name: str | None = None, digest: str | None = None
    ) -> None:
        self.function = function
        self.name = name or f"python:{getattr(function, '__name__', type(function).__name__)}"
        self.fingerprint = self.signature = digest or function_digest(function)
        self.dependencies = ""
        """A digest of its source file and all that this uses, if it was loaded by name."""
        self.rows = 0
        self.progress: dict[str, int] = {}

    @classmethod
    def named(cls, term: Term) -> Self:
        """Run the file of `FILE.py:FUNCTION`, or import the module of `MODULE:FUNCTION`."""
        source: Any = Path(term.target)
        if term.kind == "file":
            function = load_attribute(source, term.detail, "reward")
            reward = cls(function, term.text, short_hash(source.read_bytes()))
        else:
            reward = cls(load_attribute(term.target, term.detail, "reward"), term.text)
            source = getattr(sys.modules[term.target], "__file__", None)
        reward.dependencies = dependency_digest(Path(source)) if source else ""
        return reward

    def __call__(self, samples: Sequence[RewardInput]) -> list[Score]:
        """Score all the texts in one call of the function."""
        metrics: dict[str, float] = {}
        extras: dict[str, Sequence[Any]] = {}
        try:
            returned = self._call(samples, metrics, extras)
        except Exception as error:
            culprit = self._culprit(samples, error)
            text = f", for {culprit.completion!r:.80} ({culprit.prompt.where})" if culprit else ""
            raise ValuetreeError(
                f"the reward {self.name} raised {brief(error)}{place_of(error)}{text}"
            ) from error
        scores = []
        for n, value in enumerate(self._checked(returned, samples)):
            own = {column: values[n] for column, values in extras.items() if n < len(values)}
            applies = value is not None
            scores.append(Score(value or 0.0, applies=applies, metrics=metrics, extras=own))
        return scores

    def _call(
        self,
        samples: Sequence[RewardInput],
        metrics: dict[str, float],
        extras: dict[str, Sequence[Any]],
    ) -> Any:
        """What the function returns. What it logs goes into `metrics` and `extras`."""
        from transformers import TrainerState

        names = dict.fromkeys(name for sample in samples for name in sample.prompt.columns)
        arguments = {
            "log_metric": lambda name, value: metrics.update({name: float(value)}),
            "log_extra": lambda column, values: extras.update({column: list(values)}),
            "trainer_state": TrainerState(**self.progress),
            **{name: [sample.prompt.columns.get(name) for sample in samples] for name in names},
            "prompts": [sample.prompt.content for sample in samples],
            "completions": [_completion(sample) for sample in samples],
            "completion_ids": [list(sample.token_ids) for sample in samples],
        }
        parameters = inspect.signature(self.function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        returned = self.function(**arguments)
        if inspect.isawaitable(returned):
            returned = _awaited(returned)
        return list(returned) if isinstance(returned, Iterator) else returned

    def _culprit(self, samples: Sequence[RewardInput], error: Exception) -> RewardInput | None:
        """A text that raises this kind of error by itself, found by halving the batch."""
        if isinstance(error, OSError | MemoryError):  # No text's fault, and slow to meet again.
            return None
        while len(samples) > 1:
            middle = len(samples) // 2
            halves = (samples[:middle], samples[middle:])
            samples = next((half for half in halves if self._raises(half, type(error))), [])
        return samples[0] if samples else None

    def _raises(self, samples: Sequence[RewardInput], kind: type[Exception]) -> bool:
        try:
            self._call(samples, {}, {})
        except Exception as error:
            return type(error) is kind
        return False

    def _checked(self, returned: Any, samples: Sequence[RewardInput]) -> list[float | None]:
        reward = f"the reward {self.name}"
        values = None
        if not isinstance(returned, str | Mapping | set):  # These iterate, but not over the scores.
            with suppress(TypeError, ValueError, RuntimeError):
                values = [None if value is None else float(value) for value in returned]
        if values is None:
            raise ValuetreeError(f"{reward} must return a list of numbers, not {returned!r:.80}")
        if len(values) != len(samples):
            raise ValuetreeError(f"{reward} returned {len(values)} scores for {len(samples)} texts")
        for value, sample in zip(values, samples, strict=True):
            if not math.isfinite(value or 0):
                raise ValuetreeError(f"{reward} returned {value} for {sample.completion!r:.80}")
        return values


def _completion(sample: RewardInput) -> str | Messages:
    if isinstance(sample.prompt.content, str):
        return sample.completion
    return [{"role": "assistant", "content": sample.completion}]


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all async rewards, since their semaphores and clients belong to the first they meet.

    It has a thread of its own, so that it also works where a notebook's loop is running.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async rewards", daemon=True).start()
    return loop


def _awaited(awaitable: Awaitable[Any]) -> Any:
    async def finish() -> Any:
        try:
            return await awaitable
        except SystemExit as error:  # It would stop the loop, and leave the caller waiting.
            raise RuntimeError(f"it called exit({error.code!r})") from error

    with _LOOP_LOCK:
        future = asyncio.run_coroutine_threadsafe(finish(), _event_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C, it must not go on in the background.
