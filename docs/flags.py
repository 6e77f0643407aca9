"""Writes docs/flags.md from the settings. Run it after you change a flag or its docstring."""

import inspect
import re
from collections import defaultdict
from pathlib import Path

from valuetree.cli.commands import COMMANDS
from valuetree.cli.flags import method_flags
from valuetree.cli.parser import flags_of
from valuetree.decode.methods.registry import METHODS

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = """\
# Every flag

<!-- `python docs/flags.py` writes this page. Change the settings' docstrings, not the page. -->

This page lists the flags [of each command](#commands), those that [commands share](#shared-flags)
and those [of each decoding method](#methods). Brackets hold the default, which a run's stored
settings may replace. A flag's name is also its key in a [config](configs.md), and its argument in
[Python](python.md)."""


def table(texts: dict[str, str | None]) -> str:
    """Flags and their lines in --help, as Markdown."""
    rows = []
    for name, text in texts.items():
        plain = re.sub(r"[|*<]", r"\\\g<0>", " ".join(str(text).split()))
        rows.append(f"| `{name}` | {plain} |")
    return "\n".join(["| Flag | What it does |", "|---|---|", *rows])


def page() -> str:
    """Each flag is listed once for all the commands in which it has the same meaning."""
    users = defaultdict(list)
    for command in COMMANDS:
        for flag in flags_of(command).values():
            users[flag.name, flag.text].append(command)
    groups = defaultdict(dict)
    for (name, text), commands in users.items():
        groups[tuple(commands)][f"--{name}"] = text

    parts = [INTRODUCTION, "## Commands"]
    for name, command in COMMANDS.items():
        own = {each.get("metavar", key): each["help"] for key, each in command.arguments.items()}
        own |= groups.pop((name,), {})
        parts += [f"### {name}", command.description, *([table(own)] if own else [])]
    parts += ["## Shared flags", "Each heading names the commands that take the flags under it."]
    for commands in sorted(groups, key=len, reverse=True):
        parts += [f"### {', '.join(commands)}", table(groups[commands])]
    parts += ["## Methods", "`decode`, `compare` and `serve` take these with `--method`."]
    for name, method in METHODS.items():
        flags = method_flags({name: method}).values()
        own = {f"--{flag.name}": flag.text for flag in flags if flag.text}
        summary = " ".join(inspect.getdoc(method).partition("\n\n")[0].split())
        parts += [f"### {name}", summary, *([table(own)] if own else [])]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
