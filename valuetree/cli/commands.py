"""The table of commands."""

from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

from valuetree.commands import (
    ab_results,
    ab_sheet,
    check_method,
    compare,
    decode,
    evaluate,
    export,
    fit_critic,
    prompts,
    report,
    run,
    train,
)
from valuetree.config.evaluate import EvaluateSettings
from valuetree.config.export import ExportSettings
from valuetree.config.prompts import PromptsSettings
from valuetree.config.run import RunSettings
from valuetree.config.settings import CompareSettings, DecodeSettings
from valuetree.metrics.settings import Scoring
from valuetree.report.sheets import SheetSettings
from valuetree.runtime.settings import Settings
from valuetree.train.settings import CriticSettings, PpoSettings


class Command(NamedTuple):
    module: ModuleType
    settings: Sequence[type[Settings]] = ()
    summary: str = ""


COMMANDS = {
    "train": Command(train, [PpoSettings]),
    "fit-critic": Command(fit_critic, [CriticSettings]),
    "decode": Command(decode, [DecodeSettings]),
    "evaluate": Command(evaluate, [EvaluateSettings]),
    "compare": Command(compare, [CompareSettings, DecodeSettings, Scoring]),
    "run": Command(run, [RunSettings]),
    "report": Command(report, summary="Write DIR/report.html from the results and runs under DIR."),
    "prompts": Command(prompts, [PromptsSettings]),
    "export": Command(export, [ExportSettings]),
    "check-method": Command(check_method, summary="Run a method of your own on stand-ins for the models."),
    "ab-sheet": Command(ab_sheet, [SheetSettings]),
    "ab-results": Command(ab_results, summary="Read filled A/B sheets into win, tie and loss rates."),
}
