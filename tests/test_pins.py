"""Seeded results and flags stay as they were released."""

import json
from pathlib import Path

import pins
import pytest

PINS = json.loads((Path(__file__).parent / "fixtures/pins.json").read_text())


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_every_method_and_two_training_steps_give_the_released_results(kind, tmp_path):
    found = pins.results(kind, tmp_path)
    assert found["tokens"] == PINS[kind]["tokens"]
    for name, pinned in PINS[kind]["metrics"].items():
        for row, expected in zip(found["metrics"][name], pinned, strict=True):
            figures = {key: value for key, value in expected.items() if key != "samples"}
            assert row["samples"] == expected["samples"], name
            assert {key: row[key] for key in figures} == pytest.approx(figures, rel=1e-3, abs=1e-4), name


@pytest.mark.parametrize("command", pins.COMMANDS)
def test_no_released_flag_is_lost(command):
    assert set(pins.flags(command)) >= set(PINS["flags"][command])
