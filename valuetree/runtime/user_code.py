"""Running a Python file that the user has named."""

import importlib
import sys
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from valuetree.errors import ValuetreeError, brief, suggest

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_added_folders: set[str] = set()
"""Users' folders that were put on `sys.path`."""
_neighbours: dict[str, tuple[Path, Path, int]] = {}
"""Modules that users' files imported from beside them: the folder, the file and its time."""


def load_attribute(origin: Path | str, name: str, role: str) -> Any:
    """A function or class from a file, or from a module by its name. `role` is for messages."""
    what = f"the {role}'s {'module' if isinstance(origin, str) else 'file'} {origin}"
    if isinstance(origin, Path) and not origin.is_file():
        raise ValuetreeError(f"{what} does not exist")
    try:
        module = importlib.import_module(origin) if isinstance(origin, str) else _run(origin)
        found = getattr(module, name, None)
    except Exception as error:
        raise ValuetreeError(f"{what} failed to load ({brief(error)}{place_of(error)})") from error
    if not callable(found):
        kind = "class" if role == "method" else "function"
        raise ValuetreeError(f"{origin} has no {kind} {name}{suggest(name, dir(module))}")
    return found


def _run(path: Path) -> ModuleType:
    module = ModuleType(f"valuetree_user_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    _offer_neighbours(path.parent)
    before = set(sys.modules)
    try:
        # Compiled afresh: cached bytecode can miss an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    finally:
        _note_neighbours(path.parent, set(sys.modules) - before)
    return module


def is_installed(path: Path) -> bool:
    """Whether a source file is Python's or a library's, and not the user's own."""
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_packages or path.is_relative_to(_STANDARD_LIBRARY)


def place_of(error: BaseException) -> str:
    """' at FILE, line N' for the last line of the user's own code that an error passed, if any."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        path = Path(frame.f_code.co_filename)
        is_ours = str(frame.f_globals.get("__name__")).startswith(("valuetree.", "importlib"))
        if not is_ours and not is_installed(path):
            return f" at {path.name}, line {line}"
    return ""


def _offer_neighbours(folder: Path) -> None:
    """Let a file import what lies beside it now, and not an older or another folder's namesake."""
    if any(
        home != folder or not path.exists() or path.stat().st_mtime_ns != modified
        for home, path, modified in _neighbours.values()
    ):
        for name in _neighbours:
            sys.modules.pop(name, None)
        _neighbours.clear()
    if str(folder) not in sys.path:
        _added_folders.add(str(folder))
        sys.path.append(str(folder))
    # Installed packages come first, and the folders of other files last.
    sys.path.sort(key=lambda entry: entry in _added_folders and entry != str(folder))
    importlib.invalidate_caches()


def _note_neighbours(folder: Path, names: set[str]) -> None:
    for name in names:
        file = vars(sys.modules[name]).get("__file__") if sys.modules[name] else None
        if not file or name.partition(".")[0] == "valuetree":
            continue
        path = Path(file)
        if path.is_relative_to(folder) and path.is_file() and not is_installed(path):
            _neighbours[name] = (folder, path, path.stat().st_mtime_ns)
