"""Generation files and what is stored beside them. docs/formats.md describes both."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import BaseModel, FiniteFloat, ValidationError

from valuetree.data.columns import Record, by_plain_name, cell, plain_name, with_nested
from valuetree.data.containers import listed
from valuetree.data.prompts import TEXT_COLUMNS, Prompt, to_prompt
from valuetree.data.records import read_records
from valuetree.data.text import refuse_half_characters
from valuetree.errors import ValuetreeError
from valuetree.runtime.console import warn
from valuetree.runtime.files import read_json, write_json
from valuetree.runtime.settings import Settings
from valuetree.storage import upgrade
from valuetree.storage.upgrade import RESULTS_FORMAT

KINDS_BESIDE = ("meta", "trees", "kl", "values", "scores")
_OWN_KEYS = ("index", "sample", "completion", "token_ids", "reference", "columns")


class Kl(BaseModel):
    """A row in memory has these fields. A file has them beside it, as their last digits vary."""

    kl: FiniteFloat
    """Nats from the untrained model."""
    kl_is_bound: bool = False
    kl_candidates: int | None = None


def beside(path: Path, kind: str) -> Path:
    """`mcts.jsonl` has `mcts.jsonl.meta.json`, and likewise for trees, kl, values and scores."""
    return path.with_name(f"{path.name}.{kind}.json")


def read_beside(path: Path, kind: str) -> dict[str, Any]:
    """What is stored beside a generations file. It is empty if there is no such file."""
    file = beside(path, kind)
    return upgrade.beside(read_json(file), kind, file) if file.exists() else {}


def write_beside(path: Path, kind: str, content: dict[str, Any]) -> None:
    """Store something beside a generations file. Only the meta is laid out for people to read."""
    indent = 1 if kind == "meta" else None
    write_json(beside(path, kind), {"format_version": RESULTS_FORMAT, **content}, indent=indent)


def read_results(path: Path) -> list[dict[str, Any]]:
    """The summaries in a comparison's results.json."""
    stored = read_json(path)
    version = upgrade.format_of(stored, RESULTS_FORMAT, path)
    return [upgrade.figures(result, version) for result in stored["results"]]


class GenerationColumns(Settings):
    """How to read another tool's file."""

    prompt_column: str | None = None
    """The prompt's column, if it has none of the usual names. Dots reach into it: doc.question."""
    completion_column: str | None = None
    """The column of the completion, or of a list of them, if not completion or generations."""
    reference_column: str | None = None
    """The column of the human text, for MAUVE, if not reference."""
    encoding: str | None = None
    """The file's encoding, such as cp1251, where it cannot be detected."""

    @property
    def completions(self) -> list[str]:
        """The names that the completion's column may have."""
        named = self.completion_column
        return [plain_name(named)] if named else ["completion", "generations"]


@dataclass(frozen=True)
class Generation:
    """One completion of one prompt."""

    group: int
    """Numbers the prompts, from 0, in order of appearance."""
    prompt: Prompt
    completion: str
    token_ids: list[int] | None
    kl: Kl | None = None


@dataclass(frozen=True)
class GenerationFile:
    """The rows of a file, and what is known of how they were made."""

    name: str
    rows: list[Generation]
    meta: dict[str, Any] = field(default_factory=dict)


def as_generations(given: Any, columns: GenerationColumns) -> GenerationFile:
    """Generations from a path, or from rows in a list, a data set, a DataFrame or the like."""
    if isinstance(given, str | PathLike):
        return read_generations(Path(given), None, columns)
    records = [(f"row {number}", row) for number, row in enumerate(listed(given))]
    for where, row in records:
        if not isinstance(row, dict):
            raise ValuetreeError(f"{where} must be a dict with a prompt and a completion")
    return to_generations("rows", records, columns)


def read_generations(
    path: Path, limit: int | None = None, columns: GenerationColumns | None = None
) -> GenerationFile:
    """The rows of the first `limit` prompts. `columns` matters only to another tool's file."""
    path = path.expanduser()
    meta = read_beside(path, "meta") if path.is_file() else {}
    if meta or not columns:
        columns = GenerationColumns()
    records = read_records(str(path), columns.completions, columns.encoding)
    if meta and limit:  # Our own files are in the order of their prompts.
        records = takewhile(lambda record: record[1].get("index", 0) < limit, records)
    if meta:
        records = _with_kl(records, read_beside(path, "kl"))
    read = to_generations(str(path), records, columns)
    rows = [row for row in read.rows if limit is None or row.group < limit]
    return GenerationFile(read.name, rows, meta)


def take_kl(rows: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """Remove `kl` from the rows, and return what goes beside their file, if every row had it."""
    taken = [{key: row.pop(key, None) for key in Kl.model_fields} for row in rows]
    if not taken or any(each["kl"] is None for each in taken):
        return None
    return {
        "kl_is_bound": any(each["kl_is_bound"] for each in taken),
        "kl_candidates": taken[0]["kl_candidates"],
        "kl": {_kl_key(row): each["kl"] for row, each in zip(rows, taken, strict=True)},
    }


def _with_kl(records: Iterator[Record], stored: Mapping[str, Any]) -> Iterator[Record]:
    """The rows as they were before `take_kl`."""
    figures = stored.get("kl", {})
    facts = {key: stored[key] for key in stored.keys() & Kl.model_fields.keys()}
    for where, row in records:
        key = _kl_key(row)
        yield where, (row | facts | {"kl": figures[key]} if key in figures else row)


def _kl_key(row: Mapping[str, Any]) -> str:
    """By name and not by position, so that a file whose rows were filtered still reads right."""
    return f"{row.get('index')}/{row.get('sample')}"


def to_generations(
    name: str, records: Iterable[Record], columns: GenerationColumns
) -> GenerationFile:
    """Rows with one prompt, and one index if they have any, are that prompt's samples."""
    named = (columns.completion_column, columns.prompt_column, columns.reference_column)
    nested = [plain_name(each) for each in named if each]
    rows: list[Generation] = []
    groups: dict[tuple[str, str], int] = {}
    blank: list[str] = []
    for where, record in records:
        record = with_nested(record, nested)
        fields = by_plain_name(record)
        prompt, completions = _prompt_and_completions((where, record), columns)
        if not prompt.text.strip() and "token_ids" not in fields:  # Decoding warned of ours.
            blank.append(where)
        index = str(fields.get("index")) if "sample" in fields else ""
        group = groups.setdefault((index, prompt.text), len(groups))
        if len(completions) == 1:
            tokens = fields["token_ids"] if isinstance(fields.get("token_ids"), list) else None
            rows.append(Generation(group, prompt, completions[0], tokens, _kl_of((where, fields))))
        else:
            rows += [Generation(group, prompt, text, None) for text in completions]
    if not rows:
        raise ValuetreeError(f"{name} holds no generations")
    if blank:
        warn(f"{blank[0]}: the prompt is blank ({len(blank)} in all), and the row is still scored")
    if len(groups) > 1 and all(_repeats_prompt(row) for row in rows):
        warn(f"{name}: every completion starts with its prompt, which is then scored twice")
    return GenerationFile(name, rows)


def _prompt_and_completions(record: Record, columns: GenerationColumns) -> tuple[Prompt, list[str]]:
    where, row = record
    fields = by_plain_name(row)
    key = next((key for key in columns.completions if key in fields), "")
    wanted = [each for each in TEXT_COLUMNS if each != key]
    if columns.prompt_column:
        wanted = [plain_name(columns.prompt_column)]
    completions = _texts(cell(record, key))
    has_texts = completions and all(isinstance(text, str) for text in completions)
    if not has_texts or fields.keys().isdisjoint(wanted):
        present = ", ".join(str(name) for name in row if row[name] is not None)
        raise ValuetreeError(
            f"{where}: a row needs a prompt and a completion, and this has {present}; "
            "--prompt_column and --completion_column name them"
        )
    refuse_half_characters(completions, where)
    stored = fields["columns"] if isinstance(fields.get("columns"), dict) else {}
    row = {each: stored[each] for each in ("tools", "chat_template_kwargs") if each in stored} | row
    if columns.reference_column:
        row["reference"] = fields.get(plain_name(columns.reference_column))
    prompt = to_prompt((where, row), wanted[:1] if wanted[0] in fields else wanted)
    hidden = {*_OWN_KEYS, key}
    if {"index", "sample", "token_ids"} <= fields.keys():  # In another's row, kl is a column too.
        hidden.update(Kl.model_fields)
    others = {name: each for name, each in prompt.columns.items() if plain_name(name) not in hidden}
    return replace(prompt, columns=others | stored), completions


def _texts(value: Any) -> list[Any]:
    """A text, DExperts' {"text": ...}, an assistant's message, or a list or an object of those."""
    if isinstance(value, dict):
        if value.get("role") in ("system", "user"):  # A whole chat is not a list of samples.
            return [None]
        value = value.get("text", value.get("content", list(value.values())))
    if isinstance(value, list):
        return [text for each in value for text in _texts(each)]
    return [value]


def _kl_of(record: Record) -> Kl | None:
    """Where the method that wrote the row knew it. A spreadsheet may have turned it into text."""
    cells = {key: cell(record, key) for key in Kl.model_fields}
    with suppress(ValidationError):
        return Kl(**{key: value for key, value in cells.items() if value not in (None, "")})
    return None


def _repeats_prompt(row: Generation) -> bool:
    text = row.prompt.text.strip()
    return bool(text) and row.completion.lstrip().startswith(text)


def costs(meta: Mapping[str, Any]) -> dict[str, Any]:
    """Seconds, and forward positions per token for each model. Other tools' files have none."""
    tokens = meta.get("emitted_tokens")
    if not tokens:
        return {}
    spent = {"seconds": meta["seconds"]}
    for kind in ("rows", "speculative_rows"):
        counts = meta.get(kind, {}).items()
        spent[f"{kind}_per_token"] = {role: count / tokens for role, count in counts if count}
    return spent
