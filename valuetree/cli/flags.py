"""Flags, and their lines in `--help`, generated from the settings classes."""

import argparse
import inspect
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo

from valuetree.cli.words import ENDING_TEXTS
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.registry import METHODS, known_methods
from valuetree.runtime.settings import Settings, is_list

Methods = Mapping[str, type[Method]]
_CONFIG_ONLY = ("methods", "trainings")
_METAVARS = {"start_from": "RUN", "proxy_for": "MODEL", "push_to_hub": "REPOSITORY"}


class Flag(NamedTuple):
    """One setting on the command line."""

    name: str
    field: FieldInfo
    text: str | None
    """Its line in --help, or None if it is not shown."""
    heading: str = ""
    """The group that it is shown in."""

    def add_to(self, group: argparse._ActionsContainer) -> None:
        """Values stay strings, for the settings to validate, and flags not given stay absent."""
        annotation = self.field.annotation
        last_word = "N" if "_per_" in self.name else self.name.rpartition("_")[2].upper()
        options: dict[str, Any] = {"metavar": _METAVARS.get(self.name, last_word)}
        if bool in (annotation, *get_args(annotation)):
            options |= {"nargs": "?", "const": True, "metavar": "false"}
        elif self.name in ("proxy", "dial"):
            options["action"] = "append"
        elif is_list(annotation):
            options["nargs"] = "+"
        elif get_origin(annotation) is Literal:
            options["metavar"] = "|".join(map(str, get_args(annotation)))
        if self.name in ENDING_TEXTS:
            options["type"] = _unescaped
        options["help"] = argparse.SUPPRESS if self.text is None else self.text.replace("%", "%%")
        group.add_argument(f"--{self.name}", dest=self.name, default=argparse.SUPPRESS, **options)


def _unescaped(text: str) -> str:
    r"""A shell passes \n as two characters. \\n stands for those two."""
    return re.sub(r"\\([n\\])", lambda match: "\n" if match[1] == "n" else "\\", text)


def _described(field: FieldInfo) -> str:
    """Its docstring, with its default if that is worth showing."""
    text = field.description or ""
    default = field.get_default(call_default_factory=True, validated_data={})
    if field.is_required():
        return f"{text} [required]"
    if default is None or default is False:
        return text
    return f"{text} [{'true' if default is True else default}]"


def settings_flags(
    classes: Iterable[type[Settings]], commands: Collection[type[Settings]]
) -> dict[str, Flag]:
    """The flags of these classes, each under the docstring of the class that declares it.

    The docstrings of `commands` describe no group of flags.
    """
    flags: dict[str, Flag] = {}
    for settings in classes:
        for declarer in settings.__mro__:
            sentence = re.split(r"\.(?:\s|$)", declarer.__doc__ or "more settings")[0]
            heading = sentence[0].lower() + sentence[1:]
            if declarer in commands:
                heading = "more settings"
            declared = [key for key in inspect.get_annotations(declarer) if key not in _CONFIG_ONLY]
            for name, field in settings.model_fields.items():
                if name in declared and name not in settings.groups():
                    option = field.alias or name
                    flags.setdefault(option, Flag(option, field, _described(field), heading))
        for name, flag in settings_flags(settings.groups().values(), commands).items():
            flags.setdefault(name, flag)
    if "method" in flags:
        text = f"How to decode: {', '.join(METHODS)}, or your own FILE.py:Class. "
        text += "With a proxy, the default is guided if there is a critic, and otherwise sample."
        flags["method"] = flags["method"]._replace(text=text)
    return flags


def method_flags(named: Methods) -> dict[str, Flag]:
    """The flags of every method. Only those of the `named` methods are shown."""
    flags: dict[str, Flag] = {}
    for method in [*named.values(), *known_methods().values()]:
        for name, field in method.options().items():
            flags.setdefault(name, Flag(name, field, _method_text(name, named)))
    return flags


def _method_text(name: str, named: Methods) -> str | None:
    users = {title: each.options()[name] for title, each in named.items() if name in each.options()}
    if len(named) == 1 and users:
        return _described(*users.values())
    return " ".join(f"In {title}: {_described(field)}" for title, field in users.items()) or None
