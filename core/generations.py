"""Generation files and what is stored beside them. docs/formats.md describes both."""

import uuid
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from valuetree.core.errors import ValuetreeError
from valuetree.core.files import (
    append_line,
    appended_lines,
    check_format,
    discard,
    json_line,
    read_json,
    write_atomically,
    write_json,
)
from valuetree.core.prompts import Prompt, to_prompt
from valuetree.core.records import Record, plain_name, read_records

FORMAT_VERSION = 1
_OWN_KEYS = ("index", "sample", "completion", "token_ids", "reference", "columns")


def beside(path: Path, kind: str) -> Path:
    """`mcts.jsonl` has `mcts.jsonl.meta.json`, and likewise for trees, values and scores."""
    return path.with_name(f"{path.name}.{kind}.json")


def read_beside(path: Path, kind: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not beside(path, kind).exists():
        return {}
    stored = read_json(beside(path, kind))
    check_format(stored, FORMAT_VERSION, beside(path, kind))
    return stored


def write_beside(path: Path, kind: str, content: dict[str, Any]) -> None:
    write_json(beside(path, kind), {"format_version": FORMAT_VERSION, **content}, indent=1 if kind == "meta" else None)


@dataclass(frozen=True)
class Row:
    group: int
    """Numbers the prompts, from 0, in order of appearance."""
    prompt: Prompt
    completion: str
    token_ids: list[int] | None


@dataclass(frozen=True)
class Generations:
    name: str
    rows: list[Row]
    meta: dict[str, Any] = field(default_factory=dict)


def read_generations(path: Path, limit: int | None = None) -> Generations:
    meta = read_beside(path, "meta")
    read = to_generations(str(path), read_records(str(path), ["completion"]))
    return Generations(read.name, [row for row in read.rows if limit is None or row.group < limit], meta)


def to_generations(name: str, records: Iterable[Record]) -> Generations:
    """Rows with one prompt, and one index if they have any, are that prompt's samples."""
    rows: list[Row] = []
    groups: dict[tuple[str, str], int] = {}
    for where, record in records:
        fields = {plain_name(key): value for key, value in record.items()}
        if not isinstance(fields.get("completion"), str) or "prompt" not in fields:
            raise ValuetreeError(f"{where}: a row needs a prompt and a completion, and this has {', '.join(record)}")
        prompt = to_prompt((where, record), ["prompt"])
        columns = {key: value for key, value in prompt.columns.items() if plain_name(key) not in _OWN_KEYS}
        columns |= fields["columns"] if isinstance(fields.get("columns"), dict) else {}
        group = groups.setdefault((str(fields.get("index")) if "sample" in fields else "", prompt.text), len(groups))
        tokens = fields["token_ids"] if isinstance(fields.get("token_ids"), list) else None
        rows.append(Row(group, replace(prompt, columns=columns), fields["completion"], tokens))
    if not rows:
        raise ValuetreeError(f"{name} holds no generations")
    return Generations(name, rows)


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

    def open(self, identity: dict[str, Any], total: int, overwrite: bool) -> tuple[str, set[tuple[int, int]]] | None:
        """A name for this attempt and the (index, sample) pairs already done, or None if the file is finished."""
        self.refuse_to_clobber(overwrite)
        started = self.folder / "identity.json"
        if overwrite and started.exists():
            discard(self.folder)
        if started.exists():
            self._same(read_json(started), identity)
        elif self.output.exists() and not overwrite:
            self._same(read_beside(self.output, "meta").get("identity", {}), identity)
            if (count := sum(1 for _ in appended_lines(self.output))) != total:
                raise ValuetreeError(f"{self.output} has {count} of its {total} rows left: pass --overwrite to redo it")
            return None
        else:
            write_json(started, identity)
        return uuid.uuid4().hex[:8], {(entry["row"]["index"], entry["row"]["sample"]) for _, entry in self._entries()}

    def append(self, attempt: str, rank: int, row: dict[str, Any], cost: dict[str, float]) -> None:
        """`cost` is what this process has spent in this attempt so far."""
        append_line(self.folder / f"{attempt}-{rank}.jsonl", {"row": row, "cost": cost})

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
        spent = {
            "seconds": round(sum(seconds.values()), 3),
            "emitted_tokens": sum(len(row["token_ids"]) for row in rows.values()),
            "rows": {name: count for name, count in counts.items() if "_" not in name},
            **{
                f"{kind}_rows": {
                    name.removesuffix(f"_{kind}"): count for name, count in counts.items() if name.endswith(f"_{kind}")
                }
                for kind in ("prefill", "speculative")
            },
        }
        write_atomically(self.output, (json_line(rows[key]) for key in sorted(rows)))
        write_beside(self.output, "meta", meta | spent)
        discard(self.folder)

    def _entries(self) -> Iterable[tuple[str, dict[str, Any]]]:
        return ((part.stem, entry) for part in sorted(self.folder.glob("*.jsonl")) for entry in appended_lines(part))

    def _same(self, stored: dict[str, Any], identity: dict[str, Any]) -> None:
        # A setting that a later release adds is absent from the stored ones, so it must be off by default.
        added = [key for key, value in identity.items() if value and key not in stored]
        if changed := [key for key in stored or ["settings"] if stored.get(key, ...) != identity.get(key)] or added:
            raise ValuetreeError(
                f"{self.output} was made with different {', '.join(changed[:4])}: "
                "choose another place, or pass --overwrite"
            )
