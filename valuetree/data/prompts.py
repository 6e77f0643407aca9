"""Prompts: plain text or chat messages, with the columns that came with them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import files
from os import PathLike, fspath
from typing import Any

from valuetree.data import chats
from valuetree.data.chats import Messages, as_text
from valuetree.data.columns import Record, by_plain_name, cell, plain_name, with_nested
from valuetree.data.containers import listed
from valuetree.data.records import read_records, selected
from valuetree.data.text import refuse_half_characters
from valuetree.errors import ValuetreeError
from valuetree.runtime.console import warn
from valuetree.runtime.settings import MAX_PROMPT_CHARACTERS, ChatSettings, PromptSelection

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


def read_prompts(source: str, selection: PromptSelection) -> list[Prompt]:
    """Read a file, `hf:NAME[:CONFIG][@SPLIT]`, or a shipped set such as `demo:test/negative`."""
    if source.startswith("demo:"):
        source = _shipped(source)
    wanted = _wanted(selection.column)
    records = _with_one_column(read_records(source, wanted, selection.encoding), wanted)
    prompts = [to_prompt(record, wanted) for record in selected(records, selection, source)]
    empty = [prompt for prompt in prompts if not prompt.text.strip()]
    if empty:
        warn(
            f"{empty[0].where}: the prompt is blank ({len(empty)} in all), "
            "so the model starts a text of its own"
        )
    return prompts


def from_memory(given: Any, selection: PromptSelection | None = None) -> list[Prompt]:
    """Prompts from a path object, or from a container of strings, chats or rows.

    A bare string is one prompt, and not the name of a file.
    """
    selection = selection or PromptSelection()
    if isinstance(given, PathLike):
        return read_prompts(fspath(given), selection)
    wanted = _wanted(selection.column)
    items = listed(given)
    if chats.is_chat(items) and by_plain_name(items[0]).keys().isdisjoint(wanted):
        items = [items]
    rows = (item if isinstance(item, dict) else {wanted[0]: item} for item in items)
    records = [(f"prompt {index}", row) for index, row in enumerate(rows)]
    if not records:
        raise ValuetreeError("there are no prompts")
    return [to_prompt(record, wanted) for record in selected(records, selection, "prompts")]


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
    refuse_half_characters([settings.system, settings.chat_template_kwargs], "the chat settings")
    made = [_with_settings(prompt, settings) for prompt in prompts]
    if problem := next(filter(None, map(_what_goes_unread, made)), None):
        warn(problem)
    return made


def _with_settings(prompt: Prompt, settings: ChatSettings) -> Prompt:
    if settings.chat:
        prompt = _unanswered(prompt)
    if isinstance(prompt.content, str):
        implied = settings.system or chats.chat_columns(by_plain_name(prompt.columns))
        if implied if settings.chat is None else settings.chat:
            prompt = as_chat(prompt)
    content = prompt.content
    if settings.system and not isinstance(content, str) and content[0]["role"] != "system":
        content = [{"role": "system", "content": settings.system}, *content]
    options = (settings.chat_template_kwargs or {}) | prompt.template_options
    return replace(prompt, content=content, template_options=options)


def _what_goes_unread(prompt: Prompt) -> str | None:
    fields = by_plain_name(prompt.columns)
    if any(fields.get(name) for name in ("image", "images")):
        return f"{prompt.where} has images, and the model reads only its text"
    if not isinstance(prompt.content, str):
        return None
    has_context = chats.with_context(prompt.content, fields) != prompt.content
    others = {"context": has_context, "tools": fields.get("tools")}
    if unread := chats.chat_columns(fields) + [name for name in others if others[name]]:
        return (
            f"{prompt.where} is plain text, so the model does not read its "
            f"{' or '.join(unread)}: pass --chat if it should"
        )
    return None


def as_chat(prompt: Prompt) -> Prompt:
    """The prompt as a chat, with all that the other columns of its row add to one."""
    fields = by_plain_name(prompt.columns)
    messages = chats.whole_chat(prompt.content, fields, prompt.where)
    options = chats.template_options(fields, prompt.where)
    return _checked(replace(prompt, content=messages, template_options=options))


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
    columns = {
        key: value for key, value in row.items() if plain_name(key) != name or name == "turns"
    }
    reference = fields["reference"] if isinstance(fields.get("reference"), str) else None
    if not isinstance(content, str):
        chat = as_chat(Prompt(content, where, reference, columns))
        return _unanswered(chat) if name == "conversations" else chat
    if len(wanted) > 1:  # A column that the user has named is read alone.
        content = _with_its_text(content, name, fields)
    return _checked(Prompt(content, where, reference, columns))


def _with_its_text(request: str, name: str, fields: dict[str, Any]) -> str:
    """Alpaca's and Dolly's instructions go with a text, and so do SQuAD's questions."""
    if name == "instruction":
        given = chats.passages([fields.get("input"), fields.get("context")])
        request = "\n\n".join([request, *given])
    return chats.with_context(request, fields) if name in ("instruction", "question") else request


def _prompt_column(row: dict[str, Any], wanted: Sequence[str], where: str) -> str:
    fields = by_plain_name(row)
    names = [name for name in wanted if name in fields]
    if "messages" in names and len(names) > 1:
        # A data set that mixes chats and texts has a null for the other kind.
        names = [name for name in names[:2] if fields[name] is not None]
    if not names or cell((where, row), names[0]) is None:
        present = ", ".join(str(key) for key in row if row[key] is not None) or "nothing"
        raise ValuetreeError(
            f"{where}: no {(names or wanted)[0]} (the row has {present}); "
            "--column names the one to use"
        )
    return names[0]


def _content(name: str, fields: dict[str, Any], where: str) -> str | Messages:
    """Text or messages, from the forms that public sets are published in."""
    content = fields[name]
    if name in ("messages", "conversations"):
        return chats.read_messages(chats.from_json(content, name, where), where)
    if isinstance(content, dict):  # DExperts: {"prompt": {"text": ...}}
        content = by_plain_name(content).get("text", content)
    if name == "turns" and isinstance(content, list) and content and not chats.is_chat(content):
        content = content[0]  # MT-Bench: the later turns need an answer first.
    return content if isinstance(content, str) else chats.read_messages(content, where)


def _checked(prompt: Prompt) -> Prompt:
    length = len(prompt.text)
    if length > MAX_PROMPT_CHARACTERS:
        raise ValuetreeError(
            f"{prompt.where}: {length:,} characters, past the limit of {MAX_PROMPT_CHARACTERS:,}"
        )
    texts = [prompt.content, prompt.reference, prompt.template_options]
    refuse_half_characters(texts, prompt.where)
    return prompt
