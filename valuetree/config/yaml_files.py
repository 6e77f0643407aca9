"""Reading a config file, and refusing by its cause what YAML would misread in silence."""

import re
from pathlib import Path
from typing import Any

import yaml

from valuetree.data.text import read_lines
from valuetree.errors import ValuetreeError
from valuetree.runtime.console import warn

_TEXT = yaml.SafeLoader.DEFAULT_SCALAR_TAG
_FREE_TEXT = ("stop", "block_end", "answer", "system", "prompt", "exclude", "reward", "judge")
_CAUSES = {
    r"^ *\t": "indent with spaces, not tabs",
    r"^ *\xa0|:\xa0|\xa0:": "replace the no-break space with a plain one",
    r"^```": "remove the Markdown fence",
}


class _Loader(yaml.SafeLoader):
    """What YAML would change stays text, which the settings read as they read a flag."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """YAML reads 010 as 8, 1:30 as 90 and 2024-01-31 as a date."""
        is_misread = value and re.match(r"[-+]?(0\d|\d[\d_]*:)|\d{4}-", value)
        return _TEXT if is_misread else super().resolve(kind, value, implicit)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
                continue
            if key.value in names:  # YAML would let the last one win.
                raise _problem(f"{key.value} is set twice", key)
            names.add(key.value)
            if key.value in ("name", "baseline") and value.tag.endswith(("bool", "int", "float")):
                value.tag = _TEXT  # A row may be named `off` or `1.10`.
            for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if key.value in _FREE_TEXT and isinstance(item, yaml.ScalarNode):
                    _check_text(key.value, item)
        return super().construct_mapping(node, deep)


def _check_text(name: str, node: Any) -> None:
    remedy = 'put the text in "straight quotes"'
    # People put a space after the # of a comment, but not in "#1" or "###".
    comment = re.compile(r"[ \t]*#\S" if node.value else r"[ \t]*#")
    if node.style is None and comment.match(node.end_mark.buffer, node.end_mark.pointer):
        raise _problem(f"{name} would end at the #, which starts a comment: {remedy}", node)
    where = f"line {node.start_mark.line + 1} of the config"
    if node.style is None and re.fullmatch("[“„‘].*[”“’]", node.value):
        warn(f"{where}: {name} includes its curly quotation marks; to avoid that, {remedy}")
    if name in ("stop", "block_end") and node.style != '"' and r"\n" in node.value:
        warn(f"{where}: {name} holds a backslash and an n; for a line break, {remedy}")


def _problem(text: str, node: yaml.Node) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=node.start_mark)


def _explained(error: yaml.MarkedYAMLError, path: Path, text: str) -> str:
    """YAML's own words, unless a character that is hard to see is likely to be the cause."""
    problem = ", ".join(filter(None, [error.context, error.problem]))
    if not error.problem_mark:
        return f"{path}: {problem}"
    last = error.problem_mark.line + 1
    lines = list(enumerate(text.split("\n"), 1))
    for number, line in reversed(lines[max(last - 2, 0) : last]):
        for pattern, cause in _CAUSES.items():
            if re.search(pattern, line):
                return f"{path}, line {number}: {cause} ({problem})"
    return f"{path}, line {last}: {problem}"


def read_yaml(path: Path) -> dict[str, Any]:
    """A file's `key: value` lines. Whatever is wrong with them becomes a one-line error."""
    text = "".join(read_lines(path))
    try:
        config = yaml.load(text, _Loader) or {}
    except yaml.MarkedYAMLError as error:
        raise ValuetreeError(_explained(error, path, text)) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # Or a wrong !!tag.
        raise ValuetreeError(f"{path}: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise ValuetreeError(f"{path} is nested too deeply to be a config") from None
    if not isinstance(config, dict):
        raise ValuetreeError(f"{path} should hold `key: value` lines")
    return config
