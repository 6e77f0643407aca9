"""Prompts: plain text or chat messages, with the columns that came with them."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import files
from itertools import islice
from os import PathLike, fspath
from typing import Any

from valuetree.data.columns import Record, by_plain_name, is_chat, plain_name, with_nested
from valuetree.data.containers import listed
from valuetree.data.records import read_records
from valuetree.errors import ValuetreeError
from valuetree.runtime.console import warn
from valuetree.runtime.settings import MAX_PROMPT_CHARACTERS, ChatSettings, PromptSelection

Messages = list[dict[str, Any]]
TEXT_COLUMNS = (
    "prompt",
    "messages",
    "text",
    "prompts",
    "question",
    "instruction",
    "conversations",
    "turns",
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Prompt:
    """What a model is to continue or answer."""

    content: str | Messages
    where: str = "the prompt"
    """Its file and line, for messages."""
    reference: str | None = None
    """A person's continuation, if one is known."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The rest of its row, for a Python reward."""
    template_options: dict[str, Any] = field(default_factory=dict)
    """For a chat template: `tools`, and what `chat_template_kwargs` holds."""

    @property
    def ends_with_assistant(self) -> bool:
        """Whether it is a chat whose answer has been begun."""
        return not isinstance(self.content, str) and self.content[-1]["role"] == "assistant"

    @property
    def text(self) -> str:
        """Plain text, to which a completion can be appended as it is."""
        return as_text(self.content)


def as_text(content: str | Messages) -> str:
    """A chat as plain paragraphs, for judges and pages that know no template."""
    if isinstance(content, str):
        return content
    texts = [message.get("content") or "" for message in content]
    text = "\n\n".join(texts)
    is_prefill = content[-1]["role"] == "assistant"  # The completion goes on from its last letter.
    return text if is_prefill or not text else f"{text}\n\n"


def read_prompts(source: str, selection: PromptSelection) -> list[Prompt]:
    """Read a file, `hf:NAME[:CONFIG][@SPLIT]`, or a shipped set such as `demo:test/negative`."""
    if source.startswith("demo:"):
        source = _shipped(source)
    wanted = _wanted(selection.column)
    records = _with_one_column(read_records(source, wanted, selection.encoding), wanted)
    end = None if selection.limit is None else selection.offset + selection.limit
    prompts = [to_prompt(record, wanted) for record in islice(records, selection.offset, end)]
    if not prompts:
        past = " past --offset" if selection.offset else ""
        raise ValuetreeError(f"{source} holds no prompts{past}")
    empty = [prompt for prompt in prompts if not prompt.text.strip()]
    if empty:
        warn(
            f"{empty[0].where}: the prompt is blank ({len(empty)} in all), "
            "so the model starts a text of its own"
        )
    return prompts


def from_memory(given: Any, column: str | None = None) -> list[Prompt]:
    """Prompts from a path object, or from a container of strings, chats or rows.

    A bare string is one prompt, and not the name of a file.
    """
    if isinstance(given, PathLike):
        return read_prompts(fspath(given), PromptSelection(column=column))
    wanted = _wanted(column)
    items = listed(given)
    if is_chat(items) and by_plain_name(items[0]).keys().isdisjoint(wanted):
        items = [items]
    rows = (item if isinstance(item, dict) else {wanted[0]: item} for item in items)
    prompts = [to_prompt((f"prompt {index}", row), wanted) for index, row in enumerate(rows)]
    if not prompts:
        raise ValuetreeError("there are no prompts")
    return prompts


def _shipped(name: str) -> str:
    path = files("valuetree.configs") / "prompts" / f"{name.removeprefix('demo:')}.jsonl"
    if not path.is_file():
        raise ValuetreeError(
            f"{name} is not a shipped set: use demo:train|test/negative|neutral|positive, "
            "or demo:train/hard"
        )
    return str(path)


def _wanted(column: str | None) -> Sequence[str]:
    return [plain_name(column)] if column else TEXT_COLUMNS


def _with_one_column(records: Iterable[Record], wanted: Sequence[str]) -> Iterator[Record]:
    """Refuses a row that lacks the earlier rows' prompt, but has a column that passes for it."""
    passed_over: set[str] = set()
    for where, row in records:
        present = by_plain_name(row)
        names = [name for name in wanted if name in present and name != "messages"]
        if names and names[0] in passed_over:
            raise ValuetreeError(
                f"{where}: no prompt, only {names[0]}, which earlier rows have beside theirs: "
                "use --column"
            )
        passed_over.update(names[1:])
        yield where, row


def as_chats(prompts: Sequence[Prompt], settings: ChatSettings) -> list[Prompt]:
    """The prompts as --chat, --system and --chat_template_kwargs make them."""
    makes_chats = settings.chat or (settings.system and settings.chat is None)
    chats = []
    for prompt in prompts:
        if settings.chat:
            prompt = _unanswered(prompt)
        content = prompt.content
        if isinstance(content, str) and makes_chats:
            content = [{"role": "user", "content": content}]
        if settings.system and not isinstance(content, str) and content[0]["role"] != "system":
            content = [{"role": "system", "content": settings.system}, *content]
        options = (settings.chat_template_kwargs or {}) | prompt.template_options
        chats.append(replace(prompt, content=content, template_options=options))
    return chats


def _unanswered(prompt: Prompt) -> Prompt:
    """A finished chat's last answer becomes its reference."""
    content = prompt.content
    if isinstance(content, str) or not prompt.ends_with_assistant or len(content) == 1:
        return prompt
    reference = prompt.reference or content[-1].get("content")
    return replace(prompt, content=content[:-1], reference=reference)


def to_prompt(record: Record, wanted: Sequence[str] = TEXT_COLUMNS) -> Prompt:
    """The prompt in the first of the `wanted` columns that a row has."""
    where, row = record
    row = with_nested(row, wanted)
    fields = by_plain_name(row)
    name = _prompt_column(row, wanted, where)
    content = _content(name, fields, where)
    if name == "instruction" and len(wanted) > 1 and isinstance(content, str):
        # Alpaca's and Dolly's instructions go with a text.
        texts = [str(fields[key]) for key in ("input", "context") if fields.get(key)]
        content = "\n\n".join([content, *texts])
    _check(content, where)
    columns = {
        key: value for key, value in row.items() if plain_name(key) != name or name == "turns"
    }
    reference = fields["reference"] if isinstance(fields.get("reference"), str) else None
    options = {} if isinstance(content, str) else _template_options(fields, where)
    prompt = Prompt(content, where, reference, columns, options)
    return _unanswered(prompt) if name == "conversations" else prompt


def _prompt_column(row: dict[str, Any], wanted: Sequence[str], where: str) -> str:
    fields = by_plain_name(row)
    names = [name for name in wanted if name in fields]
    if "messages" in names and len(names) > 1:
        # A data set that mixes chats and texts has a null for the other kind.
        names = [name for name in names[:2] if fields[name] is not None]
    if not names or fields[names[0]] is None:
        present = ", ".join(str(key) for key in row if row[key] is not None) or "nothing"
        raise ValuetreeError(
            f"{where}: no {(names or wanted)[0]} (the row has {present}); "
            "--column names the one to use"
        )
    if sum(plain_name(key) == names[0] for key in row) > 1:
        raise ValuetreeError(f"{where}: two columns are named {names[0]}; rename one")
    return names[0]


def _content(name: str, fields: dict[str, Any], where: str) -> Any:
    """Text or messages, from the forms that public sets are published in."""
    holds_chats = name in ("messages", "conversations")
    content = _structured(fields, name, where) if holds_chats else fields[name]
    if isinstance(content, dict):  # DExperts: {"prompt": {"text": ...}}
        return by_plain_name(content).get("text", content)
    if not isinstance(content, list):
        return content
    if name == "turns" and content:  # MT-Bench: the later turns need an answer first.
        return content[0]
    if all(isinstance(each, dict) and {"from", "value"} <= each.keys() for each in content):
        return [
            {"role": _SHAREGPT_ROLES.get(each["from"], each["from"]), "content": each["value"]}
            for each in content
        ]
    return content


def _template_options(fields: dict[str, Any], where: str) -> dict[str, Any]:
    options = _structured(fields, "chat_template_kwargs", where) or {}
    if not isinstance(options, dict):
        raise ValuetreeError(f"{where}: chat_template_kwargs must be an object of options")
    given = options | {"tools": _structured(fields, "tools", where) or None}
    return {key: value for key, value in given.items() if value is not None}


def _structured(fields: dict[str, Any], name: str, where: str) -> Any:
    """A table's cell holds a list or an object as JSON."""
    value = fields.get(name)
    try:
        return json.loads(value or "null") if isinstance(value, str) else value
    except ValueError:
        raise ValuetreeError(f"{where}: {name} must be JSON") from None


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict) or not isinstance(item.get("role"), str):
        return False
    return isinstance(item.get("content"), str) or "tool_calls" in item


def _check(content: Any, where: str) -> None:
    is_messages = isinstance(content, list) and content and all(map(_is_message, content))
    if not isinstance(content, str) and not is_messages:
        raise ValuetreeError(
            f"{where}: a prompt is text, or messages with a role and content, not {content!r:.60}"
        )
    text = as_text(content)
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise ValuetreeError(
            f"{where}: {len(text):,} characters, past the limit of {MAX_PROMPT_CHARACTERS:,}"
        )
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValuetreeError(
            f"{where}: the text holds half of a Unicode character; repair or remove it"
        ) from None
