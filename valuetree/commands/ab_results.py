"""`valuetree ab-results`."""

import json
from pathlib import Path

from valuetree.commands import Values
from valuetree.report.sheets import print_verdict, read_sheets


def check(config: Values, flags: Values) -> tuple[Values, Values]:
    return config, flags


def run(checked: tuple[Values, Values]) -> None:
    config, flags = checked
    verdict = read_sheets([Path(path) for path in flags["sheets"]], Path(flags["key"]))
    if flags["json"]:
        print(json.dumps(verdict, indent=1))
    else:
        print_verdict(verdict)


