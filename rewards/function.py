"""A user's Python function in TRL's convention: `f(prompts, completions, **columns) -> list[float]`."""

import asyncio
import hashlib
import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from valuetree.errors import ValuetreeError, brief, suggest
from valuetree.rewards.reward import Sample, Score


class FunctionReward:
    def __init__(self, function: Callable[..., Any], name: str | None = None, source: bytes = b"") -> None:
        self.function = function
        self.name = name or f"python:{getattr(function, '__name__', type(function).__name__)}"
        self.fingerprint = hashlib.sha256(source).hexdigest()[:16]
        self.rows = 0

    @classmethod
    def from_file(cls, path: Path, attribute: str) -> "FunctionReward":
        path = path.expanduser().resolve()
        spec = importlib.util.spec_from_file_location(f"valuetree_user_{path.stem}", path)
        if not path.is_file() or spec is None or spec.loader is None:
            raise ValuetreeError(f"the reward's file {path} does not exist")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # It may import its neighbours.
        try:
            spec.loader.exec_module(module)
        except Exception as error:
            raise ValuetreeError(f"the reward's file {path} failed to load ({brief(error)})") from error
        if not callable(getattr(module, attribute, None)):
            raise ValuetreeError(f"{path} has no function {attribute}{suggest(attribute, vars(module))}")
        return cls(getattr(module, attribute), f"{path}:{attribute}", path.read_bytes())

    def __call__(self, samples: Sequence[Sample]) -> list[Score]:
        if not samples:
            return []
        try:
            returned = self.function(**self._arguments(samples))
            if inspect.iscoroutine(returned):
                with ThreadPoolExecutor(1) as thread:  # A notebook's own event loop is already running.
                    returned = thread.submit(asyncio.run, returned).result()
        except Exception as error:
            raise ValuetreeError(f"the reward {self.name} raised {brief(error)}") from error
        try:
            values = [float(value) for value in returned]
        except (TypeError, ValueError, RuntimeError):
            raise ValuetreeError(
                f"the reward {self.name} must return a list of numbers, not {returned!r:.80}"
            ) from None
        if len(values) != len(samples):
            raise ValuetreeError(f"the reward {self.name} returned {len(values)} scores for {len(samples)} texts")
        for value, sample in zip(values, samples, strict=True):
            if not math.isfinite(value):
                raise ValuetreeError(f"the reward {self.name} returned {value} for {sample.completion!r:.80}")
        return [Score(value) for value in values]

    def _arguments(self, samples: Sequence[Sample]) -> dict[str, Any]:
        names = dict.fromkeys(name for sample in samples for name in sample.prompt.columns)
        arguments = {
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
