"""`valuetree ab-results`: raters' choices, read back into rates for the first file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from valuetree.commands import Values
from valuetree.data.records import plain_name, read_records
from valuetree.errors import ValuetreeError
from valuetree.metrics.intervals import mean_with_interval
from valuetree.runtime.console import printable
from valuetree.runtime.files import read_json
from valuetree.storage import upgrade

_CHOICES = {"a": "a", "b": "b", "tie": "tie", "t": "tie", "equal": "tie", "same": "tie"}
_OUTCOMES = ("win", "tie", "loss")


class Verdict(NamedTuple):
    """One row of a sheet."""

    prompt: int
    outcome: str | None
    """win, tie or loss for the first file, or None if the row was left blank."""


class Judging(NamedTuple):
    """All the raters' verdicts on two files."""

    first: str
    second: str
    verdicts: list[Verdict]
    as_json: bool


def check(config: Values, flags: Values) -> Judging:
    """Read the sheets against their key."""
    key_path = Path(flags["key"])
    key = read_json(key_path)
    upgrade.format_of(key, upgrade.RESULTS_FORMAT, key_path)
    if "pairs" not in key:
        raise ValuetreeError(f"{key_path} is not a key that ab-sheet wrote")
    verdicts: list[Verdict] = []
    for sheet in flags["sheets"]:
        verdicts += _read_sheet(sheet, key["pairs"], key_path)
    if not any(verdict.outcome for verdict in verdicts):
        raise ValuetreeError("no choice has been filled in: write A, B or tie in that column")
    return Judging(key["first"], key["second"], verdicts, flags["json"])


def _read_sheet(sheet: str, pairs: dict[str, Any], key_path: Path) -> Iterator[Verdict]:
    seen = set()
    for where, record in read_records(sheet, ["choice"], lossy=True):
        fields = {plain_name(name): str(value).strip().lower() for name, value in record.items()}
        name = fields.get("id", "")
        choice = fields.get("choice", "")
        if name in seen:
            raise ValuetreeError(f"{where}: the id {name!r} is there twice")
        if name not in pairs:
            raise ValuetreeError(f"{where}: the id {name!r} is not in {key_path}")
        if choice and choice not in _CHOICES:
            raise ValuetreeError(f"{where}: the choice {choice!r} should be A, B or tie")
        seen.add(name)
        outcomes = {"tie": "tie", pairs[name]["first_is"]: "win"}
        outcome = outcomes.get(_CHOICES[choice], "loss") if choice else None
        yield Verdict(pairs[name]["prompt"], outcome)


def run(judging: Judging) -> None:
    """Print the win, tie and loss rates, with intervals bootstrapped over prompts."""
    judged = [verdict for verdict in judging.verdicts if verdict.outcome]
    blank = len(judging.verdicts) - len(judged)
    prompts = [verdict.prompt for verdict in judged]
    rates = {}
    intervals = {}
    for outcome in _OUTCOMES:
        hits = [100.0 * (verdict.outcome == outcome) for verdict in judged]
        rates[outcome], intervals[outcome] = mean_with_interval(hits, prompts)
    if judging.as_json:
        counts = {"judged": len(judged), "blank": blank}
        names = {"first": judging.first, "second": judging.second}
        print(json.dumps({**names, **counts, "intervals": intervals, **rates}, indent=1))
        return
    sides = printable(f"{judging.first} against {judging.second}")
    print(f"{sides}: {len(judged)} judged, {blank} blank")
    for outcome, bounds in intervals.items():
        interval = f"  [{bounds[0]:.1f}, {bounds[1]:.1f}]" if bounds else ""
        print(f"{outcome:>5} {rates[outcome]:5.1f}%{interval}")
