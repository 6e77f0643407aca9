"""docs/flags.md is what the settings say."""

import runpy

from tests.support.paths import ROOT
from valuetree.cli.commands import COMMANDS
from valuetree.cli.parser import flags_of


def test_the_page_of_flags_is_current_and_whole():
    stored = (ROOT / "docs/flags.md").read_text("utf-8")
    script = runpy.run_path(str(ROOT / "docs/flags.py"))
    assert stored == script["page"](), "run python docs/flags.py"
    assert all(f"`--{flag}`" in stored for command in COMMANDS for flag in flags_of(command))
