"""The search behind each token, in a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from valuetree.runtime.console import printable


def expected_line(node: Mapping[str, Any]) -> str:
    """What search expected to follow: the most visited child, again and again."""
    text = ""
    while node["children"]:
        node = max(node["children"], key=lambda child: (child["visits"], child["q"]))
        text += node["text"]
    return text


def explain(prompt: str, tokens: Sequence[int], trees: Sequence[Mapping[str, Any]]) -> None:
    console, text = Console(highlight=False), prompt
    for position, (token, tree) in enumerate(zip(tokens, trees, strict=True), 1):
        chosen = next(child for child in tree["children"] if child["token"] == token)
        table = Table("token", "prior", "visits", "Q", "", "expected next", box=box.SIMPLE_HEAD, show_edge=False)
        visited = [child for child in tree["children"] if child["visits"]]
        for child in sorted(visited, key=lambda child: -child["visits"]):
            marks = ["chosen"] * (child is chosen) + ["policy's favourite"] * (child is tree["children"][0])
            cells = [f'"{child["text"]}"', f"{child['prior']:.3f}", str(child["visits"]), f"{child['q']:+.2f}"]
            cells += [", ".join(marks), expected_line(child)]
            table.add_row(*(Text(printable(cell)) for cell in cells), style="bold" if child is chosen else None)
        console.print(
            Text.assemble((f"{position}. ", "dim"), printable(text[-200:]), (printable(chosen["text"]), "reverse"))
        )
        console.print(
            table,
            Text(f" value {tree['value']:+.2f}; {len(tree['children']) - len(visited)} more never visited\n", "dim"),
        )
        text += chosen["text"]
