"""From the arguments to a command, and from its errors to one line and an exit status."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from valuetree.cli.commands import COMMANDS
from valuetree.cli.flags import Parser, add_method_settings, add_settings, with_underscores
from valuetree.config.layers import SECTIONS, keys_of, load_config, presets
from valuetree.config.settings import DecodeSettings, refuse_taken_names
from valuetree.decode.methods.registry import method_class
from valuetree.errors import ValuetreeError
from valuetree.runtime.console import LogClosedError, printable, say
from valuetree.runtime.settings import Settings
from valuetree.runtime.signals import Stopped
from valuetree.version import __version__


def build_parser() -> Parser:
    parser = Parser(prog="valuetree", description="Train with PPO, keep the critic, and search with it while decoding.")
    parser.add_argument("--version", action="version", version=f"valuetree {__version__}")
    choices = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    made = {}
    for name, command in COMMANDS.items():
        summary = command.summary or command.settings[0].__doc__
        made[name] = own = choices.add_parser(
            name, help=summary, description=summary, usage="%(prog)s [options]", allow_abbrev=False
        )
        if name in SECTIONS:
            own.add_argument("--config", metavar="NAME|FILE", help=f"A YAML file or a preset: {', '.join(presets())}.")
        add_settings(own, command.settings, keys_of(name) if name in SECTIONS else None)
        if DecodeSettings in command.settings:
            add_method_settings(own, {"config", "help"}.union(*(each.options() for each in command.settings)))
    made["evaluate"].add_argument("files", nargs="+", metavar="FILE")
    made["check-method"].add_argument("method", metavar="FILE.py:Class")
    add_method_settings(made["check-method"], {"method", "help"})
    made["report"].add_argument("dir", metavar="DIR")
    made["ab-sheet"].add_argument("first", metavar="FIRST.jsonl")
    made["ab-sheet"].add_argument("second", metavar="SECOND.jsonl")
    made["ab-results"].add_argument("sheets", nargs="+", metavar="SHEET.csv")
    made["ab-results"].add_argument("--key", required=True, help="The key that ab-sheet wrote.")
    made["ab-results"].add_argument("--json", action="store_true", help="Print JSON.")
    return parser


def _read_ahead(arguments: Sequence[str]) -> dict[str, Any]:
    """The config. It and --method may name a user's method, whose fields must be flags before the rest is parsed."""
    ahead = Parser(prog="valuetree", add_help=False, allow_abbrev=False)
    for flag in ("--method", "--config"):
        ahead.add_argument(flag)
    named, _ = ahead.parse_known_args(arguments)
    for name in [named.method or "", *(arguments[1:2] if arguments[:1] == ["check-method"] else ())]:
        if ".py:" in name:
            refuse_taken_names(method_class(name))
    return load_config(named.config) if named.config else {}


def _terminate(number: int, frame: Any) -> None:
    raise Stopped(signal.Signals(number))


def main(arguments: Sequence[str] | None = None) -> int:
    before = signal.signal(signal.SIGTERM, _terminate)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = with_underscores(sys.argv[1:] if arguments is None else arguments)
        config = _read_ahead(arguments)
        known, unknown = build_parser().parse_known_args(arguments)
        flags = vars(known)
        name, _ = flags.pop("command"), flags.pop("config", None)
        if unknown:
            Settings.refuse_unknown([unknown[0].lstrip("-").partition("=")[0]], keys_of(name), f"{name}: ")
            raise ValuetreeError(f"{name}: unexpected argument {unknown[0]}")
        command = COMMANDS[name].module
        command.run(command.check(config, flags))
    except BrokenPipeError as error:  # Results piped to `head` are no failure, but a closed log has cut work short.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 141 if isinstance(error, LogClosedError) else 0
    except (ValuetreeError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        say("stopped: what was saved is intact")
        return 128 + (stop.args[0] if isinstance(stop, Stopped) else signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0
