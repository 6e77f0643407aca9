"""Generation files and what is stored beside them. docs/formats.md describes both."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from valuetree.data.prompts import Prompt, to_prompt
from valuetree.data.records import Record, plain_name, read_records
from valuetree.errors import ValuetreeError
from valuetree.runtime.files import (
    check_format,
    read_json,
    write_json,
)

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


def costs(meta: Mapping[str, Any]) -> dict[str, Any]:
    """Seconds, and forward positions per token for each model. Other tools' files have none."""
    if not meta.get("emitted_tokens"):
        return {}
    per_token = {
        f"{kind}_per_token": {
            name: count / meta["emitted_tokens"] for name, count in meta.get(kind, {}).items() if count
        }
        for kind in ("rows", "speculative_rows")
    }
    return {"seconds": meta["seconds"], **per_token}
