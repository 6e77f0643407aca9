"""What a reward model learns from: preference pairs, or texts with labels."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from os.path import commonprefix
from typing import Any, NamedTuple, cast

from valuetree.data.chats import Messages, as_text, chat_columns, read_messages, with_context
from valuetree.data.columns import Record, by_plain_name, cell, plain_name
from valuetree.data.prompts import Prompt, as_chat, to_prompt
from valuetree.data.records import read_records, selected
from valuetree.data.text import refuse_half_characters
from valuetree.errors import ValuetreeError
from valuetree.runtime.console import warn
from valuetree.runtime.settings import PromptSelection

_PAIR_COLUMNS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("chosen_completion", "rejected_completion"),
    ("text_chosen", "text_rejected"),
    ("response", "rejected_response"),
    ("messages", "rejected_messages"),
    ("messages", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
)
_LABEL_COLUMNS = ("label", "labels")
_TEXT_COLUMNS = ("completion", "response", "output", "text", "sentence", "messages")
_PROMPT_COLUMNS = (
    "prompt",
    "instruction",
    "question",
    "query",
    "input",
    "messages",
    "conversations",
    "conversation",
    "problem",
    "context",
)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_JSON_CHAT = re.compile(r'\[\s*\{.*"(role|from)"\s*:', re.DOTALL)
_LAST_ANSWER = "\n\nAssistant:"


class JudgementSelection(PromptSelection):
    """Which rows to read, and how."""

    chosen_column: str | None = None
    """The column that holds the better text of each pair, if it is not named chosen."""
    rejected_column: str | None = None
    """The column that holds the worse text of each pair, if it is not named rejected."""
    prompt_column: str | None = None
    """The column that holds the prompts, if it has none of the usual names."""
    label_column: str | None = None
    """The column that holds the labels, if it is not named label."""
    chat: bool = False
    """Read each plain prompt as the user's message in a chat. Alpaca's instructions always are."""


class Text(NamedTuple):
    """A prompt and what follows it, as a reward is given them."""

    prompt: Prompt
    completion: str

    @property
    def whole(self) -> str:
        """Both, as plain text."""
        return self.prompt.text + self.completion


class Judgement(NamedTuple):
    """A chosen text and a rejected one, or else one text and its label."""

    texts: list[Text]
    label: str | None = None


class _Layout(NamedTuple):
    """The columns that a file's rows are read from."""

    cells: tuple[str, str]
    """Chosen and rejected, or else the text and its label."""
    is_pair: bool


def read_judgements(source: str, selection: JudgementSelection) -> list[Judgement]:
    """The rows of a file or data set, less those that could teach nothing."""
    layouts = _layouts(selection)
    headers = dict.fromkeys(each.cells[0] if each.is_pair else each.cells[1] for each in layouts)
    everything = read_records(source, list(headers), selection.encoding)
    records = selected(everything, selection, source)
    columns, is_pair = _layout_of(records[0], layouts, selection)
    prompt_columns = _prompt_columns(records, columns, selection)
    judgements = []
    problems: dict[str, list[str]] = defaultdict(list)
    for where, row in records:
        fields = by_plain_name(row)
        if absent := [name for name in columns if name not in fields]:
            raise ValuetreeError(f"{where}: no {absent[0]} (the row has {', '.join(fields)})")
        cells = [cell((where, row), name) for name in columns]
        if any(each in (None, []) or not str(each).strip() for each in cells):
            problems[f"{' or '.join(columns)} is blank, so the row is skipped"].append(where)
            continue
        refuse_half_characters(cells, where)
        others = {name: fields[name] for name in fields if name not in columns}
        prompt = _prompt((where, others), prompt_columns, selection.chat)
        if prompt_columns and not prompt.content:
            problems[f"{prompt_columns[0]} is blank, so the row is read without it"].append(where)
        if not is_pair:
            judgements.append(Judgement([_text(prompt, cells[0])], as_label(cells[1], where)))
        elif cells[0] == cells[1]:
            problems["chosen and rejected are the same, so the row is skipped"].append(where)
        else:
            judgements.append(_pair(prompt, *cells))
    unread = " or ".join(sorted(fields.keys() - {*columns, *prompt_columns}))
    if is_pair and unread and not any(each.texts[0].prompt.content for each in judgements):
        warn(f"the pairs have no prompt: if it is in {unread}, name that with --prompt_column")
    for problem, places in problems.items():
        warn(f"{places[0]}: {problem} ({len(places)} in all)")
    return judgements


def _layouts(selection: JudgementSelection) -> list[_Layout]:
    """The layouts that the flags allow, the likeliest first."""
    chosen, rejected = selection.chosen_column, selection.rejected_column
    if chosen or rejected:
        return [_Layout((plain_name(chosen or "chosen"), plain_name(rejected or "rejected")), True)]
    texts = [plain_name(selection.column)] if selection.column else _TEXT_COLUMNS
    labels = [plain_name(selection.label_column)] if selection.label_column else _LABEL_COLUMNS
    pairs = [] if selection.label_column else [_Layout(each, True) for each in _PAIR_COLUMNS]
    return pairs + [_Layout((text, label), False) for text in texts for label in labels]


def _layout_of(first: Record, layouts: Sequence[_Layout], selection: JudgementSelection) -> _Layout:
    where, row = first
    present = by_plain_name(row).keys()
    layout = next((each for each in layouts if present >= set(each.cells)), None)
    if layout is None:
        raise ValuetreeError(
            f"{where} needs {' and '.join(layouts[0].cells)} (the row has "
            f"{', '.join(map(str, row))}): name a pair's columns with --chosen_column and "
            "--rejected_column, or a labelled text's with --column and --label_column"
        )
    if layout.is_pair and (selection.column or selection.label_column):
        raise ValuetreeError(
            f"--column and --label_column are for labelled texts, and {where} is a pair: "
            "--prompt_column names a pair's prompt"
        )
    return layout


def _prompt_columns(
    records: Sequence[Record], taken: Sequence[str], selection: JudgementSelection
) -> list[str]:
    """Those that any row has, the likeliest first."""
    present = {plain_name(key) for _, row in records for key in row}.difference(taken)
    named = selection.prompt_column
    if named and plain_name(named) not in present:
        raise ValuetreeError(f"{records[0][0]}: no {named}, which --prompt_column names")
    return [name for name in ([plain_name(named)] if named else _PROMPT_COLUMNS) if name in present]


def _prompt(record: Record, names: Sequence[str], chat: bool) -> Prompt:
    """The prompt in the first of the named columns that the row has. It may be empty."""
    where, fields = record
    name = next((name for name in names if name in fields), "")
    if isinstance(fields.get(name), dict) and "messages" in fields[name]:  # OpenAI's input.
        fields, name = fields | fields[name], "messages"
    if not cell((where, fields), name):
        prompt = Prompt("", where, columns=fields)
    else:  # With a second name to look for, an instruction is joined to its input.
        prompt = to_prompt((where, fields), [name, name])
    if not isinstance(prompt.content, str) or not prompt.content or _SPEAKER.match(prompt.content):
        return prompt
    if chat or name == "instruction" or chat_columns(fields) or fields.get("tools"):
        return as_chat(prompt)
    return replace(prompt, content=with_context(prompt.content, fields))


def _text(prompt: Prompt, answer: Any) -> Text:
    """A cell may be an answer, messages that follow the prompt, or a whole conversation."""
    if isinstance(answer, str) and _JSON_CHAT.match(answer):  # A table holds messages as JSON.
        with suppress(ValueError):
            answer = json.loads(answer)
    if isinstance(answer, list | dict):
        messages = answer if isinstance(answer, list) else [answer]
        return _answered(prompt, read_messages(messages, prompt.where))
    if isinstance(prompt.content, str):
        whole = prompt.content + str(answer)
        if _SPEAKER.match(whole) and _LAST_ANSWER in whole:
            dialogue, _, last = whole.rpartition(_LAST_ANSWER)
            return Text(as_chat(replace(prompt, content=_dialogue(dialogue))), last.strip())
        if chat_columns(by_plain_name(prompt.columns)):
            prompt = as_chat(prompt)
    return Text(prompt, str(answer))


def _answered(prompt: Prompt, messages: Messages) -> Text:
    *before, last = messages
    if last["role"] != "assistant":
        raise ValuetreeError(f"{prompt.where}: the messages must end with the assistant's text")
    if not _is_whole(before, prompt):
        start = as_chat(prompt) if isinstance(prompt.content, str) else prompt
        chat, turns = start, [*cast(Messages, start.content), *before]
    else:
        if not isinstance(prompt.content, str) and before[0]["role"] != "system":
            before = [*(each for each in prompt.content if each["role"] == "system"), *before]
        chat = as_chat(replace(prompt, content=before))
        turns = cast(Messages, chat.content)
    if last.keys() & {"reasoning_content", "tool_calls"}:  # The answer's text will finish it.
        turns.append(last | {"content": ""})
    return Text(replace(chat, content=turns), last["content"])


def _is_whole(before: Messages, prompt: Prompt) -> bool:
    """Whether the messages before an answer hold the prompt again, and do not follow it."""
    if not before or before[0]["role"] in ("assistant", "tool"):
        return False
    said = as_text(before)
    if isinstance(prompt.content, str):  # It may be the first request, or all of them as one text.
        requests = [each["content"].strip() for each in before if each["role"] == "user"]
        return prompt.content.strip() in said or all(text in prompt.content for text in requests)
    asked = [each["content"].strip() for each in prompt.content if each["role"] == "user"]
    return not asked or any(text in said for text in asked[:1]) or said.strip() in prompt.text


def _dialogue(text: str) -> Messages:
    """HH-RLHF's turns. A few of its dialogues have one speaker twice, which templates refuse."""
    messages: Messages = []
    _, *pieces = _SPEAKER.split(text)
    for speaker, said in zip(pieces[::2], pieces[1::2], strict=True):
        role = "user" if speaker == "Human" else "assistant"
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += f"\n\n{said.strip()}"
        else:
            messages.append({"role": role, "content": said.strip()})
    if messages and messages[-1]["role"] == "assistant":  # The last answer goes on from it.
        messages[-1]["content"] += "\n\n"
    return messages or [{"role": "user", "content": ""}]


def _pair(prompt: Prompt, better: Any, worse: Any) -> Judgement:
    """The prompt of two whole texts is the sentences, or else the words, that both open with."""
    chosen = _text(prompt, better)
    is_bare_answer = isinstance(better, list) and isinstance(worse, str)
    if is_bare_answer and not chosen.prompt.ends_with_assistant:  # It answers the chosen chat.
        prompt = chosen.prompt
    rejected = _text(prompt, worse)
    if chosen.prompt.content or rejected.prompt.content:
        return Judgement([chosen, rejected])
    shared = commonprefix([chosen.completion, rejected.completion])
    opening = re.match(r"(?s).*[.?!:\n。？！]", shared) or re.match(r"(?s).*\s", shared)
    end = opening.end() if opening else 0
    prompt = replace(chosen.prompt, content=shared[:end])
    return Judgement([Text(prompt, text.completion[end:]) for text in (chosen, rejected)])


def as_label(value: Any, where: str) -> str:
    """`True` and ` true` are one label, and so are 1, `1.0` and a European spreadsheet's `1,0`."""
    if isinstance(value, list | dict):
        raise ValuetreeError(f"{where}: a label is one word or number, not {value!r:.60}")
    label = " ".join(str(value).casefold().split())
    try:
        return f"{float(label.replace(',', '.')):.15g}"
    except ValueError:
        return label


def wanted_labels(judgements: Sequence[Judgement], named: Sequence[str] | None) -> set[str]:
    """The labels that are to score high. All the others are to score low."""
    counts = Counter(str(each.label) for each in judgements)
    listing = ", ".join(f"{label:.40} ({count})" for label, count in counts.most_common(10))
    if len(counts) < 2:
        raise ValuetreeError(f"every row has the same label, {listing}: add rows with another")
    wanted = {as_label(label, "--label") for label in named or ()}
    for high, low in (("1", "0"), ("true", "false"), ("yes", "no")):
        if not wanted and counts.keys() == {high, low}:
            return {high}
    if not wanted or not wanted < counts.keys():
        raise ValuetreeError(
            f"--label must name the labels that should score high, and leave some to score low: "
            f"the rows have {listing}"
        )
    return wanted
