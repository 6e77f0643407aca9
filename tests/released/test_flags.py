"""A released flag still parses, or the changelog names it."""

import json
from pathlib import Path

import pytest

from valuetree.cli.parser import build_parser

FLAGS = json.loads((Path(__file__).parents[1] / "fixtures/flags.json").read_text())
CHANGELOG = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
ARGUMENTS = {
    "evaluate": ["a.jsonl"],
    "report": ["folder"],
    "check-method": ["mcts"],
    "ab-sheet": ["a.jsonl", "b.jsonl"],
    "ab-results": ["a.csv", "--key", "1"],
}


@pytest.mark.parametrize("command", FLAGS)
def test_every_released_flag_still_parses(command):
    flags = FLAGS[command]
    parser = build_parser()
    for flag, count in flags.items():
        values = {None: ["1"], "?": ["false"], "+": ["1", "2"], 0: []}[count]
        arguments = [command, *ARGUMENTS.get(command, ()), flag, *values]
        parsed, unknown = parser.read(arguments)
        if unknown:
            assert f"`{flag}`" in CHANGELOG
            continue
        expected = {None: "1", "?": "false", "+": ["1", "2"], 0: True}[count]
        assert parsed[flag.removeprefix("--")] == expected
