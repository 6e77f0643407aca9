"""`valuetree report`: one HTML page from whatever lies under a folder."""

from pathlib import Path

from valuetree.commands import Values
from valuetree.report.page import write_report
from valuetree.runtime.console import printable


def main(config: Values, flags: Values) -> None:
    """Write the page and print its path."""
    print(printable(str(write_report(Path(flags["dir"])))))
