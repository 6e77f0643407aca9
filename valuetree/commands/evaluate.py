"""`valuetree evaluate`: score generation files, and print a table of them."""

import json
from pathlib import Path
from typing import Any

from valuetree.commands import Values
from valuetree.config.commands import EvaluateSettings
from valuetree.config.layers import layered, values_for
from valuetree.metrics.settings import check_judge
from valuetree.report.terminal import print_results
from valuetree.rewards.parsing import parse_spec
from valuetree.runtime.settings import show_settings
from valuetree.storage.generations import GenerationFile, read_generations


def main(config: Values, flags: Values) -> None:
    """Read all the files first, so that a fault in the last is not found after scoring the rest."""
    paths = map(Path, flags.pop("files"))
    settings = EvaluateSettings.parse(layered(values_for("evaluate", config), flags))
    reward, judge = settings.scoring.reward, settings.scoring.judge
    if reward:
        parse_spec(reward)
    check_judge(judge)
    files = [read_generations(path, settings.limit, settings.columns) for path in paths]
    show_settings(settings)

    from valuetree.metrics.evaluator import Evaluator

    evaluate = Evaluator(settings.scoring).evaluate
    results = [evaluate(file, reward, judge, _grader(file, files)).summary for file in files]
    if settings.as_json:
        print(json.dumps(results, indent=1))
    else:
        print_results(results, settings.table.format or "text", [file.rows[0] for file in files])


def _grader(file: GenerationFile, files: list[GenerationFile]) -> dict[str, Any]:
    """Files that start with the same prompt share the reward of the first that stores one."""
    alike = (each.meta for each in files if each.rows[0].prompt.text == file.rows[0].prompt.text)
    return next((meta for meta in alike if meta.get("reward")), {})
