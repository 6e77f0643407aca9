"""Flags and `--help`, generated from the settings models."""

import argparse
import inspect
import re
from collections.abc import Collection, Iterable
from itertools import zip_longest
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from valuetree.decode.methods.registry import METHODS, known_methods
from valuetree.errors import ValuetreeError
from valuetree.runtime.settings import Settings, is_list

_CONFIG_ONLY = ("methods", "trainings")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if "required: FILE" in message:
            message += ", best before the flags, since one such as --metrics takes every word after it"
        raise ValuetreeError(f"{message} (see {self.prog} --help)")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """A switch may be given `false`, but in `evaluate --json FILE` the file is not its value."""
        if any(not action.option_strings for action in self._actions):
            switches = {flag for action in self._actions if action.nargs == "?" for flag in action.option_strings}
            args = [
                f"{word}=true" if word in switches and not _is_boolean(following) else word
                for word, following in zip_longest(args, args[1:])
            ]
        return super().parse_known_args(args, namespace)


def _is_boolean(word: str | None) -> bool:
    try:
        TypeAdapter(bool).validate_python(word)
    except ValidationError:
        return False
    return True


def _add(group: Any, name: str, field: FieldInfo, text: str) -> None:
    """Values stay strings, for the settings model to validate, and flags not given stay absent."""
    options: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS, "metavar": name.rpartition("_")[2].upper()}
    if bool in (field.annotation, *get_args(field.annotation)):
        options |= {"nargs": "?", "const": True, "metavar": "false"}
    elif name == "stop":
        options |= {"nargs": "+", "action": "extend", "type": _unescaped}
    elif name == "block_end":
        options["type"] = _unescaped
    elif is_list(field.annotation):
        options["nargs"] = "+"
    elif get_origin(field.annotation) is Literal:
        options["metavar"] = "|".join(get_args(field.annotation))
    group.add_argument(f"--{name}", help=text.replace("%", "%%"), **options)


def _unescaped(text: str) -> str:
    r"""A shell passes \n as two characters. \\n stands for those two."""
    return re.sub(r"\\([n\\])", lambda match: "\n" if match[1] == "n" else "\\", text)


def _shown(default: Any) -> str:
    return str(default).lower() if isinstance(default, bool) else str(default)


def add_settings(parser: Parser, models: Iterable[type[Settings]], keys: Collection[str] | None) -> None:
    fields: dict[str, FieldInfo] = {}
    for model in models:
        # A command's own settings first, then those that it shares.
        order = [name for base in model.__mro__ for name in inspect.get_annotations(base)]
        options = model.options()
        for name in [*filter(options.__contains__, order), *options]:
            fields.setdefault(name, options[name])
    for name, field in fields.items():
        if (keys is None or name in keys) and name not in _CONFIG_ONLY:
            text = f"One of {', '.join(METHODS)}; or FILE.py:Class." if name == "method" else str(field.description)
            silent = field.is_required() or field.default is None or field.default is False
            _add(parser, name, field, text if silent else f"{text} [{_shown(field.default)}]")


def add_method_settings(parser: Parser, taken: Collection[str]) -> None:
    group, methods = parser.add_argument_group("settings of the methods [method: default]"), known_methods()
    for name in dict.fromkeys(name for method in methods.values() for name in method.model_fields if name not in taken):
        users = {title: method.model_fields[name] for title, method in methods.items() if name in method.model_fields}
        defaults = (
            f"{title}: {'required' if each.is_required() else _shown(each.default)}" for title, each in users.items()
        )
        texts = dict.fromkeys(field.description for field in users.values() if field.description)
        _add(group, name, next(iter(users.values())), f"{' Or: '.join(texts)} [{', '.join(defaults)}]")


def with_underscores(arguments: Iterable[str]) -> list[str]:
    """`--top-k` is `--top_k`."""
    spelt = []
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        is_flag = flag.startswith("--") and " " not in flag
        spelt.append(f"--{flag[2:].replace('-', '_')}{equals}{value}" if is_flag else argument)
    return spelt
