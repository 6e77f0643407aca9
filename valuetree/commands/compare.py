"""`valuetree compare`."""

from pathlib import Path

from valuetree.commands import Values
from valuetree.config.layers import values_for
from valuetree.config.sweeps import Comparison, plan_comparison
from valuetree.report.table import print_table
from valuetree.runtime.console import is_main, say
from valuetree.workflows.preflight import check_results_folder, read_rows


def check(config: Values, flags: Values) -> tuple[Values, Values]:
    return config, flags


def run(checked: tuple[Values, Values]) -> None:
    config, flags = checked
    run_comparison(plan_comparison(values_for("compare", config), flags))


def run_comparison(comparison: Comparison) -> None:
    check_results_folder(Path(comparison.settings.output_dir))
    comparison, prompts = read_rows(comparison)
    say(f"comparing {', '.join(entry.name for entry in comparison.entries)}")

    from valuetree.workflows.comparing import compare

    results = compare(comparison, prompts)
    if is_main():
        print_table(results, comparison.settings.format)


