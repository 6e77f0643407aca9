"""The one exception that users are meant to see."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from math import isnan

_OUT_OF_MEMORY = re.compile("out of memory|allocate memory|bad_alloc")


class ValuetreeError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


class UnavailableError(ValuetreeError):
    """The server of --server cannot be used, whatever is asked."""


def suggest(word: str, options: Iterable[str]) -> str:
    """A ' (did you mean ...?)' to append to a message, or nothing when no option is close."""
    close = get_close_matches(word.lower(), list(options), n=1)
    return f" (did you mean {close[0]}?)" if close else ""


def brief(error: BaseException) -> str:
    """A library's error, short enough to quote in one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def is_out_of_memory(error: BaseException) -> bool:
    """Whether it is one of Python's, numpy's or torch's ways of running out."""
    if isinstance(error, RuntimeError):
        return bool(_OUT_OF_MEMORY.search(str(error)))
    return isinstance(error, MemoryError)


@contextmanager
def out_of_memory(remedy: str) -> Iterator[None]:
    """Turns Python's, numpy's and torch's ways of running out into one line."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        notes = "".join(f"; {note}" for note in getattr(error, "__notes__", ()))
        raise ValuetreeError(f"out of memory: {remedy} ({brief(error)}){notes}") from error


def nan_error() -> ValuetreeError:
    """NaN ends a job, which would otherwise go on at random."""
    return ValuetreeError(
        "a model returned NaN: check its weights, or try --dtype float32 or bfloat16"
    )


def refuse_nan(numbers: Sequence[float]) -> None:
    """Raise `nan_error` if there is one among the numbers."""
    if isnan(sum(numbers)):
        raise nan_error()
