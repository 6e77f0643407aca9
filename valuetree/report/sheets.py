"""Blind A/B sheets for people to judge, and their verdicts read back."""

import csv
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Any

from valuetree.data.records import plain_name, read_records
from valuetree.errors import ValuetreeError
from valuetree.metrics.intervals import mean_with_interval
from valuetree.runtime.console import printable
from valuetree.runtime.files import check_format, read_json, refuse_existing, write_atomically, write_json
from valuetree.runtime.settings import Count, Settings
from valuetree.storage.generations import FORMAT_VERSION, GenerationFile, Row

_CHOICES = {"a": "a", "b": "b", "tie": "tie", "t": "tie", "equal": "tie", "same": "tie"}
_OUTCOMES = ("win", "tie", "loss")


class SheetSettings(Settings):
    """Export a blind, shuffled A/B sheet of two generation files, for people to judge."""

    output: str
    """The CSV sheet, for the raters."""
    key: str
    """The file that says which side is which. Keep it from the raters."""
    limit: Count | None = None
    """Export only this many pairs."""
    seed: int | None = None
    """Fixes the shuffle. By default it is unpredictable."""
    overwrite: bool = False
    """Replace earlier results instead of refusing."""


def _cell(text: str) -> str:
    """In quotation marks, which no spreadsheet takes for the start of a formula, a number or a date."""
    return "“" + "\n".join(map(printable, text.split("\n"))) + "”"


def _by_prompt(generations: GenerationFile) -> dict[tuple[str, int], Row]:
    seen: Counter[str] = Counter()
    rows = {}
    for row in generations.rows:
        rows[row.prompt.text, seen[row.prompt.text]] = row
        seen[row.prompt.text] += 1
    return rows


def write_sheet(first: GenerationFile, second: GenerationFile, settings: SheetSettings) -> int:
    """Pairs the files' samples of each prompt, and returns how many pairs it wrote."""
    sheet, key = Path(settings.output), Path(settings.key)
    if len({path.resolve() for path in (sheet, key, Path(first.name), Path(second.name))}) < 4:
        raise ValuetreeError("the two generation files, --output and --key must be four different files")
    refuse_existing([sheet, key], settings.overwrite)
    ours, theirs = _by_prompt(first), _by_prompt(second)
    shared, rng = [place for place in ours if place in theirs], Random(settings.seed)
    if not shared:
        raise ValuetreeError(f"{first.name} and {second.name} have no prompt in common")
    shared = rng.sample(shared, min(settings.limit or len(shared), len(shared)))
    sides = rng.sample("ab" * (len(shared) // 2 + 1), len(shared))  # Balanced, since raters favour a side.
    text, pairs = io.StringIO(), {}
    writer = csv.writer(text)
    writer.writerow(["id", "prompt", "a", "b", "choice"])
    batch = "".join(rng.choices("bcdfghjklmnpqrstvwxz", k=4))  # Ties the sheet to its key, and reads as no number.
    for number, (place, side) in enumerate(zip(shared, sides, strict=True), 1):
        shown = [ours[place], theirs[place]][:: 1 if side == "a" else -1]
        writer.writerow([f"{batch}_{number}", _cell(place[0]), *(_cell(row.completion) for row in shown), ""])
        pairs[f"{batch}_{number}"] = {"first_is": side, "prompt": ours[place].group}
    write_json(key, {"format_version": FORMAT_VERSION, "first": first.name, "second": second.name, "pairs": pairs})
    write_atomically(sheet, [text.getvalue()], encoding="utf-8-sig")  # Excel needs the mark to see UTF-8.
    return len(pairs)


def read_sheets(sheets: Sequence[Path], key_path: Path) -> dict[str, Any]:
    """Rates for the first file against the second, over all raters' sheets."""
    key = read_json(key_path)
    check_format(key, FORMAT_VERSION, key_path)
    if "pairs" not in key:
        raise ValuetreeError(f"{key_path} is not a key that ab-sheet wrote")
    verdicts, blank = [], 0
    for sheet in sheets:
        seen = set()
        for where, record in read_records(str(sheet), ["choice"], lossy=True):
            fields = {plain_name(name): str(value).strip().lower() for name, value in record.items()}
            name, choice = fields.get("id", ""), fields.get("choice", "")
            if name not in key["pairs"] or name in seen:
                raise ValuetreeError(
                    f"{where}: the id {name!r} is {'there twice' if name in seen else f'not in {key_path}'}"
                )
            if choice and choice not in _CHOICES:
                raise ValuetreeError(f"{where}: the choice {choice!r} should be A, B or tie")
            seen.add(name)
            pair, blank = key["pairs"][name], blank + (not choice)
            if choice:
                verdicts.append((pair["prompt"], {"tie": "tie", pair["first_is"]: "win"}.get(_CHOICES[choice], "loss")))
    if not verdicts:
        raise ValuetreeError("no choice has been filled in: write A, B or tie in that column")
    result = {"first": key["first"], "second": key["second"], "judged": len(verdicts), "blank": blank, "intervals": {}}
    for outcome in _OUTCOMES:
        hits = [100.0 * (verdict == outcome) for _, verdict in verdicts]
        result[outcome], result["intervals"][outcome] = mean_with_interval(hits, [prompt for prompt, _ in verdicts])
    return result


def print_verdict(verdict: Mapping[str, Any]) -> None:
    print(printable("{first} against {second}: {judged} judged, {blank} blank".format_map(verdict)))
    for outcome in _OUTCOMES:
        bounds = verdict["intervals"][outcome]
        print(f"{outcome:>5} {verdict[outcome]:5.1f}%" + ("  [{:.1f}, {:.1f}]".format(*bounds) if bounds else ""))
