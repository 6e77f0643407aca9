"""Seeded results, flags and presets stay as they were released."""

import json
from pathlib import Path

import pytest

from tests.released import pins, pins_2
from valuetree.cli.parser import build_parser
from valuetree.config.layers import load_config

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIRST = json.loads((FIXTURES / "pins.json").read_text())
SECOND = json.loads((FIXTURES / "pins-2.json").read_text())
ARGUMENTS = {
    "evaluate": ["a.jsonl"],
    "report": ["folder"],
    "check-method": ["mcts"],
    "ab-sheet": ["a.jsonl", "b.jsonl"],
    "ab-results": ["a.csv", "--key", "key.json"],
}


def assert_same_logs(found, pinned):
    for name, rows in pinned.items():
        for row, expected in zip(found[name], rows, strict=True):
            assert row["samples"] == expected["samples"], name
            for key in expected.keys() - {"samples"}:
                assert row[key] == pytest.approx(expected[key], rel=1e-3, abs=1e-4), (name, key)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_first_methods_and_two_ppo_steps_give_the_released_results(kind, tmp_path):
    found = pins.results(kind, tmp_path)
    assert found["tokens"] == FIRST[kind]["tokens"]
    assert_same_logs(found["metrics"], FIRST[kind]["metrics"])


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_guidance_streams_exports_and_critic_steps_give_the_released_results(kind, tmp_path):
    found, pinned = pins_2.results(kind, tmp_path), SECOND[kind]
    assert found["tokens"] == pinned["tokens"]
    assert found["streams"] == pinned["streams"]
    assert_same_logs(found["metrics"], pinned["metrics"])
    for values, expected in zip(found["values"], pinned["values"], strict=True):
        assert values == pytest.approx(expected, abs=1e-4)
    assert found["identity"].items() >= pinned["identity"].items()


@pytest.mark.parametrize("command", SECOND["flags"])
def test_every_released_flag_still_parses(command):
    flags = SECOND["flags"][command]
    assert set(flags) >= set(FIRST["flags"].get(command, ()))
    parser = build_parser()
    for flag, count in flags.items():
        values = {None: ["1"], "?": ["false"], "+": ["1", "2"], 0: []}[count]
        arguments = [command, *ARGUMENTS.get(command, ()), flag, *values]
        parsed, unknown = parser.read(arguments)
        assert not unknown
        expected = {None: "1", "?": "false", "+": ["1", "2"], 0: True}[count]
        assert parsed[flag.removeprefix("--")] == expected


@pytest.mark.parametrize("name", sorted(SECOND["presets"].keys() - {"demo"}))
def test_a_released_preset_means_what_it_did(name):
    assert load_config(name) == SECOND["presets"][name]


def test_the_released_demo_lives_on_as_demo_classic():
    assert load_config("demo-classic") == SECOND["presets"]["demo"]
