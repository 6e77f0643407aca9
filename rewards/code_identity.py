"""Digests that tell whether a user's code has changed."""

import ast
import hashlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from valuetree.runtime.user_code import is_installed

_WRITE_MODES = ("w", "a", "wb", "ab")
_ASSIGNED = re.compile(r"(\w+)(?: = | ?[-+*/|]=)")


def short_hash(content: bytes) -> str:
    """Sixteen hex digits of SHA-256."""
    return hashlib.sha256(content).hexdigest()[:16]


def function_digest(function: Callable[..., Any]) -> str:
    """Of a function's source, and of the constants and the user's functions that this names."""
    return short_hash(repr(_described(function, set())).encode())


def _described(value: Any, seen: set[int]) -> Any:
    if isinstance(value, int | float | str | bytes | re.Pattern):
        return value
    if isinstance(value, partial):
        value = (value.func, value.args, *value.keywords.items())
    if isinstance(value, tuple | frozenset):
        items = value if isinstance(value, tuple) else sorted(value, key=repr)
        return [_described(each, seen) for each in items]
    if id(value) in seen or not callable(value) or isinstance(value, type):
        return None
    seen.add(id(value))
    function: Any = value if inspect.isroutine(value) else value.__call__
    if not hasattr(function, "__code__"):
        return getattr(value, "__name__", type(value).__name__)
    code = function.__code__
    try:
        source = inspect.getsource(code)
    except OSError:  # It was typed at a prompt, so its names and literals are all that there is.
        source = repr((code.co_names, code.co_freevars, _described(code.co_consts, seen)))
    scope = {**inspect.getclosurevars(function).nonlocals, **(function.__kwdefaults__ or {})}
    scope |= getattr(getattr(function, "__self__", None), "__dict__", {})
    if not is_installed(Path(code.co_filename)):
        scope = function.__globals__ | scope
    # What it assigns to, such as a count of its calls, is state and not part of what it is.
    names = set(re.findall(r"\w+", source)).difference(_ASSIGNED.findall(source))
    named = {name: _described(scope[name], seen) for name in sorted(names & scope.keys())}
    constants = {name: each for name, each in named.items() if each is not None}
    return source, _described(function.__defaults__, seen), constants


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
