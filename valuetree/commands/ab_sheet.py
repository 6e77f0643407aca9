"""`valuetree ab-sheet`."""

from pathlib import Path

from valuetree.commands import Values
from valuetree.report.sheets import SheetSettings, write_sheet
from valuetree.runtime.console import say
from valuetree.storage.generations import read_generations


def check(config: Values, flags: Values) -> tuple[Values, Values]:
    return config, flags


def run(checked: tuple[Values, Values]) -> None:
    config, flags = checked
    first, second = (read_generations(Path(flags.pop(name))) for name in ("first", "second"))
    settings = SheetSettings.parse(flags)
    count = write_sheet(first, second, settings)
    say(f"wrote {count} pairs to {settings.output}; keep {settings.key} from the raters")


