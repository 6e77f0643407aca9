"""Messages are written with flags. For a Python program, they name its arguments instead."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from valuetree.config.layers import all_keys
from valuetree.errors import ValuetreeError
from valuetree.runtime.console import logger

_in_python = ContextVar("in_python", default=False)
_COMMAND_OR_FLAG = re.compile(r"`[^`]*`|(?<![\w-])--(\w+)(?![\w-])")
_OF_A_SERVER = {"max_logprobs"}


def _with_arguments(message: str) -> str:
    """A command in backticks keeps its flags, and so does another program."""
    settings = all_keys() - _OF_A_SERVER

    def argument(match: re.Match[str]) -> str:
        name = match[1]
        if name is None or (name not in settings and match.start()):
            return match[0]
        return "model" if name == "checkpoint" else name

    return _COMMAND_OR_FLAG.sub(argument, message)


def _reword(record: logging.LogRecord) -> bool:
    if _in_python.get():
        record.msg = _with_arguments(record.msg)
    return True


logger.addFilter(_reword)


@contextmanager
def naming_arguments() -> Iterator[None]:
    """Rewords the errors and the log of a call to the Python API. It is also a decorator."""
    token = _in_python.set(True)
    try:
        yield
    except ValuetreeError as error:
        error.args = (_with_arguments(str(error)),)
        raise
    finally:
        _in_python.reset(token)
