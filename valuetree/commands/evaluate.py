"""`valuetree evaluate`: score generation files, and print a table of them."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from valuetree.commands import Values
from valuetree.config.commands import EvaluateSettings
from valuetree.config.layers import layered, values_for
from valuetree.metrics.settings import check_judge
from valuetree.report.terminal import print_results
from valuetree.rewards.parsing import parse_spec
from valuetree.runtime.settings import show_settings
from valuetree.storage.generations import GenerationFile, read_generations


class Checked(NamedTuple):
    """Valid settings, and the rows of every file."""

    settings: EvaluateSettings
    files: list[GenerationFile]


def check(config: Values, flags: Values) -> Checked:
    """Read all the files first, so that a fault in the last is not found after scoring the rest."""
    given = {name: value for name, value in flags.items() if name != "files"}
    settings = EvaluateSettings.parse(layered(values_for("evaluate", config), given))
    if settings.scoring.reward:
        parse_spec(settings.scoring.reward)
    if settings.scoring.judge:
        check_judge(settings.scoring.judge)
    paths = map(Path, flags["files"])
    files = [read_generations(path, settings.limit, settings.columns) for path in paths]
    return Checked(settings, files)


def run(checked: Checked) -> None:
    """Score each file, and print the table or its JSON."""
    from valuetree.metrics.evaluator import Evaluator

    settings, files = checked
    show_settings(settings)
    scoring = settings.scoring
    evaluator = Evaluator(scoring)
    results = [
        evaluator.evaluate(each, scoring.reward, scoring.judge, _grader(each, files)).summary
        for each in files
    ]
    if settings.as_json:
        print(json.dumps(results, indent=1))
    else:
        print_results(results, settings.table.format or "text", [each.rows[0] for each in files])


def _grader(file: GenerationFile, files: list[GenerationFile]) -> dict[str, Any]:
    """Files that start with the same prompt share the reward of the first that stores one."""
    alike = (each.meta for each in files if each.rows[0].prompt.text == file.rows[0].prompt.text)
    return next((meta for meta in alike if meta.get("reward")), {})
