"""Stopping on SIGTERM and Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from valuetree.runtime.console import say


class Stopped(KeyboardInterrupt):
    """A signal ended the work."""

    def __init__(self, cause: signal.Signals, message: str = "") -> None:
        super().__init__(message)
        self.cause = cause


@contextmanager
def deferred_stop() -> Iterator[Callable[[], int]]:
    """Yields a function that gives the signal received, or 0. A second Ctrl-C stops at once."""
    received = 0

    def note(number: int, frame: Any) -> None:
        nonlocal received
        if received == number == signal.SIGINT:
            raise KeyboardInterrupt
        received = number
        say("stopping: saving first")

    in_main_thread = threading.current_thread() is threading.main_thread()  # Only it may handle signals.
    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread}
    try:
        yield lambda: received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
