"""Messages and progress, through the `valuetree` logger, from the main process only."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

# Control characters, and the marks that reorder a line.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LOG_EVERY_SECONDS = 10


def printable(text: str) -> str:
    """Text on one line, with whatever a terminal would obey spelt out."""
    return _UNPRINTABLE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def printable_lines(text: str) -> str:
    """The same, but with its line breaks kept."""
    return "\n".join(map(printable, text.split("\n")))


def is_main() -> bool:
    """Whether this is the only process, or the first of several."""
    return os.environ.get("RANK", "0") == "0"


class LogClosedError(BrokenPipeError):
    """Whatever was reading standard error has gone."""


class _StandardError(logging.Handler):
    """Shows messages until the program sets up logging of its own to the same stream."""

    def emit(self, record: logging.LogRecord) -> None:
        theirs = logging.getLogger().handlers if logger.propagate else []
        if not any(getattr(each, "stream", None) is sys.stderr for each in theirs):
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
            try:
                print(prefix + record.getMessage(), file=sys.stderr, flush=True)
            except BrokenPipeError as error:
                raise LogClosedError(*error.args) from None


logger = logging.getLogger("valuetree")
logger.addHandler(_StandardError())
logger.setLevel(logger.level or logging.INFO)


def say(message: str, level: int = logging.INFO) -> None:
    """Log one line, from the main process only."""
    if is_main():
        logger.log(level, printable(message))


def warn(message: str) -> None:
    """Log a line that is shown with `warning:` before it."""
    say(message, logging.WARNING)


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[..., None]]:
    """Draw a bar on a terminal, or log a line now and then. Yields `advance(amount, note)`."""
    label = printable(label)
    console = Console(stderr=True)
    live = console.is_terminal and is_main() and logger.isEnabledFor(logging.INFO)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        MofNCompleteColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=console,
        redirect_stdout=False,
        disable=not live,
    )
    task = bar.add_task(label, total=total, status="")
    started = logged = time.monotonic()
    done = 0.0

    def advance(amount: float = 1, note: str = "") -> None:
        nonlocal done, logged
        done += amount
        now = time.monotonic()
        if done <= 0:
            return
        left = timedelta(seconds=round((now - started) * max(total - done, 0) / done))
        status = f"ETA {left} {note}".rstrip()
        bar.update(task, completed=done, status=status)
        if not live and (note or now - logged >= _LOG_EVERY_SECONDS):
            logged = now
            say(f"{label} {done:.0f}/{total} {status}")

    with bar:
        yield advance
