"""The table of commands. Each is the module of its name in `valuetree.commands`."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from valuetree.commands.ab_sheet import SheetSettings
from valuetree.commands.export import ExportSettings
from valuetree.config.layers import SECTIONS
from valuetree.runtime.settings import Settings
from valuetree.train.reward_settings import RewardSettings


class Command(NamedTuple):
    """How a command appears on the command line."""

    settings: Sequence[type[Settings]] = ()
    """Their fields are its flags, and the first one's docstring is its description."""
    common: str = ""
    """The flags that --help shows first, with spaces between them."""
    arguments: Mapping[str, Mapping[str, Any]] = {}
    """Those that are not settings, as argparse takes them."""
    summary: str = ""
    """The description of a command that has no settings."""

    @property
    def description(self) -> str:
        """What the command does, in a sentence or two."""
        text = self.summary or inspect.getdoc(self.settings[0]) or ""
        return " ".join(text.partition("\n\n")[0].split())


MAIN_COMMANDS = {
    "train": Command(
        SECTIONS["train"],
        "model prompts reward output_dir steps max_new_tokens learning_rate kl_coef resume",
    ),
    "decode": Command(
        SECTIONS["decode"],
        "checkpoint model proxy dial critic method prompt prompts output samples max_new_tokens",
    ),
    "tune": Command(
        SECTIONS["tune"],
        "model proxy checkpoint critic prompts target_rate kl_budget output reward",
    ),
    "compare": Command(
        SECTIONS["compare"], "checkpoint model prompts output_dir limit samples metrics"
    ),
    "evaluate": Command(
        SECTIONS["evaluate"],
        "metrics reward judge format json",
        {"files": {"nargs": "+", "metavar": "FILE", "help": "The generation files to score."}},
    ),
    "serve": Command(
        SECTIONS["serve"], "checkpoint model proxy dial critic method host port api_key"
    ),
    "export": Command([ExportSettings], "checkpoint output_dir merge push_to_hub"),
    "fit-reward": Command([RewardSettings], "data model output_dir label chat epochs"),
}
MORE_TOOLS = {
    "fit-critic": Command(
        SECTIONS["fit-critic"], "checkpoint model prompts reward output_dir steps resume"
    ),
    "run": Command(SECTIONS["run"], "output_dir prompts limit"),
    "report": Command(
        summary="Write DIR/report.html from the results and runs under DIR.",
        arguments={"dir": {"metavar": "DIR", "help": "A folder of results, generations or runs."}},
    ),
    "prompts": Command(SECTIONS["prompts"], "output_dir corpus model reward"),
    "check-method": Command(
        summary="Run a method of your own on stand-ins for the models.",
        arguments={"method": {"metavar": "FILE.py:Class", "help": "The method to check."}},
    ),
    "ab-sheet": Command(
        [SheetSettings],
        "output key",
        {
            "first": {"metavar": "FIRST.jsonl", "help": "The file whose wins are counted."},
            "second": {"metavar": "SECOND.jsonl", "help": "The file that it is set against."},
        },
    ),
    "ab-results": Command(
        summary="Read filled A/B sheets into win, tie and loss rates.",
        arguments={
            "sheets": {"nargs": "+", "metavar": "SHEET.csv", "help": "The raters' filled sheets."},
            "--key": {"required": True, "help": "The key that ab-sheet wrote."},
            "--json": {"action": "store_true", "help": "Print the rates as JSON."},
        },
    ),
}
COMMANDS = MAIN_COMMANDS | MORE_TOOLS
WITH_METHODS = ("decode", "compare", "serve", "check-method")
"""The commands for which the decoding methods' fields are flags too."""
