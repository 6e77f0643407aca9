"""A user's Python function in TRL's convention: `f(prompts, completions, **columns) -> list[float | None]`."""

import asyncio
import dis
import hashlib
import importlib
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from valuetree.errors import ValuetreeError, brief, suggest
from valuetree.rewards.reward import RewardInput, Score
from valuetree.runtime.user_code import load_attribute


class FunctionReward:
    def __init__(self, function: Callable[..., Any], name: str | None = None, source: bytes | None = None) -> None:
        self.function = function
        self.name = name or f"python:{getattr(function, '__name__', type(function).__name__)}"
        source = repr(_described(function, set())).encode() if source is None else source
        self.fingerprint = self.signature = hashlib.sha256(source).hexdigest()[:16]
        self.rows = 0
        self.progress: dict[str, int] = {}

    @classmethod
    def from_module(cls, name: str, attribute: str) -> "FunctionReward":
        try:
            module = importlib.import_module(name)
            function = getattr(module, attribute, None)
        except Exception as error:
            raise ValuetreeError(f"the reward's module {name} failed to load ({brief(error)})") from error
        if not callable(function):
            raise ValuetreeError(f"{name} has no function {attribute}{suggest(attribute, dir(module))}")
        return cls(function, f"{name}:{attribute}")

    @classmethod
    def from_file(cls, path: Path, attribute: str) -> "FunctionReward":
        path = path.expanduser().resolve()
        return cls(load_attribute(path, attribute, "reward"), f"{path}:{attribute}", path.read_bytes())

    def __call__(self, samples: Sequence[RewardInput]) -> list[Score]:
        if not samples:
            return []
        metrics: dict[str, float] = {}
        extras: dict[str, Sequence[Any]] = {}
        loggers = {
            "log_metric": lambda name, value: metrics.update({name: float(value)}),
            "log_extra": lambda column, values: extras.update({column: list(values)}),
        }
        try:
            returned = self.function(**self._arguments(samples, loggers))
            if inspect.iscoroutine(returned):
                returned = _awaited(returned)
        except Exception as error:
            raise ValuetreeError(f"the reward {self.name} raised {brief(error)}") from error
        scores = []
        for n, value in enumerate(self._checked(returned, samples)):
            own = {column: values[n] for column, values in extras.items() if n < len(values)}
            scores.append(Score(value or 0.0, applies=value is not None, metrics=metrics, extras=own))
        return scores

    def _checked(self, returned: Any, samples: Sequence[RewardInput]) -> list[float | None]:
        try:
            values = [None if value is None else float(value) for value in returned]
        except (TypeError, ValueError, RuntimeError):
            raise ValuetreeError(
                f"the reward {self.name} must return a list of numbers, not {returned!r:.80}"
            ) from None
        if len(values) != len(samples):
            raise ValuetreeError(f"the reward {self.name} returned {len(values)} scores for {len(samples)} texts")
        for value, sample in zip(values, samples, strict=True):
            if not math.isfinite(value or 0):
                raise ValuetreeError(f"the reward {self.name} returned {value} for {sample.completion!r:.80}")
        return values

    def _arguments(self, samples: Sequence[RewardInput], loggers: Mapping[str, Any]) -> dict[str, Any]:
        from transformers import TrainerState

        names = dict.fromkeys(name for sample in samples for name in sample.prompt.columns)
        arguments = {
            **loggers,
            "trainer_state": TrainerState(**self.progress),
            **{name: [sample.prompt.columns.get(name) for sample in samples] for name in names},
            "prompts": [sample.prompt.content for sample in samples],
            "completions": [
                each.completion
                if isinstance(each.prompt.content, str)
                else [{"role": "assistant", "content": each.completion}]
                for each in samples
            ],
            "completion_ids": [list(sample.token_ids) for sample in samples],
        }
        parameters = inspect.signature(self.function).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return arguments
        return {name: value for name, value in arguments.items() if name in parameters}


def _described(value: Any, seen: set[int]) -> Any:
    """A function's code and the constants that it reads, so that two lambdas differ, but no state that it writes."""
    if isinstance(value, int | float | str | bytes | re.Pattern | None):
        return value
    if isinstance(value, tuple | frozenset):
        return [_described(each, seen) for each in (value if isinstance(value, tuple) else sorted(value, key=repr))]
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _described(value.co_consts, seen)
    if isinstance(value, partial):
        return _described((value.func, value.args, tuple(value.keywords.items())), seen)
    if id(value) in seen or not callable(value) or isinstance(value, type):
        return None
    seen.add(id(value))
    function: Any = value if inspect.isroutine(value) else value.__call__
    if not hasattr(function, "__code__"):
        return getattr(value, "__name__", type(value).__name__)
    variables = inspect.getclosurevars(function)
    read = {**variables.globals, **variables.nonlocals, **getattr(getattr(function, "__self__", None), "__dict__", {})}
    written = {each.argval for each in dis.get_instructions(function) if each.opname.startswith("STORE_")}
    inputs = tuple((name, read[name]) for name in sorted(read.keys() - written))
    keywords = tuple((function.__kwdefaults__ or {}).items())
    return _described((function.__code__, function.__defaults__, keywords, inputs), seen)


def _awaited(coroutine: Any) -> Any:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(coroutine)
    with ThreadPoolExecutor(1) as thread:  # A notebook's own event loop is already running.
        return thread.submit(asyncio.run, coroutine).result()
