"""Stopping on SIGTERM and Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from valuetree.runtime.console import say


class Stopped(KeyboardInterrupt):
    """A signal ended the work. Its one argument is the signal's number."""


@dataclass
class _State:
    received: int = 0
    interruptible: bool = False


_state = _State()


@contextmanager
def deferred_stop() -> Iterator[Callable[[], int]]:
    """Yields a function that gives the signal received, or 0. A second Ctrl-C stops at once."""

    def note(number: int, frame: FrameType | None) -> None:
        is_second_ctrl_c = _state.received == number == signal.SIGINT
        _state.received = number
        if is_second_ctrl_c or _state.interruptible:
            _state.interruptible = False
            raise Stopped(number)
        say("stopping: saving first")

    before = {}
    if threading.current_thread() is threading.main_thread():  # Only it may handle signals.
        for number in (signal.SIGINT, signal.SIGTERM):
            before[number] = signal.signal(number, note)
    try:
        yield lambda: _state.received
    finally:
        _state.received = 0
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def interruptible() -> Iterator[None]:
    """Work that changes nothing and might hang, such as a reward: a stop does not wait for it."""
    if _state.received:
        raise Stopped(_state.received)
    _state.interruptible = True
    try:
        yield
    finally:
        _state.interruptible = False
