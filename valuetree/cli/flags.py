"""Flags and `--help`, generated from the settings models."""

import argparse
import inspect
from collections.abc import Collection, Iterable
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from valuetree.decode.methods.registry import METHODS
from valuetree.errors import ValuetreeError
from valuetree.runtime.settings import Settings, is_list

_CONFIG_ONLY = ("methods", "trainings")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValuetreeError(f"{message} (see {self.prog} --help)")


def _add(group: Any, name: str, field: FieldInfo, text: str) -> None:
    """Values stay strings, for the settings model to validate, and flags not given stay absent."""
    options: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS, "metavar": name.rpartition("_")[2].upper()}
    if bool in (field.annotation, *get_args(field.annotation)):
        options |= {"nargs": "?", "const": True, "metavar": "false"}
    elif is_list(field.annotation):
        options["nargs"] = "+"
    elif get_origin(field.annotation) is Literal:
        options["metavar"] = "|".join(get_args(field.annotation))
    group.add_argument(f"--{name}", help=text.replace("%", "%%"), **options)


def _shown(default: Any) -> str:
    return str(default).lower() if isinstance(default, bool) else str(default)


def add_settings(parser: Parser, models: Iterable[type[Settings]], keys: Collection[str]) -> None:
    fields: dict[str, FieldInfo] = {}
    for model in models:
        # A command's own settings first, then those that it shares.
        order = [name for base in model.__mro__ for name in inspect.get_annotations(base)]
        for name in filter(model.model_fields.__contains__, order):
            fields.setdefault(model.model_fields[name].alias or name, model.model_fields[name])
    for name, field in fields.items():
        if name in keys and name not in _CONFIG_ONLY:
            text = f"One of {', '.join(METHODS)}." if name == "method" else str(field.description)
            silent = field.is_required() or field.default is None or field.default is False
            _add(parser, name, field, text if silent else f"{text} [{_shown(field.default)}]")


def add_method_settings(parser: Parser) -> None:
    group = parser.add_argument_group("settings of the methods [method: default]")
    for name in dict.fromkeys(name for method in METHODS.values() for name in method.model_fields):
        users = {title: method.model_fields[name] for title, method in METHODS.items() if name in method.model_fields}
        defaults = ", ".join(f"{title}: {_shown(field.default)}" for title, field in users.items())
        field = next(iter(users.values()))
        _add(group, name, field, f"{field.description} [{defaults}]")


def with_underscores(arguments: Iterable[str]) -> list[str]:
    """`--top-k` is `--top_k`."""
    spelt = []
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        is_flag = flag.startswith("--") and " " not in flag
        spelt.append(f"--{flag[2:].replace('-', '_')}{equals}{value}" if is_flag else argument)
    return spelt
