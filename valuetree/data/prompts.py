"""Prompts: plain text or chat messages, with the columns that came with them."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import islice
from typing import Any

from valuetree.data.records import Record, plain_name, read_records
from valuetree.errors import ValuetreeError
from valuetree.runtime.console import warn
from valuetree.runtime.settings import MAX_PROMPT_CHARACTERS, PromptSelection

Messages = list[dict[str, Any]]
TEXT_COLUMNS = ("prompt", "messages", "text", "prompts")


@dataclass(frozen=True)
class Prompt:
    content: str | Messages
    where: str = "the prompt"
    reference: str | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    """The rest of its row, for a Python reward."""

    @property
    def text(self) -> str:
        return as_text(self.content)


def as_text(content: str | Messages) -> str:
    """A chat as plain paragraphs, for judges and pages that know no template."""
    if isinstance(content, str):
        return content
    return "".join(f"{message['content']}\n\n" for message in content)


def read_prompts(source: str, selection: PromptSelection) -> list[Prompt]:
    """`source` is a file, `hf:NAME[:CONFIG][@SPLIT]`, or a shipped set such as `demo:test/negative`."""
    if source.startswith("demo:"):
        shipped = files("valuetree.configs") / "prompts" / f"{source.removeprefix('demo:')}.jsonl"
        if not shipped.is_file():
            raise ValuetreeError(f"{source} is not a shipped set: use demo:train|test/negative|neutral|positive")
        source = str(shipped)
    wanted = [plain_name(selection.column)] if selection.column else TEXT_COLUMNS
    records = read_records(source, wanted, selection.encoding)
    end = None if selection.limit is None else selection.offset + selection.limit
    prompts = [to_prompt(record, wanted) for record in islice(records, selection.offset, end)]
    if not prompts:
        raise ValuetreeError(f"{source} holds no prompts" + (" past --offset" if selection.offset else ""))
    if empty := [prompt for prompt in prompts if not prompt.text.strip()]:
        warn(f"{empty[0].where}: the prompt is blank ({len(empty)} in all), so the model starts a text of its own")
    return prompts


def from_memory(items: Iterable[Any]) -> list[Prompt]:
    """Prompts given as strings, lists of messages, or rows."""
    rows = (item if isinstance(item, dict) else {"prompt": item} for item in items)
    prompts = [to_prompt((f"prompt {index}", row)) for index, row in enumerate(rows)]
    if not prompts:
        raise ValuetreeError("there are no prompts")
    return prompts


def to_prompt(record: Record, wanted: Sequence[str] = TEXT_COLUMNS) -> Prompt:
    where, row = record
    keys = {plain_name(key): key for key in row}
    key = next((keys[name] for name in wanted if name in keys and row[keys[name]] is not None), None)
    if key is None:
        present = ", ".join(name for name in row if row[name] is not None) or "nothing"
        raise ValuetreeError(f"{where}: no {wanted[0]} (the row has {present}); --column names the one to use")
    if sum(plain_name(other) == plain_name(key) for other in row) > 1:
        raise ValuetreeError(f"{where}: two columns are named {plain_name(key)}; rename one")
    content = row[key]
    if isinstance(content, dict):  # DExperts: {"prompt": {"text": ...}}
        content = next((value for name, value in content.items() if plain_name(name) == "text"), content)
    if isinstance(content, str) and plain_name(key) == "messages":  # A table's cell holds them as JSON.
        try:
            content = json.loads(content)
        except ValueError:
            raise ValuetreeError(f"{where}: messages must be a JSON list of role and content") from None
    _check(content, where)
    reference = row.get(keys.get("reference", ""))
    columns = {name: value for name, value in row.items() if name != key}
    return Prompt(content, where, reference if isinstance(reference, str) else None, columns)


def _check(content: Any, where: str) -> None:
    is_chat = isinstance(content, list) and all(
        isinstance(message, dict) and isinstance(message.get("role"), str) and isinstance(message.get("content"), str)
        for message in content
    )
    if not isinstance(content, str) and not (is_chat and content):
        raise ValuetreeError(f"{where}: a prompt is text, or messages with a role and content, not {content!r:.60}")
    text = as_text(content)
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise ValuetreeError(f"{where}: {len(text):,} characters, past the limit of {MAX_PROMPT_CHARACTERS:,}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValuetreeError(f"{where}: the text holds half of a Unicode character; repair or remove it") from None
