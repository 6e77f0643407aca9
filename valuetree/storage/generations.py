"""Generation files and what is stored beside them. docs/formats.md describes both."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from valuetree.data.prompts import TEXT_COLUMNS, Prompt, to_prompt
from valuetree.data.records import Record, plain_name, read_records
from valuetree.errors import ValuetreeError
from valuetree.runtime.files import (
    check_format,
    read_json,
    write_json,
)
from valuetree.runtime.settings import Settings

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


class GenerationColumns(Settings):
    """How to read another tool's file."""

    prompt_column: str | None = None
    """The column or key of the prompt, if it has none of the usual names."""
    completion_column: str | None = None
    """That of the completion, or of a list of them, if not completion or generations."""
    reference_column: str | None = None
    """That of the human text, for MAUVE, if not reference."""
    encoding: str | None = None
    """The file's encoding, such as cp1251, where it cannot be detected."""

    @property
    def completions(self) -> list[str]:
        return [plain_name(self.completion_column)] if self.completion_column else ["completion", "generations"]


@dataclass(frozen=True)
class Row:
    group: int
    """Numbers the prompts, from 0, in order of appearance."""
    prompt: Prompt
    completion: str
    token_ids: list[int] | None


@dataclass(frozen=True)
class GenerationFile:
    name: str
    rows: list[Row]
    meta: dict[str, Any] = field(default_factory=dict)


def read_generations(path: Path, limit: int | None = None, columns: GenerationColumns | None = None) -> GenerationFile:
    meta = read_beside(path, "meta")
    columns = GenerationColumns() if meta or not columns else columns
    records = read_records(str(path), columns.completions, columns.encoding)
    if meta and limit:  # Our own files are in the order of their prompts.
        records = takewhile(lambda record: record[1].get("index", 0) < limit, records)
    read = to_generations(str(path), records, columns)
    return GenerationFile(read.name, [row for row in read.rows if limit is None or row.group < limit], meta)


def to_generations(name: str, records: Iterable[Record], columns: GenerationColumns) -> GenerationFile:
    """Rows with one prompt, and one index if they have any, are that prompt's samples."""
    rows: list[Row] = []
    groups: dict[tuple[str, str], int] = {}
    for where, record in records:
        fields = {plain_name(key): value for key, value in record.items()}
        key = next((key for key in columns.completions if key in fields), "")
        wanted = (
            [plain_name(columns.prompt_column)]
            if columns.prompt_column
            else [each for each in TEXT_COLUMNS if each != key]
        )
        completions = _texts(fields.get(key))
        if (
            not completions
            or not all(isinstance(text, str) for text in completions)
            or fields.keys().isdisjoint(wanted)
        ):
            raise ValuetreeError(
                f"{where}: a row needs a prompt and a completion, and this has {', '.join(record)}; "
                "--prompt_column and --completion_column name them"
            )
        own = fields["columns"] if isinstance(fields.get("columns"), dict) else {}
        template = {each: own[each] for each in ("tools", "chat_template_kwargs") if each in own}
        reference = {"reference": fields.get(plain_name(columns.reference_column))} if columns.reference_column else {}
        prompt = to_prompt((where, template | record | reference), wanted[:1] if wanted[0] in fields else wanted)
        others = {each: value for each, value in prompt.columns.items() if plain_name(each) not in (*_OWN_KEYS, key)}
        group = groups.setdefault((str(fields.get("index")) if "sample" in fields else "", prompt.text), len(groups))
        tokens = fields["token_ids"] if isinstance(fields.get("token_ids"), list) and len(completions) == 1 else None
        rows += [Row(group, replace(prompt, columns=others | own), text, tokens) for text in completions]
    if not rows:
        raise ValuetreeError(f"{name} holds no generations")
    return GenerationFile(name, rows)


def _texts(value: Any) -> list[Any]:
    """A text, DExperts' {"text": ...}, an assistant's message, or a list or an object of any of those."""
    if isinstance(value, dict):
        value = value.get("text", value.get("content", list(value.values())))
    return [text for each in value for text in _texts(each)] if isinstance(value, list) else [value]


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
