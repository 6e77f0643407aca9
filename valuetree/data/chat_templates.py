"""Applying a chat template, and checking that it wrote all that it was given."""

import re
from collections.abc import Callable
from copy import deepcopy
from functools import cache
from typing import Any, NamedTuple

from valuetree.data.chats import Messages, as_openai
from valuetree.errors import UnavailableError, ValuetreeError, brief
from valuetree.runtime.console import warn

# Digits come through a template's trimming, escaping and changes of case.
_MARK = "730194{:07d}826"
_ANY_MARK = re.compile(r"730194\d{7}826")


class DroppedError(ValuetreeError):
    """A template left out part of a chat. `field` is content, tool_calls, tools or the like."""

    def __init__(self, message: str, field: str = "content") -> None:
        super().__init__(message)
        self.field = field


class _Part(NamedTuple):
    """Something that a template is to write."""

    field: str
    name: str
    is_old_reasoning: bool = False


def apply_template(
    tokenizer: Any, messages: Messages, options: dict[str, Any], whose: str, where: str
) -> str:
    """The chat in the tokenizer's template, or an error that names what the template drops."""
    errors: list[ValuetreeError] = []
    # A few templates take a call's arguments only as JSON, or a message only as a list of parts.
    forms: list[Callable[[Messages], Messages]] = [list, as_openai, _as_parts]
    for form in forms:
        try:
            marked, marked_options, parts = _marked(messages, options)
            text = tokenizer.apply_chat_template(form(messages), tokenize=False, **options)
            trial = tokenizer.apply_chat_template(form(marked), tokenize=False, **marked_options)
        except UnavailableError:  # The template is a server's.
            raise
        except Exception as error:
            roles = ", ".join(dict.fromkeys(message["role"] for message in messages))
            problem = f"chat template refuses these messages of {roles} ({brief(error)})"
            errors.append(ValuetreeError(f"{where}: {whose} {problem}"))
            continue
        written = set(_ANY_MARK.findall(trial))
        dropped = [part for mark, part in parts.items() if mark not in written]
        needed = next((part for part in dropped if not part.is_old_reasoning), None)
        if needed is None:
            if dropped:
                _warn_of_old_reasoning(whose)
            return text
        problem = f"chat template drops {needed.name}: remove that, or use another model"
        errors.append(DroppedError(f"{where}: {whose} {problem}", needed.field))
    raise errors[0]


@cache
def _warn_of_old_reasoning(whose: str) -> None:
    """Once, and no error: reasoning models are trained to go on without their earlier thoughts."""
    warn(f"{whose} chat template leaves out the reasoning_content of earlier answers")


def _as_parts(messages: Messages) -> Messages:
    return [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]


def _marked(
    messages: Messages, options: dict[str, Any]
) -> tuple[Messages, dict[str, Any], dict[str, _Part]]:
    """A copy with marks around each text, and the part that each mark stands for.

    Looking for the texts themselves would miss a dropped "yes" that another message also holds.
    """
    messages, options = deepcopy((messages, options))
    parts: dict[str, _Part] = {}

    def mark(holder: Any, key: str, part: _Part) -> None:
        text = holder.get(key) if isinstance(holder, dict) else None
        if not isinstance(text, str) or not text.strip():
            return
        first, last = _MARK.format(len(parts)), _MARK.format(len(parts) + 1)
        parts[first] = parts[last] = part
        # Templates take an answer's thoughts out of its text, and may then leave them out.
        thoughts, end, rest = text.rpartition("</think>")
        holder[key] = f"{thoughts}{end}{first}{rest}{last}"

    requests = (n for n, message in enumerate(messages, 1) if message["role"] == "user")
    last_request = max(requests, default=0)
    for number, message in enumerate(messages, 1):
        name = f"message {number} ({message['role']})"
        is_old = number < last_request
        mark(message, "content", _Part("content", f"the content of {name}"))
        reasoning = _Part("reasoning_content", f"the reasoning_content of {name}", is_old)
        mark(message, "reasoning_content", reasoning)
        for call in message.get("tool_calls", ()):
            mark(call["function"], "name", _Part("tool_calls", f"the tool_calls of {name}"))
    for tool in options.get("tools", ()):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        mark(function, "name", _Part("tools", "the tools"))
    for document in options.get("documents", ()):
        mark(document, "text", _Part("documents", "the documents"))
    return messages, options, parts
