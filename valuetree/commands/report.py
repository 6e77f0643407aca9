"""`valuetree report`."""

from pathlib import Path

from valuetree.commands import Values
from valuetree.runtime.console import printable


def check(config: Values, flags: Values) -> tuple[Values, Values]:
    return config, flags


def run(checked: tuple[Values, Values]) -> None:
    config, flags = checked
    from valuetree.report.page import write_report

    print(printable(str(write_report(Path(flags["dir"])))))


