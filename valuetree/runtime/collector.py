"""Pausing Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused(paused: bool = True) -> Iterator[bool]:
    """Gives whether it was running. Reference counts still free all that is in no cycle."""
    was_running = gc.isenabled()
    (gc.disable if paused else gc.enable)()
    try:
        yield was_running
    finally:
        (gc.enable if was_running else gc.disable)()
