"""Flags, and their lines in `--help`, generated from the settings classes."""

import argparse
import inspect
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo

from valuetree.cli.words import ENDING_TEXTS
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.registry import METHODS, known_methods
from valuetree.runtime.settings import Composed, Settings, is_list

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
        options: dict[str, Any] = {"metavar": _metavar(self.name)}
        if bool in (annotation, *get_args(annotation)):
            options |= {"nargs": "?", "const": True, "metavar": "false"}
        elif is_list(annotation):
            options["nargs"] = "+"
        elif get_origin(annotation) is Literal:
            options["metavar"] = "|".join(map(str, get_args(annotation)))
        if self.name in ENDING_TEXTS:
            options["type"] = _unescaped
        options["help"] = argparse.SUPPRESS if self.text is None else self.text.replace("%", "%%")
        group.add_argument(f"--{self.name}", dest=self.name, default=argparse.SUPPRESS, **options)


def _metavar(name: str) -> str:
    """What stands for the value in --help: as a rule, the name's last word."""
    if "_per_" in name:
        return "N"
    return _METAVARS.get(name) or name.rpartition("_")[2].upper()


def _unescaped(text: str) -> str:
    r"""A shell passes \n as two characters. \\n stands for those two."""
    return re.sub(r"\\([n\\])", lambda match: "\n" if match[1] == "n" else "\\", text)


def _default(field: FieldInfo) -> str:
    """The default as --help shows it, or nothing if there is none worth showing."""
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True, validated_data={})
    if default is None or default is False:
        return ""
    return "true" if default is True else str(default)


def _described(field: FieldInfo) -> str:
    text = field.description or ""
    return f"{text} [{_default(field)}]" if _default(field) else text


def _declared(settings: type[Settings]) -> Iterator[tuple[type, str, FieldInfo]]:
    """Each option with the class that declares it. A class's own come before those it shares."""
    groups = settings.groups() if issubclass(settings, Composed) else {}
    options = settings.options()
    aliases = settings.aliases()
    for base in settings.__mro__:
        for name in inspect.get_annotations(base):
            option = aliases.get(name)
            if option in options and name not in groups:
                yield base, option, options[option]
    for group in groups.values():
        yield from _declared(group)


def _heading(declarer: type) -> str:
    """The first sentence of a class's docstring, in the style of argparse's headings."""
    sentence = re.split(r"\.(?:\s|$)", declarer.__doc__ or "more settings")[0]
    return sentence[0].lower() + sentence[1:]


def settings_flags(
    classes: Iterable[type[Settings]], commands: Collection[type[Settings]]
) -> dict[str, Flag]:
    """The flags of these classes. The docstrings of `commands` describe no group of flags."""
    flags: dict[str, Flag] = {}
    for settings in classes:
        for declarer, name, field in _declared(settings):
            text = _described(field)
            if name == "method":
                text = f"How to decode: {', '.join(METHODS)}, or your own FILE.py:Class."
            heading = "more settings" if declarer in commands else _heading(declarer)
            if name not in _CONFIG_ONLY:
                flags.setdefault(name, Flag(name, field, text, heading))
    return flags


def method_flags(named: Methods) -> dict[str, Flag]:
    """The flags of every method. Only those of the `named` methods are shown."""
    flags = {}
    for method in [*named.values(), *known_methods().values()]:
        for name, field in method.options().items():
            if name not in flags:
                flags[name] = Flag(name, field, _method_text(name, named))
    return flags


def _method_text(name: str, named: Methods) -> str | None:
    users = {title: each.options()[name] for title, each in named.items() if name in each.options()}
    if len(named) == 1 and users:
        return _described(*users.values())
    return " ".join(f"In {title}: {_described(field)}" for title, field in users.items()) or None
