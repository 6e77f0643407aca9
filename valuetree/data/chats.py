"""The one reader of chats, for prompts, pairs and requests, however other tools spell them."""

import json
from collections.abc import Mapping
from typing import Any

from valuetree.errors import ValuetreeError

Message = dict[str, Any]
"""A `role` and a text `content`, and perhaps `reasoning_content`, `tool_calls` and other fields."""
Messages = list[Message]

SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction")
HISTORY_COLUMNS = ("history", "chat_history", "conversation_history")
CONTEXT_COLUMNS = ("context", "contexts", "passage", "passages", "documents")
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "bot", "chatbot", "model", "ai"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
    "tool_call": ("tool_call", "function_call"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")


def is_chat(value: Any) -> bool:
    """Whether it is one conversation, in the usual form or ShareGPT's."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    keys = value[0].keys()
    return {"role", "content"} <= keys or {"from", "value"} <= keys


def read_messages(given: Any, where: str) -> Messages:
    """Messages as chat templates take them. An unknown role or field is kept for the template."""
    if not isinstance(given, list) or not given or not all(isinstance(m, dict) for m in given):
        raise ValuetreeError(
            f"{where}: a prompt is text, or messages with a role and content, not {given!r:.60}"
        )
    return [_message(each, f"{where}, message {n}") for n, each in enumerate(given, 1)]


def _message(given: dict[str, Any], where: str) -> Message:
    # Arrow gives each message a null for every field that any other has.
    fields = {key: value for key, value in given.items() if value is not None}
    role = fields.pop("role", None) or fields.pop("from", None)
    content = _take(fields, "content", "value", "refusal")
    reasoning = _take(fields, *_REASONING_FIELDS)
    calls = _take(fields, "tool_calls", "function_call")
    if not isinstance(role, str) or (content is None and not calls and not reasoning):
        raise ValuetreeError(f"{where} needs a role and content, and is {given!r:.60}")
    if fields.get("images"):
        raise ValuetreeError(f"{where}: only text can be read, and this message has images")
    role = _ROLE_OF.get(role.strip().lower(), role)
    if role == "tool_call":  # ShareGPT gives a call a turn of its own.
        role, content, calls = "assistant", None, calls or content
    message = {"role": role, "content": _text(content, where), **fields}
    if reasoning:
        message["reasoning_content"] = _text(reasoning, where)
    if calls := _objects(calls, "tool_calls", where):
        message["tool_calls"] = [_tool_call(call, where) for call in calls]
    # The fields keep their order, since a resume compares a digest of the chat.
    return {key: None for key in given if key in message} | message


def _take(fields: dict[str, Any], *names: str) -> Any:
    """Remove a field under all of its names, and return the first value that is not empty."""
    values = [fields.pop(name) for name in names if name in fields]
    return next(filter(None, values), values[0] if values else None)


def _text(content: Any, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "\n".join(_text(part, where) for part in content)
    is_text_part = isinstance(content, dict) and content.get("type", "text") in _TEXT_PARTS
    if is_text_part and isinstance(content.get("text"), str):
        return content["text"]
    raise ValuetreeError(f"{where}: only text can be read, and this content is {content!r:.60}")


def _tool_call(call: dict[str, Any], where: str) -> dict[str, Any]:
    """In OpenAI's form, but with the arguments as an object, which is how templates take them."""
    function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValuetreeError(f"{where}: each of tool_calls needs a function with a name")
    arguments = _take(dict(function), "arguments", "parameters", "args", "input")
    arguments = from_json(arguments, "the arguments of tool_calls", where) or {}
    named = {"id": call["id"]} if call.get("id") else {}
    function = {"name": function["name"], "arguments": arguments}
    return named | {"type": "function", "function": function}


def template_options(fields: Mapping[str, Any], where: str) -> dict[str, Any]:
    """What a row or a request gives the template besides messages: its tools and options."""
    options = from_json(fields.get("chat_template_kwargs"), "chat_template_kwargs", where) or {}
    if not isinstance(options, dict):
        raise ValuetreeError(f"{where}: chat_template_kwargs must be an object of options")
    if tools := _objects(fields.get("tools") or fields.get("functions"), "tools", where):
        options = options | {"tools": tools}
    return {key: value for key, value in options.items() if value is not None}


def from_json(value: Any, name: str, where: str) -> Any:
    """A table's cell holds a list or an object as JSON."""
    try:
        return json.loads(value.strip() or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValuetreeError(f"{where}: {name} must be JSON") from None


def _objects(value: Any, name: str, where: str) -> list[Any]:
    """A list of objects, from one or several, each of which may be written as JSON."""
    value = from_json(value, name, where) or []
    items = [
        from_json(each, name, where) for each in (value if isinstance(value, list) else [value])
    ]
    if not all(isinstance(each, dict) or callable(each) for each in items):
        raise ValuetreeError(f"{where}: {name} must be a list of objects, not {value!r:.60}")
    return items


def chat_columns(fields: Mapping[str, Any]) -> list[str]:
    """The filled columns of a row that only a chat has room for."""
    names = [name for name in (*SYSTEM_COLUMNS, *HISTORY_COLUMNS) if _is_filled(fields.get(name))]
    return [*names, "context"] if is_chat(fields.get("context")) else names


def _is_filled(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip() not in ("", "[]")
    return isinstance(cell, list | dict) and bool(cell)


def passages(cell: Any) -> list[str]:
    """The texts in a cell of context. An object is written as JSON, so that none of it is lost."""
    if isinstance(cell, list):
        return [] if is_chat(cell) else [text for each in cell for text in passages(each)]
    if isinstance(cell, dict):
        return [json.dumps(cell, ensure_ascii=False, default=str)] if cell else []
    is_blank = cell is None or cell != cell or not str(cell).strip()  # pandas writes it as NaN.
    return [] if is_blank else [str(cell)]


def with_context(text: str, fields: Mapping[str, Any]) -> str:
    """The text under the passages of its row's context, unless it quotes them already."""
    given = passages([fields.get(name) for name in CONTEXT_COLUMNS])
    return "\n\n".join([*(each for each in given if each.strip() not in text), text])


def whole_chat(content: str | Messages, fields: Mapping[str, Any], where: str) -> Messages:
    """A request or a chat, with the system message, history and context from its row."""
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else list(content)
    system: Messages = []
    history: Messages = []
    for name in chat_columns(fields):
        if name in SYSTEM_COLUMNS:
            cell = fields[name]
            said = cell.get("content", cell) if isinstance(cell, dict) else cell
            system.append({"role": "system", "content": _text(said, f"{where}, {name}")})
        else:
            history += _history(fields[name], name, where)
    if isinstance(content, str) and is_chat(fields.get("messages")):  # The request, in its chat.
        whole = read_messages(fields["messages"], where)
        place = next((n for n, each in enumerate(whole) if each["content"] == content), 0)
        system += [each for each in whole if each["role"] == "system"]
        history = history or [each for each in whole[:place] if each["role"] != "system"]
    if messages[: len(history)] != history:
        opening = int(messages[0]["role"] == "system")
        messages[opening:opening] = history
    if system and messages[0]["role"] == "system":
        system.append(messages.pop(0))
    if system:
        texts = dict.fromkeys(each["content"] for each in system)
        messages.insert(0, system[-1] | {"content": "\n\n".join(texts)})
    requests = [n for n, each in enumerate(messages) if each["role"] == "user"]
    said = as_text(messages)
    if requests and with_context(said, fields) != said:
        last = messages[requests[-1]]
        messages[requests[-1]] = last | {"content": with_context(last["content"], fields)}
    return messages


def _history(cell: Any, name: str, where: str) -> Messages:
    """Earlier turns, as messages or as Alpaca's pairs of a request and its answer."""
    turns = from_json(cell, name, where)
    if isinstance(turns, list) and all(isinstance(t, list | tuple) and len(t) == 2 for t in turns):
        turns = [
            {"role": role, "content": text}
            for pair in turns
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    return read_messages(turns, f"{where}, {name}")


def as_text(content: str | Messages) -> str:
    """A chat as plain paragraphs, for judges and pages that know no template."""
    if isinstance(content, str):
        return content
    paragraphs: list[str] = []
    for message in content:
        calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
        paragraphs += filter(None, [message.get("reasoning_content")])
        paragraphs += [json.dumps(call, ensure_ascii=False, default=str) for call in calls]
        paragraphs.append(message.get("content") or "")
    text = "\n\n".join(paragraphs)
    is_prefill = content[-1]["role"] == "assistant"  # The completion goes on from its last letter.
    return text if is_prefill or not text else f"{text}\n\n"


def as_openai(messages: Messages) -> Messages:
    """The messages as OpenAI's API takes them, with each call's arguments written as JSON."""
    return [_with_written_calls(each) if "tool_calls" in each else each for each in messages]


def _with_written_calls(message: Message) -> Message:
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"content": message["content"] or None, "tool_calls": calls}
