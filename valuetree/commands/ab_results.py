"""`valuetree ab-results`: raters' choices, read back into rates for the first file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from valuetree.commands import Values
from valuetree.data.columns import by_plain_name
from valuetree.data.records import read_records
from valuetree.errors import ValuetreeError
from valuetree.metrics.intervals import mean_with_interval
from valuetree.runtime.console import printable
from valuetree.runtime.files import read_json
from valuetree.storage import upgrade

_TIES = ("tie", "t", "equal", "same")


def main(config: Values, flags: Values) -> None:
    """Print the win, tie and loss rates, with intervals bootstrapped over prompts."""
    path = Path(flags["key"])
    key = read_json(path)
    upgrade.format_of(key, upgrade.RESULTS_FORMAT, path)
    if "pairs" not in key:
        raise ValuetreeError(f"{path} is not a key that ab-sheet wrote")
    rows = [row for sheet in flags["sheets"] for row in _read_sheet(sheet, key["pairs"], path)]
    judged = [(prompt, outcome) for prompt, outcome in rows if outcome]
    if not judged:
        raise ValuetreeError("no choice has been filled in: write A, B or tie in that column")
    prompts, outcomes = zip(*judged, strict=True)
    counts = {"judged": len(judged), "blank": len(rows) - len(judged)}
    rates = {}
    intervals = {}
    for outcome in ("win", "tie", "loss"):
        hits = [100.0 * (each == outcome) for each in outcomes]
        rates[outcome], intervals[outcome] = mean_with_interval(hits, prompts)
    if flags["json"]:
        names = {"first": key["first"], "second": key["second"]}
        print(json.dumps({**names, **counts, "intervals": intervals, **rates}, indent=1))
        return
    sides = printable(f"{key['first']} against {key['second']}")
    print(f"{sides}: {counts['judged']} judged, {counts['blank']} blank")
    for outcome, bounds in intervals.items():
        interval = f"  [{bounds[0]:.1f}, {bounds[1]:.1f}]" if bounds else ""
        print(f"{outcome:>5} {rates[outcome]:5.1f}%{interval}")


def _read_sheet(sheet: str, pairs: dict[str, Any], key: Path) -> Iterator[tuple[int, str | None]]:
    """Each row's prompt, and win, tie or loss for the first file, or None if it was left blank."""
    seen = set()
    for where, record in read_records(sheet, ["choice"], lossy=True):
        fields = by_plain_name(record)
        name, choice = (str(fields.get(each, "")).strip().lower() for each in ("id", "choice"))
        if name in seen:
            raise ValuetreeError(f"{where}: the id {name!r} is there twice")
        if name not in pairs:
            raise ValuetreeError(f"{where}: the id {name!r} is not in {key}")
        seen.add(name)
        outcomes = {"": None, "a": "loss", "b": "loss", pairs[name]["first_is"]: "win"}
        if choice not in (*outcomes, *_TIES):
            raise ValuetreeError(f"{where}: the choice {choice!r} should be A, B or tie")
        yield pairs[name]["prompt"], outcomes.get(choice, "tie")
