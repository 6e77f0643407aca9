"""One file's figures, as they are gathered."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from valuetree.errors import out_of_memory
from valuetree.metrics.intervals import mean_with_interval
from valuetree.storage.generations import GenerationFile


class Evaluation:
    """What models said of these texts before is taken from `measures`; what they say now is added, and saved."""

    def __init__(self, generations: GenerationFile, seed: int, measures: dict[str, Any], save: Callable[[], None]) -> None:
        rows = generations.rows
        self.groups, self.seed, self._measures, self._save = [row.group for row in rows], seed, measures, save
        texts = [(row.prompt.content, row.completion) for row in rows]
        self._texts = hashlib.sha256(repr(texts).encode()).hexdigest()[:16]
        columns = [(row.prompt.columns, row.prompt.reference, row.token_ids) for row in rows]
        self._texts += hashlib.sha256(repr(columns).encode()).hexdigest()[:8]  # Rewards and MAUVE read these too.
        prompts = max(self.groups) + 1
        self.summary: dict[str, Any] = {"file": generations.name, "prompts": prompts}
        self.summary |= {"samples_per_prompt": len(rows) / prompts, "intervals": {}, "notes": []}
        self.samples: dict[str, Sequence[float | None]] = {}  # Each metric's value on each row.

    def __getstate__(self) -> dict[str, Any]:
        """Only the figures travel to other processes."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def add(self, metric: str, values: Sequence[float | None], groups: Sequence[int] | None = None) -> None:
        self.samples[metric] = values
        self.summary[metric], self.summary["intervals"][metric] = mean_with_interval(
            values, groups or self.groups, self.seed
        )

    def note(self, text: str, when: Any = True) -> None:
        if when:
            self.summary["notes"].append(text)

    def measured(self, name: str, by: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """`by` names all that the measure depends on besides the texts."""
        key = f"{by} {self._texts}"
        if self._measures.get(name, {}).get("by") != key:
            with out_of_memory(f"lower --batch_size, or use a smaller {name} model"):
                self._measures[name] = {"by": key, **measure()}
            self._save()
        cut = self._measures[name].get("cut")
        self.note(f"{cut} texts overflowed the {name} model's window and were cut", cut)
        return self._measures[name]
