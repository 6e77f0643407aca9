"""A generations file while it is being written."""

import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from valuetree.errors import ValuetreeError
from valuetree.runtime import files
from valuetree.storage import upgrade
from valuetree.storage.generations import KINDS_BESIDE, beside, read_beside, take_kl, write_beside


class Journal:
    """An unfinished generations file: a folder to which each process appends rows as they finish.

    Each attempt appends to new files, so a line torn by a kill is only ever a file's last.
    """

    def __init__(self, output: Path) -> None:
        self.output = output
        self.folder = output.with_name(f"{output.name}.partial")
        self._started = self.folder / "identity.json"

    def refuse_to_clobber(self, overwrite: bool) -> None:
        """The part of `open` that needs no model."""
        if self.output.is_dir():
            raise ValuetreeError(f"--output {self.output} is a folder: name a .jsonl file")
        ours = beside(self.output, "meta").exists() or self._started.exists()
        if self.output.exists() and not ours and not overwrite:
            raise ValuetreeError(
                f"{self.output} exists: choose another --output, or pass --overwrite"
            )

    def stored_identity(self) -> dict[str, Any]:
        """What the rows that are there already were made with. It is empty if there are none."""
        if self._started.exists():
            return files.read_json(self._started)
        meta = read_beside(self.output, "meta")
        if not meta.get("identity"):
            return {}
        return meta["identity"] | {"format_version": meta["format_version"]}

    def open(
        self,
        identity: dict[str, Any],
        total: int,
        overwrite: bool,
        defaults: Mapping[str, Any] = {},
    ) -> tuple[str, set[tuple[int, int]]] | None:
        """A name for this attempt and the (index, sample) pairs done, or None if all are.

        A stored identity that lacks a key was made at that key's value in `defaults`.
        """
        self.refuse_to_clobber(overwrite)
        if overwrite and self._started.exists():
            files.discard(self.folder)
        if self._started.exists():
            self._refuse_changes(identity, defaults)
        elif self.output.exists() and not overwrite:
            self._refuse_changes(identity, defaults)
            count = sum(1 for _ in files.appended_lines(self.output))
            if count != total:
                raise ValuetreeError(
                    f"{self.output} has {count} of its {total} rows left: "
                    "pass --overwrite to redo it"
                )
            return None
        else:
            files.write_json(self._started, identity | {"format_version": upgrade.RESULTS_FORMAT})
        done = {_place(entry["row"]) for _, entry in self._entries()}
        return uuid.uuid4().hex[:8], done

    def append(self, attempt: str, rank: int, row: dict[str, Any], cost: dict[str, float]) -> None:
        """Keep a finished row. `cost` is what this process has spent in this attempt so far."""
        files.append_line(self.folder / f"{attempt}-{rank}.jsonl", {"row": row, "cost": cost})

    def finish(self, meta: dict[str, Any], total: int) -> None:
        """Write the rows in order as the generations file, with its meta, and drop the folder."""
        by_place = {}
        costs = {}
        version = self.stored_identity().get("format_version", 1)
        for part, entry in self._entries():
            by_place[_place(entry["row"])] = upgrade.figures(entry["row"], version)
            costs[part] = entry["cost"]
        if len(by_place) != total:
            raise ValuetreeError(
                f"{self.folder} holds {len(by_place)} of {total} rows: "
                "run the command again to finish"
            )
        rows = [by_place[place] for place in sorted(by_place)]
        trees = {str(row["index"]): row.pop("trees") for row in rows if "trees" in row}
        kl = take_kl(rows)
        for kind in KINDS_BESIDE:
            beside(self.output, kind).unlink(missing_ok=True)
        if trees:
            write_beside(self.output, "trees", {"trees": trees})
        if kl:
            write_beside(self.output, "kl", kl)
        files.write_atomically(self.output, map(files.json_line, rows))
        write_beside(self.output, "meta", meta | _spent(costs, rows))
        files.discard(self.folder)

    def _entries(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for part in sorted(self.folder.glob("*.jsonl")):
            for entry in files.appended_lines(part):
                yield part.stem, entry

    def _refuse_changes(self, identity: dict[str, Any], defaults: Mapping[str, Any]) -> None:
        stored = upgrade.identity(self.stored_identity(), identity)
        different = upgrade.differences(stored, identity, defaults) if stored else ["settings"]
        if different:
            raise ValuetreeError(
                f"{self.output} was made with different {', '.join(different[:4])}: "
                "choose another place, or pass --overwrite"
            )


def _place(row: dict[str, Any]) -> tuple[int, int]:
    return row["index"], row["sample"]


def _spent(costs: dict[str, dict[str, Any]], rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The meta's account of costs, from the last cost that each process noted in each attempt."""
    seconds: dict[str, float] = {}  # Processes run side by side, and attempts one after another.
    counts: Counter[str] = Counter()
    for part, cost in costs.items():
        attempt = part.partition("-")[0]
        seconds[attempt] = max(seconds.get(attempt, 0), cost.pop("seconds"))
        counts.update(cost)
    spent: dict[str, Any] = {
        "seconds": round(sum(seconds.values()), 3),
        "emitted_tokens": sum(len(row["token_ids"]) for row in rows),
        "rows": {},
        "prefill_rows": {},
        "speculative_rows": {},
    }
    for name, count in counts.items():
        role, _, kind = name.rpartition("_")
        if f"{kind}_rows" in spent:
            spent[f"{kind}_rows"][role] = count
        else:  # A proxy's name may hold an underscore too.
            spent["rows"][name] = count
    return spent
