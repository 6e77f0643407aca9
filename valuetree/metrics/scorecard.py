"""One file's figures, as they are gathered."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from valuetree.errors import out_of_memory
from valuetree.metrics.intervals import mean_with_interval
from valuetree.storage.generations import GenerationFile, read_beside, write_beside

_REVISION = 3
"""Raise it when the code that makes a stored score changes, so that old scores are made again."""

Measure = dict[str, Any]
"""What one model said of a file's texts."""
T = TypeVar("T")


class Scorecard:
    """A file's summary, and each metric's value on each row."""

    def __init__(self, generations: GenerationFile, seed: int, path: Path | None = None) -> None:
        """What models say of the texts is kept beside `path`, if there is one."""
        self.rows = rows = generations.rows
        self.meta = generations.meta
        self.groups = [row.group for row in rows]
        self.seed = seed
        self._path = path
        self._measures = read_beside(path, "scores").get("measures", {}) if path else {}
        scored = [(replace(row.prompt, where=""), row.completion, row.token_ids) for row in rows]
        self._texts = hashlib.sha256(repr(scored).encode()).hexdigest()[:16]
        prompts = max(self.groups) + 1
        self.summary: dict[str, Any] = {
            "file": generations.name,
            "prompts": prompts,
            "samples_per_prompt": len(rows) / prompts,
            "intervals": {},
            "notes": [],
        }
        self.samples: dict[str, Sequence[float | None]] = {}

    def save(self) -> None:
        """Keep the measures so far, and which rows met the goal."""
        if self._path:
            scores = {"measures": self._measures, "goals": self.samples.get("goal_rate")}
            write_beside(self._path, "scores", scores)

    def add(
        self, metric: str, values: Sequence[float | None], groups: Sequence[int] | None = None
    ) -> None:
        """Summarise a value for each row, or for each of `groups`. None is left out of the mean."""
        self.samples[metric] = values
        mean, interval = mean_with_interval(values, groups or self.groups, self.seed)
        self.summary[metric] = mean
        self.summary["intervals"][metric] = interval

    def by_prompt(self, values: Sequence[T]) -> dict[int, list[T]]:
        """The rows' values, gathered under their prompts' numbers."""
        gathered: dict[int, list[T]] = {}
        for group, value in zip(self.groups, values, strict=True):
            gathered.setdefault(group, []).append(value)
        return gathered

    def note(self, text: str) -> None:
        """Add a line to go under the table."""
        self.summary["notes"].append(text)

    def measured(self, name: str, by: str | None, measure: Callable[[], Measure]) -> Measure:
        """The stored measure, or a new one.

        `by` names all that it depends on besides the texts. If that cannot be known, it is None.
        """
        key = by and f"{by} {self._texts} {_REVISION}"
        if not key or self._measures.get(name, {}).get("by") != key:
            with out_of_memory(f"lower --batch_size, or use a smaller {name} model"):
                self._measures[name] = {"by": key, **measure()}
            self.save()
        cut = self._measures[name].get("cut")
        if cut:
            self.note(f"{cut} texts overflowed the {name} model's window and were cut")
        return self._measures[name]
