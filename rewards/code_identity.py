"""Digests that tell whether a user's code has changed."""

import ast
import dis
import hashlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType
from typing import Any

from valuetree.runtime.user_code import is_installed

_WRITE_MODES = ("w", "a", "wb", "ab")


def short_hash(content: bytes) -> str:
    """Sixteen hex digits of SHA-256."""
    return hashlib.sha256(content).hexdigest()[:16]


def function_digest(function: Callable[..., Any]) -> str:
    """Of a function's code and the constants that it reads, but of no state that it writes."""
    return short_hash(repr(_described(function, set())).encode())


def _described(value: Any, seen: set[int]) -> Any:
    """Runs store the hash of this, so its form must stay as it is."""
    if isinstance(value, int | float | str | bytes | re.Pattern | None):
        return value
    if isinstance(value, tuple | frozenset):
        items = value if isinstance(value, tuple) else sorted(value, key=repr)
        return [_described(each, seen) for each in items]
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _described(value.co_consts, seen)
    if isinstance(value, partial):
        return _described((value.func, value.args, tuple(value.keywords.items())), seen)
    if id(value) in seen or not callable(value) or isinstance(value, type):
        return None
    seen.add(id(value))
    function: Any = value if inspect.isroutine(value) else value.__call__
    if not hasattr(function, "__code__"):
        return getattr(value, "__name__", type(value).__name__)
    variables = inspect.getclosurevars(function)
    owner = getattr(function, "__self__", None)
    read = {**variables.globals, **variables.nonlocals, **getattr(owner, "__dict__", {})}
    instructions = dis.get_instructions(function)
    written = {each.argval for each in instructions if each.opname.startswith("STORE_")}
    inputs = tuple((name, read[name]) for name in sorted(read.keys() - written))
    keywords = tuple((function.__kwdefaults__ or {}).items())
    return _described((function.__code__, function.__defaults__, keywords, inputs), seen)


def dependency_digest(source: Path) -> str:
    """Of a source file, the user's modules that it imports, and the data files that they name.

    The sources are read and not run, so an import inside a function counts too. An installed
    library is not followed.
    """
    digests: dict[Path, str] = {}
    waiting = [source]
    while waiting:
        path = waiting.pop()
        if path in digests or not os.access(path, os.R_OK):
            continue
        with path.open("rb") as file:
            digests[path] = hashlib.file_digest(file, "sha256").hexdigest()
        if path.suffix == ".py" and not is_installed(path):
            waiting += _files_used_by(path)
    return short_hash(" ".join(sorted(digests.values())).encode())


def _files_used_by(source: Path) -> list[Path]:
    try:
        tree = ast.parse(source.read_bytes())
    except (SyntaxError, ValueError):  # It cannot run either, so it uses nothing.
        return []
    named: list[Path] = []
    for node in _nodes_that_may_read(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                named += _module_files(alias.name, [str(source.parent), *sys.path])
        elif isinstance(node, ast.ImportFrom):
            above = source.parents[node.level - 1 : node.level] if node.level else [source.parent]
            folders = [*map(str, above), *([] if node.level else sys.path)]
            for alias in node.names:
                named += _module_files(f"{node.module or ''}.{alias.name}".lstrip("."), folders)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            named += [source.parent / node.value, Path(node.value)]
    return [path.resolve() for path in named if os.path.isfile(path)]


def _nodes_that_may_read(node: ast.AST) -> Iterator[ast.AST]:
    """All but calls that open a file for writing, since a log changes at every run."""
    if isinstance(node, ast.Call):
        constants = [each.value for each in node.args if isinstance(each, ast.Constant)]
        if any(value in _WRITE_MODES for value in constants):
            return
    yield node
    for child in ast.iter_child_nodes(node):
        yield from _nodes_that_may_read(child)


def _module_files(name: str, folders: list[str]) -> Iterator[Path]:
    """The user's files that importing a dotted name would run."""
    for part in name.split("."):
        spec = PathFinder.find_spec(part, folders)
        if spec is None or (spec.origin and is_installed(Path(spec.origin))):
            return
        if spec.origin:
            yield Path(spec.origin)
        folders = [os.path.join(folder, part) for folder in folders]
