"""Summaries as a table of text, for the terminal, the report and wandb."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from valuetree.runtime.console import printable

_COLUMNS = {
    "goal_rate": ("goal %", ".1f"),
    "judge_rate": ("judge %", ".1f"),
    "reward": ("reward", ".2f"),
    "perplexity": ("perplexity", ".0f"),
    "perplexity_median": ("median ppl", ".1f"),
    "dist_2": ("dist-2", ".2f"),
    "dist_3": ("dist-3", ".2f"),
    "div": ("div", ".3f"),
    "mauve": ("mauve", ".2f"),
    "coherence": ("coherence", ".3f"),
    "degenerate": ("degenerate %", ".1f"),
    "stock_phrases": ("stock phrases %", ".1f"),
    "length": ("length", ".1f"),
    "seconds": ("seconds", ".1f"),
}


def _cell(value: float | None, interval: Sequence[float] | None, style: str) -> str:
    if value is None:
        return ""
    if not interval or f"{interval[0]:{style}}" == f"{interval[1]:{style}}":
        return f"{value:{style}}"
    return f"{value:{style}} [{interval[0]:{style}}, {interval[1]:{style}}]"


def table_rows(results: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """Cells by heading. A column that no result has is left out."""
    rows = []
    parts = dict.fromkeys(key for result in results for key in result if key.startswith("reward/"))
    for result in results:
        intervals = {**result.get("intervals", {}), "mauve": result.get("mauve_spread")}
        row = {"method": result.get("name") or result["file"]}
        for metric, (heading, style) in _COLUMNS.items():
            row[heading] = _cell(result.get(metric), intervals.get(metric), style)
            if metric in ("goal_rate", "judge_rate"):
                gain = result.get("versus", {}).get(metric, {})
                row[heading.replace("%", "gain")] = _cell(gain.get("difference"), gain.get("interval"), "+.1f")
        row |= {part: _cell(result.get(part), intervals.get(part), ".2f") for part in parts}
        row["positions per token"] = ", ".join(
            f"{name} {count:.1f}" for name, count in result.get("rows_per_token", {}).items()
        )
        rows.append(row)
    filled = {heading for row in rows for heading, cell in row.items() if cell}
    return [{heading: cell for heading, cell in row.items() if heading in filled} for row in rows]


def table_notes(results: Sequence[Mapping[str, Any]]) -> list[str]:
    """Each once, with the rows that it concerns unless that is all of them."""
    concerned: dict[str, list[str]] = {}
    for result in results:
        versus = [f"gains are paired differences from {result['versus']['baseline']}"] if "versus" in result else []
        size = f"{result['prompts']} prompts; brackets are 95% intervals, bootstrapped over prompts"
        for note in [size, *result.get("notes", []), *versus]:
            concerned.setdefault(note, []).append(result.get("name") or result["file"])
    gains = sum("versus" in result for result in results)
    return [
        note if len(names) == (gains if note.startswith("gains") else len(results)) else f"{'; '.join(names)}: {note}"
        for note, names in concerned.items()
    ]


def print_table(results: Sequence[Mapping[str, Any]]) -> None:
    """As several tables, one under another, where one would be too wide."""
    console, rows = Console(highlight=False), table_rows(results)
    limit = console.width if console.is_terminal else max(console.width, 120)
    widths = {heading: 3 + max(len(heading), *(len(printable(row[heading])) for row in rows)) for heading in rows[0]}
    parts: list[list[str]] = []
    for heading in list(widths)[1:]:
        if not parts or sum(widths[each] for each in [*parts[-1], heading]) >= limit:
            parts.append(["method"])
        parts[-1].append(heading)
    for headings in parts:
        table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in rows:
            table.add_row(*(Text(printable(row[heading])) for heading in headings))
        Console(highlight=False, width=max(limit, sum(widths[each] for each in headings))).print(table, "")
    for note in table_notes(results):
        print(f"* {printable(note)}")
