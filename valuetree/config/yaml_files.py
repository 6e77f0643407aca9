"""Reading a config file as its writer meant it, where YAML would read it otherwise in silence."""

import re
from pathlib import Path
from typing import Any

import yaml

from valuetree.data.text import read_lines
from valuetree.errors import ValuetreeError
from valuetree.runtime.console import warn

_TAG = "tag:yaml.org,2002:"
_FREE_TEXT = ("stop", "block_end", "answer", "system", "prompt", "exclude")
_MAY_HOLD_LINE_BREAKS = ("stop", "block_end")
_ROW_NAMES = ("name", "baseline")

_CAUSES = {
    r"^ *\t": "indent with spaces, not tabs",
    r"^ *\xa0|:\xa0|\xa0:": "replace the no-break space with a plain one",
    r"^```": "remove the Markdown fence",
}


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, path: Path) -> None:
        super().__init__(text)
        self._text = text
        self._path = path

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode) and node.tag in (f"{_TAG}int", f"{_TAG}float"):
            if ":" in node.value:  # YAML would read 1:30 as 90.
                return node.value
            if re.fullmatch(r"[-+]?0\d+", node.value):  # And 010 as 8.
                return int(node.value)
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError) as error:  # Such as an impossible date.
            raise _problem(f"quote this value ({error})", node) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        entries: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in entries:  # YAML would let the last one win.
                    raise _problem(f"{key.value} is set twice", key)
                entries[key.value] = value
        mapping = super().construct_mapping(node, deep)
        is_row_or_table = "method" in mapping or "methods" in mapping
        for name, value in entries.items():
            is_scalar = isinstance(value, yaml.ScalarNode)
            if name in _ROW_NAMES and is_row_or_table and is_scalar and mapping[name] is not None:
                mapping[name] = value.value  # A row may be named `off` or `1.10`.
            if name in _FREE_TEXT:
                self._warn_of_misread_text(name, value)
        return mapping

    def _warn_of_misread_text(self, name: str, node: yaml.Node) -> None:
        """These are valid YAML, and may be meant, so they keep their meaning."""
        for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            doubt = self._doubt(name, item) if isinstance(item, yaml.ScalarNode) else None
            if doubt:
                where = f"{self._path}, line {item.start_mark.line + 1}"
                warn(f'{where}: {name} {doubt}; to avoid that, put the text in "straight quotes"')

    def _doubt(self, name: str, node: yaml.ScalarNode) -> str | None:
        is_unquoted = node.style is None
        rest_of_line = self._text[node.end_mark.index :].partition("\n")[0].strip()
        # People put a space after the # of a comment, but not in "#1" or "###".
        comment = r"#\S" if node.value else "#"
        if is_unquoted and re.match(comment, rest_of_line):
            return "ends at the #, which starts a comment"
        if is_unquoted and re.fullmatch("[“„‘].*[”“’]", node.value):
            return "includes its curly quotation marks"
        if name in _MAY_HOLD_LINE_BREAKS and node.style != '"' and r"\n" in node.value:
            return "holds a backslash and an n, not a line break"
        return None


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
        config = _Loader(text, path).get_single_data() or {}
    except yaml.MarkedYAMLError as error:
        raise ValuetreeError(_explained(error, path, text)) from None
    except yaml.YAMLError as error:
        raise ValuetreeError(f"{path}: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise ValuetreeError(f"{path} is nested too deeply to be a config") from None
    if not isinstance(config, dict):
        raise ValuetreeError(f"{path} should hold `key: value` lines")
    return config
