"""The table of commands."""

import inspect
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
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
    fit_reward,
    prompts,
    report,
    run,
    serve,
    train,
    tune,
)
from valuetree.config.evaluate import EvaluateSettings
from valuetree.config.prompts import PromptsSettings
from valuetree.config.run import RunSettings
from valuetree.config.serve import ServeSettings
from valuetree.config.settings import CompareSettings, DecodeSettings, GenerationSettings
from valuetree.config.tune import TuneSettings
from valuetree.decode.methods.guided import Guided
from valuetree.metrics.settings import Scoring
from valuetree.runtime.settings import Settings
from valuetree.train.reward_settings import RewardSettings
from valuetree.train.settings import CriticSettings, PpoSettings


class Command(NamedTuple):
    """A command's module, and how it appears on the command line."""

    module: ModuleType
    settings: Sequence[type[Settings]] = ()
    """Their fields are its flags, and the first one's docstring is its description."""
    common: str = ""
    """The flags that --help shows first, with spaces between them."""
    takes_methods: bool = False
    """Whether the decoding methods' fields are flags too."""
    is_rare: bool = False
    """Whether it is listed under "more tools"."""
    summary: str = ""
    """The description of a command that has no settings."""
    add_arguments: Callable[[ArgumentParser], object] | None = None
    """Adds the arguments that are not settings."""

    @property
    def description(self) -> str:
        """What the command does, in a sentence or two."""
        text = self.summary or inspect.getdoc(self.settings[0]) or ""
        return " ".join(text.partition("\n\n")[0].split())


def _evaluate_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="The generation files to score.")


def _report_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dir", metavar="DIR", help="A folder of results, generations or runs.")


def _check_method_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("method", metavar="FILE.py:Class", help="The method to check.")


def _ab_sheet_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("first", metavar="FIRST.jsonl", help="The file whose wins are counted.")
    parser.add_argument("second", metavar="SECOND.jsonl", help="The file that it is set against.")


def _ab_results_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("sheets", nargs="+", metavar="SHEET.csv", help="The raters' filled sheets.")
    parser.add_argument("--key", required=True, help="The key that ab-sheet wrote.")
    parser.add_argument("--json", action="store_true", help="Print the rates as JSON.")


COMMANDS = {
    "train": Command(
        train,
        [PpoSettings],
        common="model prompts reward output_dir steps max_new_tokens learning_rate kl_coef resume",
    ),
    "decode": Command(
        decode,
        [DecodeSettings, GenerationSettings],
        common="checkpoint model proxy critic method prompt prompts output samples max_new_tokens",
        takes_methods=True,
    ),
    "tune": Command(
        tune,
        [TuneSettings, GenerationSettings, Guided],
        common="model proxy checkpoint critic prompts target_rate kl_budget output reward",
    ),
    "compare": Command(
        compare,
        [CompareSettings, DecodeSettings, GenerationSettings, Scoring],
        common="checkpoint model prompts output_dir limit samples metrics",
        takes_methods=True,
    ),
    "evaluate": Command(
        evaluate,
        [EvaluateSettings],
        common="metrics reward judge format json",
        add_arguments=_evaluate_arguments,
    ),
    "serve": Command(
        serve,
        [ServeSettings, GenerationSettings],
        common="checkpoint model proxy critic method host port api_key",
        takes_methods=True,
    ),
    "export": Command(
        export, [export.ExportSettings], common="checkpoint output_dir merge push_to_hub"
    ),
    "fit-reward": Command(
        fit_reward, [RewardSettings], common="data model output_dir label chat epochs"
    ),
    "fit-critic": Command(
        fit_critic,
        [CriticSettings],
        common="checkpoint model prompts reward output_dir steps resume",
        is_rare=True,
    ),
    "run": Command(run, [RunSettings], common="output_dir prompts limit", is_rare=True),
    "report": Command(
        report,
        summary="Write DIR/report.html from the results and runs under DIR.",
        add_arguments=_report_arguments,
        is_rare=True,
    ),
    "prompts": Command(
        prompts, [PromptsSettings], common="output_dir corpus model reward", is_rare=True
    ),
    "check-method": Command(
        check_method,
        summary="Run a method of your own on stand-ins for the models.",
        add_arguments=_check_method_arguments,
        takes_methods=True,
        is_rare=True,
    ),
    "ab-sheet": Command(
        ab_sheet,
        [ab_sheet.SheetSettings],
        common="output key",
        add_arguments=_ab_sheet_arguments,
        is_rare=True,
    ),
    "ab-results": Command(
        ab_results,
        summary="Read filled A/B sheets into win, tie and loss rates.",
        add_arguments=_ab_results_arguments,
        is_rare=True,
    ),
}
