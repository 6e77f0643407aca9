"""Parting an answer into its thoughts, its content and its tool calls, by transformers' parser."""

import json
from secrets import token_hex
from typing import Any

from valuetree.decode.text.task import Task
from valuetree.serve.schemas import Json
from valuetree.serve.spelling import Spelling

_OPENERS = ["<think>", "[THINK]", "<|channel>thought\n", "<|channel|>analysis<|message|>"]
_CLOSERS = ["</think>", "[/THINK]", "<channel|>", "<|end|><|start|>assistant"]
_CLOSERS += ["<|channel|>final<|message|>"]
_OPENING_TOKENS = 8  # With these last tokens of a prompt, a template may open the thoughts.


class MessageParser:
    """Text that it cannot parse, such as a call that was cut off, goes to the content."""

    def __init__(self, spelling: Spelling | None, task: Task) -> None:
        """With no `spelling`, all is content."""
        with_tools = spelling and _with_tools(spelling, task)
        self._parser = with_tools or (spelling and _with_thoughts(spelling, task))
        # That parser has read the prompt too, and may have held back its last line breaks.
        self._skips_spaces = bool(with_tools) and not task.prompt.ends_with_assistant
        self._unsent = ""
        self.calls = 0

    def fields(self, piece: str, finished: bool) -> Json:
        """What a piece of the answer adds to each field of its message."""
        fields: Json = {"content": ""}
        for line in [*piece.splitlines(keepends=True), *[None] * finished]:
            self._unsent += line or ""
            try:
                if self._parser:
                    for event in self._parser.feed(line) if line else self._parser.finalize()[1]:
                        self._take(event, fields)
                    continue
            except (ValueError, LookupError, TypeError, RecursionError):
                self._parser = None
            fields["content"] += self._unsent
            self._unsent = ""
        return fields | {"content": None} if self.calls and not fields["content"] else fields

    def _take(self, event: Json, fields: Json) -> None:
        if event["field"] != "tool_calls" and event["type"] == "region_chunk":
            name = "content" if event["field"] == "content" else "reasoning_content"
            text = event["text"].lstrip() if self._skips_spaces else event["text"]
            self._skips_spaces &= not text
            fields[name] = fields.get(name, "") + text
            self._unsent = self._unsent.partition(event["text"])[2]
        elif event["field"] == "tool_calls" and event["type"] == "region_close":
            for call in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                function = _as_function(call["function"])
                # Mistral's template takes only ids of nine characters.
                head = {"index": self.calls, "id": token_hex(5)[:9], "type": "function"}
                fields.setdefault("tool_calls", []).append(head | {"function": function})
                self.calls += 1
            self._unsent = ""


def _as_function(parsed: Any) -> Json:
    name = parsed["name"]
    if not isinstance(name, str):
        raise TypeError("a tool's name is text")
    arguments = parsed.get("arguments", {})
    as_text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"name": name, "arguments": as_text}


def _with_tools(spelling: Spelling, task: Task) -> Any:
    """By the model's own response template, or the one that transformers has for its family."""
    tools = task.prompt.template_options.get("tools")
    if not tools:
        return None
    from transformers.cli.serving.utils import get_response_template

    template = get_response_template(spelling.tokenizer, spelling.config)
    prompt = spelling.tokenizer.decode(task.ids)
    return template and spelling.tokenizer.get_response_parser(template, prefix=prompt, tools=tools)


def _with_thoughts(spelling: Spelling, task: Task) -> Any:
    """By the marks of thoughts that the tokenizer has."""
    openers = [mark for mark in _OPENERS if mark.startswith(spelling.added)]
    if not openers:
        return None
    closers = [mark for mark in _CLOSERS if mark.startswith(spelling.added)] or _CLOSERS
    fields = {"thoughts": {"open": openers, "close": closers}, "content": {"close": closers}}
    ending = spelling.showing(spelling.markers, (), (), task.ids[-_OPENING_TOKENS:]).rstrip()
    opened = next((mark for mark in openers if ending.endswith(mark.strip())), "")
    template = {"start_anchor_pattern": "^", "fields": fields}
    return spelling.tokenizer.get_response_parser(template, prefix=opened)
