"""Running a Python file that the user has named."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from valuetree.errors import ValuetreeError, brief, suggest


def load_attribute(path: Path, name: str, role: str) -> Any:
    """A function or class from a file. `role` is what it is to be, for messages."""
    spec = importlib.util.spec_from_file_location(f"valuetree_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ValuetreeError(f"the {role}'s file {path} does not exist")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # It may import its neighbours.
    try:
        # Compiled afresh: cached bytecode can miss an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        raise ValuetreeError(f"the {role}'s file {path} failed to load ({brief(error)})") from error
    if not callable(getattr(module, name, None)):
        kind = "class" if role == "method" else "function"
        raise ValuetreeError(f"{path} has no {kind} {name}{suggest(name, vars(module))}")
    return getattr(module, name)
