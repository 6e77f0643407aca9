"""Telling flags from values, where argparse alone would take a text such as `---` for a flag."""

import argparse
import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NoReturn

from pydantic import TypeAdapter, ValidationError

from valuetree.errors import ValuetreeError

_FLAG = re.compile(r"--?[^\W\d_](?:[\w-]*\w)?(?:=.*)?", re.DOTALL)
_VALUE_MARK = "\0"  # No argument of a process can hold it.
ENDING_TEXTS = ("stop", "block_end")
"""The settings that name a text to end at, which is often punctuation or a line break."""


class Parser(argparse.ArgumentParser):
    """A parser whose errors are one line, and whose switches may be given `false`."""

    def error(self, message: str) -> NoReturn:
        """Raise, where argparse would print its usage and exit."""
        if "required: FILE" in message:
            message += ", best before the flags, since --metrics takes every word after it"
        elif re.search("expected (at least )?one argument", message):
            message += "; give a value that looks like a flag as --NAME=VALUE"
        raise ValuetreeError(f"{message} (see {self.prog} --help)")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """In `evaluate --json FILE`, the file is not the value of the switch."""
        if any(not action.option_strings for action in self._actions):
            optional = [action for action in self._actions if action.nargs == "?"]
            switches = {flag for action in optional for flag in action.option_strings}
            args = [
                f"{word}=true" if word in switches and not _is_boolean(following) else word
                for word, following in zip_longest(args, args[1:])
            ]
        return super().parse_known_args(args, namespace)

    def read(self, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """The values by name, and the words that it does not know. `--top-k` is `--top_k`."""
        known, unknown = self.parse_known_args(_prepared(arguments))
        return {name: _unmarked(value) for name, value in vars(known).items()}, _unmarked(unknown)


def _is_boolean(word: str | None) -> bool:
    try:
        TypeAdapter(bool).validate_python(word)
    except ValidationError:
        return False
    return True


def _prepared(arguments: Sequence[str]) -> list[str]:
    """The flags spelt with underscores, and a mark on each value that starts with a dash."""
    words: list[str] = []
    for position, word in enumerate(arguments):
        previous = words[-1] if words else ""
        if word == "--" and previous.removeprefix("--") not in ENDING_TEXTS:
            return [*words, *arguments[position:]]  # It ends the flags, as usual.
        if not word.startswith("-"):
            words.append(word)
        elif _is_value(word, previous):
            words.append(_VALUE_MARK + word)
        else:
            flag, equals, value = word.partition("=")
            mark = _VALUE_MARK if value == "--" else ""  # argparse would drop that value.
            words.append(flag[:2] + flag[2:].replace("-", "_") + equals + mark + value)
    return words


def _is_value(word: str, previous: str) -> bool:
    if not _FLAG.fullmatch(word):
        return True
    follows_a_flag = previous.startswith("--") and "=" not in previous
    return follows_a_flag and not word.startswith("--") and word != "-h"


def _unmarked(value: Any) -> Any:
    if isinstance(value, list):
        return [_unmarked(each) for each in value]
    return value.removeprefix(_VALUE_MARK) if isinstance(value, str) else value
