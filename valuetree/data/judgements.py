"""What a reward model learns from: preference pairs, or texts with labels."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice
from os.path import commonprefix
from typing import Any, NamedTuple

from valuetree.data.columns import Record, by_plain_name, plain_name
from valuetree.data.prompts import Messages, Prompt, to_prompt
from valuetree.data.records import read_records
from valuetree.errors import ValuetreeError
from valuetree.runtime.console import warn
from valuetree.runtime.settings import PromptSelection

_PAIR = ("chosen", "rejected")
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
)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_LAST_ANSWER = "\n\nAssistant:"


class JudgementSelection(PromptSelection):
    """Which rows to read, and how."""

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


def read_judgements(source: str, selection: JudgementSelection) -> list[Judgement]:
    """The rows of a file or data set, less those that could teach nothing."""
    labels = [plain_name(selection.label_column)] if selection.label_column else _LABEL_COLUMNS
    end = None if selection.limit is None else selection.offset + selection.limit
    everything = read_records(source, ["chosen", *labels], selection.encoding)
    records = islice(everything, selection.offset, end)
    first = next(records, None)
    if first is None:
        raise ValuetreeError(f"{source} holds no rows{' past --offset' * bool(selection.offset)}")
    columns = _columns(first, labels, selection)
    others = by_plain_name(first[1]).keys() - columns
    prompt_column = next((name for name in _PROMPT_COLUMNS if name in others), None)
    judgements = []
    problems: dict[str, list[str]] = defaultdict(list)
    for where, row in chain([first], records):
        cells = [_cell((where, row), name) for name in columns]
        if any(cell in (None, []) or not str(cell).strip() for cell in cells):
            problems[f"{' or '.join(columns)} is blank, so the row is skipped"].append(where)
            continue
        prompt = _prompt((where, row), prompt_column, columns, selection.chat)
        if prompt_column and not prompt.content:
            problems[f"{prompt_column} is blank, so the row is read without it"].append(where)
        if columns != _PAIR:
            judgements.append(Judgement([_text(prompt, cells[0])], as_label(cells[1], where)))
        elif cells[0] == cells[1]:
            problems["chosen and rejected are the same, so the row is skipped"].append(where)
        else:
            judgements.append(_pair(*(_text(prompt, cell) for cell in cells)))
    for problem, places in problems.items():
        warn(f"{places[0]}: {problem} ({len(places)} in all)")
    return judgements


def _columns(
    first: Record, labels: Sequence[str], selection: JudgementSelection
) -> tuple[str, str]:
    """Chosen and rejected, or else the text's column and the label's."""
    where, row = first
    present = by_plain_name(row)
    if all(name in present for name in _PAIR) and not selection.label_column:
        if selection.column:
            raise ValuetreeError(
                f"--column names a labelled text's column, and {where} is a pair: drop it"
            )
        return _PAIR
    texts = [plain_name(selection.column)] if selection.column else _TEXT_COLUMNS
    text = next((name for name in texts if name in present), None)
    label = next((name for name in labels if name in present), None)
    if text is None or label is None:
        raise ValuetreeError(
            f"{where} needs chosen and rejected, or {texts[0] if selection.column else 'text'} "
            f"and {labels[0]} (the row has {', '.join(map(str, row))}); "
            "--column and --label_column name the last two"
        )
    return text, label


def _cell(record: Record, name: str) -> Any:
    where, row = record
    values = [value for key, value in row.items() if plain_name(key) == name]
    if len(values) > 1:
        raise ValuetreeError(f"{where}: two columns are named {name}; rename one")
    if not values:
        raise ValuetreeError(f"{where}: no {name} (the row has {', '.join(map(str, row))})")
    is_nan = values[0] != values[0]  # pandas writes a blank so.
    return None if is_nan else values[0]


def _prompt(record: Record, name: str | None, taken: Sequence[str], chat: bool) -> Prompt:
    """The prompt in the named column, which is empty if the row has none."""
    where, row = record
    fields = {key: cell for key, cell in by_plain_name(row).items() if key not in taken}
    if not name or not fields.get(name):
        return Prompt("", where)
    # With a second name to look for, an instruction is joined to its input.
    prompt = to_prompt((where, fields), [name, "prompt"])
    is_request = chat or name == "instruction"
    if not isinstance(prompt.content, str) or _SPEAKER.match(prompt.content) or not is_request:
        return prompt
    return replace(prompt, content=[{"role": "user", "content": prompt.content}])


def _text(prompt: Prompt, cell: Any) -> Text:
    """A cell may be an answer, messages that follow the prompt, or a whole conversation."""
    if isinstance(cell, list | dict):
        row = {"messages": cell if isinstance(cell, list) else [cell]}
        return _answered(prompt, to_prompt((prompt.where, row)).content)
    answer = to_prompt((prompt.where, {"prompt": str(cell)})).text
    if not isinstance(prompt.content, str):
        return Text(prompt, answer)
    whole = prompt.content + answer
    if _SPEAKER.match(whole) and _LAST_ANSWER in whole:
        dialogue, _, last = whole.rpartition(_LAST_ANSWER)
        return Text(replace(prompt, content=_dialogue(dialogue)), last.strip())
    return Text(prompt, answer)


def _answered(prompt: Prompt, messages: Any) -> Text:
    *before, last = messages
    if last["role"] != "assistant" or not isinstance(last.get("content"), str):
        raise ValuetreeError(f"{prompt.where}: the messages must end with the assistant's text")
    is_whole = bool(before) and before[0]["role"] not in ("assistant", "tool")
    if is_whole:
        return Text(replace(prompt, content=before), last["content"])
    start = prompt.content
    if isinstance(start, str):
        start = [{"role": "user", "content": start}]
    return Text(replace(prompt, content=[*start, *before]), last["content"])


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


def _pair(chosen: Text, rejected: Text) -> Judgement:
    """The prompt of two whole texts is the sentences, or else the words, that both open with."""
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
