"""Telling flags from values, where argparse alone would take a text such as `---` for a flag."""

import argparse
import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NoReturn

from valuetree.errors import ValuetreeError

_FLAG = re.compile(r"-h|--[^\W\d_](?:[\w-]*\w)?(?:=.*)?", re.DOTALL)
_BOOLEANS = {"true", "false", "yes", "no", "on", "off", "1", "0", "t", "f", "y", "n"}
ENDING_TEXTS = ("stop", "block_end")
"""The settings that name a text to end at, which is often punctuation or a line break."""


class _Store(argparse.Action):
    """A flag that is given twice is a list or an error. argparse would keep only the last."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: Any = None) -> None:
        earlier = getattr(namespace, self.dest, None)
        if values == []:  # Before Python 3.13, argparse drops the value of --NAME=--.
            values = ["--"] if self.nargs == "+" else "--"
        if self.nargs == "+":
            values = [*(earlier or ()), *values]
        elif earlier not in (None, values):
            raise ValuetreeError(f"{flag} is given twice, and takes one value: drop one")
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    """A parser whose errors are one line, and whose switches may be given `false`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _Store)

    def error(self, message: str) -> NoReturn:
        """Raise, where argparse would print its usage and exit."""
        if "required: FILE" in message:
            message += ", best before the flags, since --metrics takes every word after it"
        elif re.search("expected (at least )?one argument", message):
            message += "; give a value that looks like a flag as --NAME=VALUE"
        raise ValuetreeError(f"{message} (see {self.prog} --help)")

    def _parse_optional(self, word: str) -> Any:
        return super()._parse_optional(word) if _FLAG.fullmatch(word) else None

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """In `evaluate --json FILE`, the file is not the value of the switch."""
        if any(not action.option_strings for action in self._actions):
            optional = [action for action in self._actions if action.nargs == "?"]
            switches = {flag for action in optional for flag in action.option_strings}
            args = [
                f"{word}=true" if word in switches and following.lower() not in _BOOLEANS else word
                for word, following in zip_longest(args, args[1:], fillvalue="")
            ]
        return super().parse_known_args(args, namespace)

    def read(self, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """The values by name, and the words that it does not know. `--top-k` is `--top_k`."""
        words: list[str] = []
        for word in arguments:
            if word == "--" and words and words[-1].removeprefix("--") in ENDING_TEXTS:
                words[-1] += "=--"
            elif _FLAG.fullmatch(word) and "--" not in words:
                flag, equals, value = word.partition("=")
                words.append(flag[:2] + flag[2:].replace("-", "_") + equals + value)
            else:
                words.append(word)
        known, unknown = self.parse_known_args(words)
        return vars(known), unknown
