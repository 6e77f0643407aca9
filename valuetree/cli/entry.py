"""From the arguments to a command, and from its errors to one line and an exit status."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import FrameType
from typing import NoReturn

from valuetree.cli.commands import WITH_METHODS
from valuetree.cli.flags import Methods
from valuetree.cli.parser import VERBOSE, build_parser, flags_of
from valuetree.cli.words import Parser
from valuetree.commands import Values
from valuetree.config.layers import SECTIONS, keys_of, load_config, methods_named, values_for
from valuetree.config.proxies import by_name, dials_from
from valuetree.decode.methods.registry import method_class
from valuetree.errors import ValuetreeError
from valuetree.runtime.console import LogClosedError, logger, printable, say
from valuetree.runtime.settings import Settings
from valuetree.runtime.signals import Stopped

_SIGNAL_STATUS = 128  # A shell reports a death by signal as this plus the signal's number.
_BROKEN_PIPE_STATUS = 141


def _read_ahead(arguments: Sequence[str]) -> tuple[Values, Methods]:
    """The config and the chosen methods. A plug-in's fields must be flags before the parse."""
    name = arguments[0] if arguments else ""
    ahead = Parser(prog=f"valuetree {name}", add_help=False, allow_abbrev=False)
    ahead.add_argument("--method")
    ahead.add_argument("--config")
    given, others = ahead.read(arguments[1:])
    config = load_config(given["config"]) if given["config"] and name in SECTIONS else {}
    if name not in WITH_METHODS:
        return config, {}
    if given["method"]:
        titles = [given["method"]]
    elif name == "check-method":
        titles = [word for word in others[:1] if not word.startswith("-")]
    else:
        titles = methods_named(values_for(name, config))
    return config, {title: method_class(title) for title in titles}


def _dispatch(arguments: Sequence[str]) -> None:
    config, methods = _read_ahead(arguments)
    flags, unknown = build_parser(methods).read(arguments)
    name = flags.pop("command")
    flags.pop("config", None)
    if isinstance(flags.get("proxy"), list):  # In a config, a list would be a sweep.
        first, *others = flags["proxy"]
        flags["proxy"] = by_name(flags["proxy"]) if others else first
    if isinstance(flags.get("dial"), list):
        flags["dial"] = dials_from(flags["dial"])
    if unknown:
        known = {*flags_of(name), *keys_of(name)}
        key = unknown[0].lstrip("-").partition("=")[0]
        Settings.refuse_unknown([key], known, f"{name}: ")
        raise ValuetreeError(f"{name}: unexpected argument {unknown[0]}")
    if flags.pop(VERBOSE, False):
        logger.setLevel("DEBUG")
    import_module(f"valuetree.commands.{name.replace('-', '_')}").main(config, flags)


def _terminate(number: int, frame: FrameType | None) -> NoReturn:
    raise Stopped(signal.Signals(number))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's own, and return its exit status."""
    before = signal.signal(signal.SIGTERM, _terminate)
    level = logger.level
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model may write what the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _dispatch(sys.argv[1:] if arguments is None else arguments)
    except BrokenPipeError as error:
        # Results piped to `head` are no failure, but a closed log has cut work short.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return _BROKEN_PIPE_STATUS if isinstance(error, LogClosedError) else 0
    except (ValuetreeError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        say("stopped: what was saved is intact")
        return _SIGNAL_STATUS + (stop.args[0] if isinstance(stop, Stopped) else signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, before)
        logger.setLevel(level)
    return 0
