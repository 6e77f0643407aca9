"""A generations file while it is being written."""

import uuid
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from valuetree.errors import ValuetreeError
from valuetree.runtime import files
from valuetree.storage.generations import beside, read_beside, write_beside


class Journal:
    """An unfinished generations file: a folder to which each process appends its rows as they finish.

    Each attempt appends to new files, so a line torn by a kill is only ever a file's last.
    """

    def __init__(self, output: Path) -> None:
        self.output, self.folder = output, output.with_name(f"{output.name}.partial")

    def refuse_to_clobber(self, overwrite: bool) -> None:
        """The part of `open` that needs no model."""
        if self.output.is_dir():
            raise ValuetreeError(f"--output {self.output} is a folder: name a .jsonl file")
        ours = beside(self.output, "meta").exists() or (self.folder / "identity.json").exists()
        if self.output.exists() and not ours and not overwrite:
            raise ValuetreeError(f"{self.output} exists: choose another --output, or pass --overwrite")

    def stored_dtype(self, overwrite: bool) -> str | None:
        """That of the rows that are there already, which a resume keeps."""
        if overwrite:
            return None
        started = self.folder / "identity.json"
        identity = files.read_json(started) if started.exists() else read_beside(self.output, "meta").get("identity")
        return (identity or {}).get("dtype")

    def open(self, identity: dict[str, Any], total: int, overwrite: bool) -> tuple[str, set[tuple[int, int]]] | None:
        """A name for this attempt and the (index, sample) pairs already done, or None if the file is finished."""
        self.refuse_to_clobber(overwrite)
        started = self.folder / "identity.json"
        if overwrite and started.exists():
            files.discard(self.folder)
        if started.exists():
            self._same(files.read_json(started), identity)
        elif self.output.exists() and not overwrite:
            self._same(read_beside(self.output, "meta").get("identity", {}), identity)
            if (count := sum(1 for _ in files.appended_lines(self.output))) != total:
                raise ValuetreeError(f"{self.output} has {count} of its {total} rows left: pass --overwrite to redo it")
            return None
        else:
            files.write_json(started, identity)
        return uuid.uuid4().hex[:8], {(entry["row"]["index"], entry["row"]["sample"]) for _, entry in self._entries()}

    def append(self, attempt: str, rank: int, row: dict[str, Any], cost: dict[str, float]) -> None:
        """`cost` is what this process has spent in this attempt so far."""
        files.append_line(self.folder / f"{attempt}-{rank}.jsonl", {"row": row, "cost": cost})

    def finish(self, meta: dict[str, Any], total: int) -> None:
        rows, costs = {}, {}
        for part, entry in self._entries():
            rows[entry["row"]["index"], entry["row"]["sample"]], costs[part] = entry["row"], entry["cost"]
        if len(rows) != total:
            raise ValuetreeError(f"{self.folder} holds {len(rows)} of {total} rows: run the command again to finish")
        seconds: dict[str, float] = {}  # Processes run side by side, and attempts one after another.
        counts: Counter[str] = Counter()
        for part, cost in costs.items():
            attempt = part.partition("-")[0]
            seconds[attempt] = max(seconds.get(attempt, 0), cost.pop("seconds"))
            counts.update(cost)
        trees = {str(index): row.pop("trees") for (index, _), row in sorted(rows.items()) if "trees" in row}
        for kind in ("trees", "values", "scores"):
            beside(self.output, kind).unlink(missing_ok=True)
        if trees:
            write_beside(self.output, "trees", {"trees": trees})
        spent: dict[str, Any] = {"seconds": round(sum(seconds.values()), 3)}
        spent["emitted_tokens"] = sum(len(row["token_ids"]) for row in rows.values())
        spent |= {"rows": {}, "prefill_rows": {}, "speculative_rows": {}}
        for name, count in counts.items():
            role, _, kind = name.partition("_")
            spent[f"{kind}_rows" if kind else "rows"][role] = count
        files.write_atomically(self.output, (files.json_line(rows[key]) for key in sorted(rows)))
        write_beside(self.output, "meta", meta | spent)
        files.discard(self.folder)

    def _entries(self) -> Iterable[tuple[str, dict[str, Any]]]:
        return (
            (part.stem, entry) for part in sorted(self.folder.glob("*.jsonl")) for entry in files.appended_lines(part)
        )

    def _same(self, stored: dict[str, Any], identity: dict[str, Any]) -> None:
        # A setting that a later release adds is absent from the stored ones, so it must be off by default.
        added = [key for key, value in identity.items() if value and key not in stored]
        if changed := [key for key in stored or ["settings"] if stored.get(key, ...) != identity.get(key)] or added:
            raise ValuetreeError(
                f"{self.output} was made with different {', '.join(changed[:4])}: "
                "choose another place, or pass --overwrite"
            )
