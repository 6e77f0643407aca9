"""The search behind each token, in a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from valuetree.runtime.console import printable

Tree = Mapping[str, Any]
"""One recorded choice. Its children are in the order of their priors."""
_LEAST_CHANCE_SHOWN = 0.02
_CONTEXT_CHARACTERS = 200


def expected_line(node: Tree) -> str:
    """What search expected to follow: the most visited child, again and again."""
    text = ""
    while node["children"]:
        node = max(node["children"], key=lambda child: (child["visits"], child["q"]))
        text += node["text"]
    return text


def chosen_child(tree: Tree, token: int) -> Tree:
    """The child for the token that was written."""
    return next(child for child in tree["children"] if child["token"] == token)


def with_chances(trees: Sequence[Tree], settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The trees, with each child's chance of being drawn. `mcts` stores only the visits."""
    made = []
    for position, tree in enumerate(trees):
        children = tree["children"]
        if "chance" in children[0]:
            made.append(dict(tree))
            continue
        temperature = settings["visit_temperature"]
        if settings["anneal"]:
            temperature *= 1 - position / settings["max_new_tokens"]
        pairs = zip(children, _chances(children, temperature), strict=True)
        children = [child | {"chance": chance} for child, chance in pairs]
        made.append({**tree, "children": children, "visit_temperature": temperature})
    return made


def _chances(children: Sequence[Tree], temperature: float) -> list[float]:
    most = max(children, key=lambda child: (child["visits"], -child["token"]))
    if not temperature:
        return [float(child is most) for child in children]
    weights = [(child["visits"] / most["visits"]) ** (1 / temperature) for child in children]
    return [round(weight / sum(weights), 5) for weight in weights]


def explain(
    prompt: str, tokens: Sequence[int], trees: Sequence[Tree], settings: Mapping[str, Any]
) -> None:
    """Print, for each token, the text so far and the candidates that were weighed."""
    console = Console(highlight=False)
    text = prompt
    choices = zip(tokens, with_chances(trees, settings), strict=True)
    for position, (token, tree) in enumerate(choices, 1):
        chosen = chosen_child(tree, token)
        context = Text.assemble(
            (f"{position}. ", "dim"),
            printable(text[-_CONTEXT_CHARACTERS:]),
            (printable(chosen["text"]), "reverse"),
        )
        table = _candidates(tree, chosen)
        hidden = len(tree["children"]) - table.row_count
        reason = "never visited" if "visits" in tree else f"under {_LEAST_CHANCE_SHOWN:.0%}"
        console.print(context)
        footer = [f"value {tree['value']:+.2f}", *_steering(tree), f"{hidden} more {reason}"]
        console.print(table, Text(f" {'; '.join(footer)}\n", "dim"))
        text += chosen["text"]


def _steering(tree: Tree) -> list[str]:
    """Of `guided`. Earlier releases did not record these."""
    labels = {"goal_chance": "chance of the goal", "moved": "probability moved"}
    return [f"{label} {tree[key]:.0%}" for key, label in labels.items() if key in tree]


def _candidates(tree: Tree, chosen: Tree) -> Table:
    is_searched = "visits" in tree
    favourite = tree["children"][0]
    if is_searched:
        headings = ["token", "prior", "visits", "Q", "chance", "", "expected next"]
    else:
        headings = ["token", "prior", "advantage", "chance", ""]
    table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False)
    ranked = sorted(tree["children"], key=lambda each: (-each["chance"], -each.get("visits", 0)))
    for child in ranked:
        roles = {"chosen": chosen, "policy's favourite": favourite}
        marks = ", ".join(mark for mark, holder in roles.items() if holder is child)
        matters = child["visits"] if is_searched else child["chance"] >= _LEAST_CHANCE_SHOWN
        if not matters and not marks:
            continue
        chance = f"{child['chance']:.0%}"
        cells = [f'"{child["text"]}"', f"{child['prior']:.3f}"]
        if is_searched:
            cells += [str(child["visits"]), f"{child['q']:+.2f}", chance, marks]
            cells.append(expected_line(child))
        else:
            cells += [f"{child['advantage']:+.2f}", chance, marks]
        style = "bold" if child is chosen else None
        table.add_row(*(Text(printable(cell)) for cell in cells), style=style)
    return table
