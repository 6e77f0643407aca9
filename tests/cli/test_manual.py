"""The manual's commands use only flags and presets that exist, and its links lead somewhere."""

import re
import shlex

import pytest

from tests.support.paths import ROOT
from valuetree.cli.parser import build_parser
from valuetree.config.presets import presets
from valuetree.decode.methods.registry import method_class

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = re.compile(r"^(?:\$ | *-m )?valuetree ((?:.*\\\n)*.*)", re.MULTILINE)


def commands():
    for page in PAGES:
        for block in re.findall(r"(?s)```(?:bash|console)\n(.*?)```", page.read_text()):
            yield from (line.replace("\\\n", "") for line in COMMAND.findall(block))


def test_every_command_has_known_flags_and_presets(monkeypatch):
    monkeypatch.chdir(ROOT)
    plug_in = "examples/lookahead.py:Lookahead"
    parser = build_parser({plug_in: method_class(plug_in)})
    lines = list(commands())
    assert len(lines) > 30
    for line in lines:
        flags, unknown = parser.read(shlex.split(line, comments=True))
        config = flags.get("config") or "demo"
        assert not unknown, line
        assert config.endswith(".yaml") or config in presets(), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r'(?:\]\(|src=")([\w./-]*)#?([\w-]*)[)"]', page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
