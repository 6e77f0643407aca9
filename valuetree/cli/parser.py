"""The parser of the whole command line, laid out so that `--help` starts with what most need."""

import argparse
import inspect
import textwrap
from collections.abc import Collection, Mapping

from valuetree.cli.commands import COMMANDS, MAIN_COMMANDS, MORE_TOOLS, WITH_METHODS, Command
from valuetree.cli.flags import Flag, Methods, method_flags, settings_flags
from valuetree.cli.words import Parser
from valuetree.config.layers import SECTIONS, keys_of
from valuetree.decode.methods.registry import METHODS
from valuetree.version import __version__

VERBOSE = "valuetree verbose"
"""Where --verbose is stored. No field of a method can have this name."""


def build_parser(named: Methods | None = None) -> Parser:
    """`named` has the methods that the arguments or the config choose, whose flags are shown."""
    parser = Parser(
        prog="valuetree",
        usage="%(prog)s COMMAND [options]",
        description="Train with PPO, keep the critic, and search with it while decoding.",
        epilog="`valuetree COMMAND --help` describes a command's flags.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    parser.add_argument_group("commands", _listing(MAIN_COMMANDS))
    parser.add_argument_group("more tools", _listing(MORE_TOOLS))
    options = parser.add_argument_group("options")
    options.add_argument("-h", "--help", action="help", help="Show this help.")
    version = f"valuetree {__version__}"
    options.add_argument("--version", action="version", version=version, help="Show the version.")
    choices = parser.add_subparsers(
        prog="valuetree", dest="command", required=True, metavar="COMMAND", help=argparse.SUPPRESS
    )
    for name, command in COMMANDS.items():
        own = choices.add_parser(
            name, description=command.description, allow_abbrev=False, add_help=False
        )
        _add_command(own, name, command, named or {})
    return parser


def _listing(commands: Mapping[str, Command]) -> str:
    entries = [f"{name:14}{command.description}" for name, command in commands.items()]
    return "\n".join(textwrap.fill(entry, 78, subsequent_indent=" " * 14) for entry in entries)


def flags_of(name: str) -> dict[str, Flag]:
    """A command's settings as flags, without those of the methods."""
    described = {each.settings[0] for each in COMMANDS.values() if each.settings}
    flags = settings_flags(COMMANDS[name].settings, described)
    allowed = keys_of(name) if name in SECTIONS else flags.keys()
    return {key: flag for key, flag in flags.items() if key in allowed}


def _add_command(parser: Parser, name: str, command: Command, named: Methods) -> None:
    """The common flags, then the named methods', and then the others by subject."""
    for argument, options in command.arguments.items():
        parser.add_argument(argument, **options)
    places = [options["metavar"] for options in command.arguments.values() if "metavar" in options]
    parser.usage = " ".join(["%(prog)s", *places, "[options]"])

    # A plug-in's field wins over a setting of ours that has the same name.
    plug_ins = [method for title, method in named.items() if title not in METHODS]
    claimed = {key for method in plug_ins for key in method.options() if name in WITH_METHODS}
    flags = {key: flag for key, flag in flags_of(name).items() if key not in claimed}
    taken = {*flags, "config", "help", "method"} | ({"verbose"} - claimed)

    common = parser.add_argument_group("common flags")
    if name in SECTIONS:
        text = "A YAML file of settings, or a preset such as demo. docs/configs.md lists them."
        common.add_argument("--config", metavar="NAME|FILE", help=text)
    for key in command.common.split():
        if key in flags:
            flags.pop(key).add_to(common)
    if name in WITH_METHODS:
        _add_methods(parser, name, named, taken)
    headings = dict.fromkeys([*(flag.heading for flag in flags.values()), "help"])
    groups = {heading: parser.add_argument_group(heading) for heading in headings}
    for flag in flags.values():
        flag.add_to(groups[flag.heading])
    if command.settings and "verbose" not in claimed:
        text = "Print the settings that result from the flags, the config and the defaults."
        groups["help"].add_argument("--verbose", dest=VERBOSE, action="store_true", help=text)
    groups["help"].add_argument("-h", "--help", action="help", help="Show this help.")


def _add_methods(parser: Parser, command: str, named: Methods, taken: Collection[str]) -> None:
    if not named:
        choice = "FILE.py:Class" if command == "check-method" else "--method NAME"
        text = f"Each method has flags of its own. Add `{choice}` to --help to see them."
    elif len(named) == 1:
        [method] = named.values()
        text = inspect.cleandoc(method.__doc__ or "").partition("\n\n")[0]
    else:
        text = ""
    title = f"flags of {', '.join(named) or 'the methods'}"
    group = parser.add_argument_group(title, text or None)
    for key, flag in method_flags(named).items():
        if key not in taken:
            flag.add_to(group)
