"""The search behind each token, in a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from valuetree.runtime.console import printable

Tree = Mapping[str, Any]


def expected_line(node: Mapping[str, Any]) -> str:
    """What search expected to follow: the most visited child, again and again."""
    text = ""
    while node["children"]:
        node = max(node["children"], key=lambda child: (child["visits"], child["q"]))
        text += node["text"]
    return text


def with_chances(trees: Sequence[Tree], settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The trees, with each first token's chance of being drawn. `mcts` stores only the visits that give it."""
    made = []
    for depth, tree in enumerate(trees):
        children = tree["children"]
        if "chance" not in children[0]:
            heat = settings["visit_temperature"] * (1 - depth / settings["max_new_tokens"] if settings["anneal"] else 1)
            most = max(children, key=lambda child: (child["visits"], -child["token"]))
            weights = [(each["visits"] / most["visits"]) ** (1 / heat) if heat else each is most for each in children]
            chances = (round(weight / sum(weights), 5) for weight in weights)
            children = [child | {"chance": chance} for child, chance in zip(children, chances, strict=True)]
        made.append({**tree, "children": children})
    return made


def explain(prompt: str, tokens: Sequence[int], trees: Sequence[Tree], settings: Mapping[str, Any]) -> None:
    console, text = Console(highlight=False), prompt
    for position, (token, tree) in enumerate(zip(tokens, with_chances(trees, settings), strict=True), 1):
        chosen, searched = next(child for child in tree["children"] if child["token"] == token), "visits" in tree
        own = ("visits", "Q", "chance", "", "expected next") if searched else ("advantage", "chance", "")
        table = Table("token", "prior", *own, box=box.SIMPLE_HEAD, show_edge=False)
        favourite = tree["children"][0]
        shown = [
            each
            for each in tree["children"]
            if each.get("visits", each["chance"] >= 0.02) or each in (chosen, favourite)
        ]
        for child in sorted(shown, key=lambda child: (-child["chance"], -child.get("visits", 0))):
            marks = ["chosen"] * (child is chosen) + ["policy's favourite"] * (child is favourite)
            cells = [f'"{child["text"]}"', f"{child['prior']:.3f}"]
            cells += [str(child["visits"]), f"{child['q']:+.2f}"] if searched else [f"{child['advantage']:+.2f}"]
            cells += [f"{child['chance']:.0%}", ", ".join(marks), *[expected_line(child)] * searched]
            table.add_row(*(Text(printable(cell)) for cell in cells), style="bold" if child is chosen else None)
        context = (f"{position}. ", "dim"), printable(text[-200:]), (printable(chosen["text"]), "reverse")
        rest = f"{len(tree['children']) - len(shown)} more {'never visited' if searched else 'under 2%'}"
        console.print(Text.assemble(*context))
        console.print(table, Text(f" value {tree['value']:+.2f}; {rest}\n", "dim"))
        text += chosen["text"]
