"""`valuetree ab-sheet`: a blind sheet of paired texts, and the key that says whose each is."""

import csv
import io
import json
from collections import Counter
from pathlib import Path
from random import Random
from typing import Any

from valuetree.commands import Values
from valuetree.errors import ValuetreeError
from valuetree.runtime.console import printable_lines, say
from valuetree.runtime.files import refuse_existing, write_together
from valuetree.runtime.settings import Count, Settings, show_settings
from valuetree.storage.generations import (
    KINDS_BESIDE,
    Generation,
    GenerationFile,
    beside,
    read_generations,
)
from valuetree.storage.upgrade import RESULTS_FORMAT

_EXCEL_UTF8_MARK = "\ufeff"
_CONSONANTS = "bcdfghjklmnpqrstvwxz"  # No spreadsheet reads them as a number or a month.


class SheetSettings(Settings):
    """Write a blind, shuffled A/B sheet of two generation files, for people to judge."""

    output: str
    """The CSV sheet to write, which goes to the raters."""
    key: str
    """The file to write that says which side is which. Keep it from the raters."""
    limit: Count | None = None
    """Write only this many pairs."""
    seed: int | None = None
    """Fixes the shuffle. By default it is unpredictable."""
    overwrite: bool = False
    """Replace an earlier sheet and key instead of refusing."""


def main(config: Values, flags: Values) -> None:
    """Pair the files' samples, once it is sure that the sheet and the key will replace no input."""
    inputs = [Path(flags.pop("first")), Path(flags.pop("second"))]
    settings = SheetSettings.parse(flags)
    outputs = [Path(settings.output), Path(settings.key)]
    if len({path.resolve() for path in [*inputs, *outputs]}) < 4:
        raise ValuetreeError(
            "the two generation files, --output and --key must be four different files"
        )
    stored = {beside(path, kind).resolve(): path for path in inputs for kind in KINDS_BESIDE}
    for path in outputs:
        if path.resolve() in stored:
            raise ValuetreeError(f"{path} belongs to {stored[path.resolve()]}: choose another file")
    refuse_existing(outputs, settings.overwrite)
    first, second = (read_generations(path) for path in inputs)
    theirs = _by_prompt(second)
    pairs = [(row, theirs[place]) for place, row in _by_prompt(first).items() if place in theirs]
    if not pairs:
        raise ValuetreeError(f"{first.name} and {second.name} have no prompt in common")
    show_settings(settings)
    sheet, answers = _blinded(pairs, settings)
    key = {"format_version": RESULTS_FORMAT, "first": first.name, "second": second.name}
    key_text = json.dumps(key | {"pairs": answers}, indent=1) + "\n"
    write_together({outputs[0]: [_EXCEL_UTF8_MARK, sheet], outputs[1]: [key_text]})
    say(f"wrote {len(answers)} pairs to {settings.output}; keep {settings.key} from the raters")


def _by_prompt(generations: GenerationFile) -> dict[tuple[str, int], Generation]:
    """By the prompt's text and the sample's number."""
    seen: Counter[str] = Counter()
    rows = {}
    for row in generations.rows:
        rows[row.prompt.text, seen[row.prompt.text]] = row
        seen[row.prompt.text] += 1
    return rows


def _blinded(
    pairs: list[tuple[Generation, Generation]], settings: SheetSettings
) -> tuple[str, dict[str, Any]]:
    """The sheet's text, and what the key says of each of its rows."""
    rng = Random(settings.seed)
    count = min(settings.limit or len(pairs), len(pairs))
    pairs = rng.sample(pairs, count)
    sides = rng.sample("ab" * (count // 2 + 1), count)  # Balanced, since raters favour a side.
    # The ids tie a sheet to its key. They depend on the texts, so that one seed does not give two
    # different sheets the same ids.
    texts = [(first.completion, second.completion) for first, second in pairs]
    batch = "".join(Random(f"{rng.random()} {texts!a}").choices(_CONSONANTS, k=4))

    sheet = io.StringIO()
    writer = csv.writer(sheet)
    writer.writerow(["id", "prompt", "a", "b", "choice"])
    answers = {}
    for number, ((first, second), side) in enumerate(zip(pairs, sides, strict=True), 1):
        name = f"{batch}_{number}"
        left, right = (first, second) if side == "a" else (second, first)
        shown = [first.prompt.text, left.completion, right.completion]
        writer.writerow([name, *map(_cell, shown), ""])
        answers[name] = {"first_is": side, "prompt": first.group}
    return sheet.getvalue(), answers


def _cell(text: str) -> str:
    """In quotation marks, which no spreadsheet takes for the start of a formula or a number."""
    return f"“{printable_lines(text)}”"
