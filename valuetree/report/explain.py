"""The search behind each token, in a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from valuetree.runtime.console import printable
from valuetree.storage import upgrade

Tree = Mapping[str, Any]
"""One recorded choice. Its children are in the order of their priors."""
_LEAST_CHANCE_SHOWN = 0.02
_LEAST_PRIOR = 1e-9  # A stored prior may have been rounded to 0.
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


def as_shown(trees: Sequence[Tree], settings: Mapping[str, Any]) -> list[Tree]:
    """The recorded choices, with what explains each candidate's chance of being drawn."""
    return [
        _with_chances(tree, position, settings) if "visits" in tree else _centred(tree, settings)
        for position, tree in enumerate(map(upgrade.choice, trees))
    ]


def _with_chances(tree: Tree, position: int, settings: Mapping[str, Any]) -> Tree:
    """`mcts` stores only the visits."""
    temperature = settings["visit_temperature"]
    if settings["anneal"]:
        temperature *= 1 - position / settings["max_new_tokens"]
    children = tree["children"]
    most = max(children, key=lambda child: (child["visits"], -child["token"]))
    if temperature:
        weights = [(child["visits"] / most["visits"]) ** (1 / temperature) for child in children]
    else:
        weights = [child is most for child in children]
    pairs = zip(children, weights, strict=True)
    children = [child | {"chance": round(weight / sum(weights), 5)} for child, weight in pairs]
    return {**tree, "children": children, "visit_temperature": temperature}


def _centred(tree: Tree, settings: Mapping[str, Any]) -> Tree:
    """A term counts only up to a constant. Choose each so that, in turn, it keeps the total at 1.

    A token's terms then add up to the temperature times the log of chance / unsteered.
    """
    children = [child | {"terms": dict(child["terms"])} for child in tree["children"]]
    if "unsteered" not in children[0]:
        return tree
    temperature = settings.get("temperature", 1)
    logits = np.log([max(child["prior"], _LEAST_PRIOR) for child in children]) / temperature
    for name in children[0]["terms"]:
        added = np.array([child["terms"][name] for child in children]) / temperature
        added -= np.logaddexp.reduce(logits + added) - np.logaddexp.reduce(logits)
        logits += added
        for child, nats in zip(children, temperature * added, strict=True):
            child["terms"][name] = round(float(nats), 3)
    return {**tree, "children": children}


def explain(
    prompt: str, tokens: Sequence[int], trees: Sequence[Tree], settings: Mapping[str, Any]
) -> None:
    """Print, for each token, the text so far and the candidates that were weighed."""
    console = Console(highlight=False)
    text = prompt
    choices = zip(tokens, as_shown(trees, settings), strict=True)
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
    labels = {"goal_chance": "chance of the goal", "moved": "probability moved"}
    return [f"{label} {tree[key]:.0%}" for key, label in labels.items() if key in tree]


def _figures(child: Tree) -> dict[str, str]:
    """By their headings."""
    prior = {"prior": f"{child['prior']:.3f}"}
    if "visits" in child:
        return prior | {"visits": str(child["visits"]), "Q": f"{child['q']:+.2f}"}
    start = {"unsteered": f"{child['unsteered']:.0%}"} if "unsteered" in child else prior
    return start | {name: f"{nats:+.2f}" for name, nats in child["terms"].items()}


def _candidates(tree: Tree, chosen: Tree) -> Table:
    is_searched = "visits" in tree
    roles = {"chosen": chosen, "policy's favourite": tree["children"][0]}
    headings = ["token", *_figures(chosen), "chance", "", "expected next" if is_searched else ""]
    table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False)
    ranked = sorted(tree["children"], key=lambda each: (-each["chance"], -each.get("visits", 0)))
    for child in ranked:
        marks = ", ".join(mark for mark, holder in roles.items() if holder is child)
        matters = child["visits"] if is_searched else child["chance"] >= _LEAST_CHANCE_SHOWN
        if matters or marks:
            cells = [f'"{child["text"]}"', *_figures(child).values(), f"{child['chance']:.0%}"]
            texts = [Text(printable(cell)) for cell in [*cells, marks, expected_line(child)]]
            table.add_row(*texts, style="bold" if child is chosen else None)
    return table
