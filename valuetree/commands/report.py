"""`valuetree report`: one HTML page from whatever lies under a folder."""

from pathlib import Path

from valuetree.commands import Values
from valuetree.runtime.console import printable


def check(config: Values, flags: Values) -> Path:
    """The folder to report on."""
    return Path(flags["dir"])


def run(folder: Path) -> None:
    """Write the page and print its path."""
    from valuetree.report.page import write_report

    print(printable(str(write_report(folder))))
