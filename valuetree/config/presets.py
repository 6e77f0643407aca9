"""The configs that ship with the package, and how a config's name finds its file."""

from importlib.resources import files
from pathlib import Path

from valuetree.errors import ValuetreeError, suggest


def presets() -> dict[str, Path]:
    """Each preset's file by its name. The papers' come last."""
    folder = Path(str(files("valuetree.configs")))
    paths = [*sorted(folder.glob("*.yaml")), *sorted(folder.glob("papers/*.yaml"))]
    return {path.stem: path for path in paths}


def find_config(name: str, beside: Path | None = None) -> Path:
    """The file or preset of this name. `beside` is the config that names it in `extends`."""
    known = presets()
    given = Path(name).expanduser()
    places = [beside.parent / given, given] if beside else [given]
    for place in places:
        if place.is_file():
            return place
    if name in known:
        return known[name]
    source = f"{beside} extends {name}, which" if beside else f"--config {name}"
    raise ValuetreeError(
        f"{source} is no file or preset{suggest(name, known)}; presets: {', '.join(known)}"
    )
