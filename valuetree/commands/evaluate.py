"""`valuetree evaluate`."""

import json
from pathlib import Path

from valuetree.commands import Values
from valuetree.config.evaluate import EvaluateSettings
from valuetree.config.layers import layered, values_for
from valuetree.report.table import print_table
from valuetree.storage.generations import read_generations


def check(config: Values, flags: Values) -> tuple[Values, Values]:
    return config, flags


def run(checked: tuple[Values, Values]) -> None:
    config, flags = checked
    paths = flags.pop("files")
    settings = EvaluateSettings.parse(layered(values_for("evaluate", config), flags))
    files = [read_generations(Path(path), settings.limit, settings) for path in paths]

    from valuetree.metrics.evaluator import Evaluator

    evaluator = Evaluator(settings)
    results = [evaluator.evaluate(each, settings.reward, settings.judge).summary for each in files]
    if settings.as_json:
        print(json.dumps(results, indent=1))
    else:
        print_table(results, settings.format)


