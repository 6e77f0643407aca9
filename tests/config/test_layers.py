"""Presets, and what beats what."""

import json

import pytest

from valuetree.config.commands import PromptsSettings
from valuetree.config.layers import layered, load_config, values_for, values_for_method
from valuetree.config.pipeline import plan_run
from valuetree.config.presets import presets
from valuetree.config.resolve import resolve_command
from valuetree.config.runs import Runs
from valuetree.config.settings import DecodeSettings
from valuetree.config.sweeps import plan_comparison
from valuetree.decode.methods.mcts import Mcts
from valuetree.train.settings import CriticSettings, PpoSettings


def decode_settings(config, flags):
    return resolve_command(DecodeSettings, flags, values_for_method(config, flags), Runs)


def test_a_flag_beats_the_config_which_beats_the_manifest(run, cli, assets, tmp_path):
    def length(*flags):
        source = ["--checkpoint", run, "--prompts", assets.prompts, "--limit", 1]
        done = cli("decode", *source, "--method", "guided", "--ban_eos", *flags)
        return len(json.loads(done.out)["token_ids"]), "trained on 5 new tokens" in done.err

    (tmp_path / "my.yaml").write_text("max_new_tokens: 3\nlearning_rate: 1")
    assert length() == (5, False)
    assert length("--config", tmp_path / "my.yaml") == (3, False)
    assert length("--config", tmp_path / "my.yaml", "--max-new-tokens=7") == (7, True)


@pytest.mark.parametrize("name", presets())
def test_every_section_of_every_preset_is_valid(name, tmp_path):
    config, checked = load_config(name), []
    flags = {"output_dir": str(tmp_path), "prompts": str(tmp_path)}
    source = {} if "model" in config.get("compare", {}) else {"checkpoint": "run"}
    parsers = {
        "train": lambda values: PpoSettings.parse(layered(values, flags)),
        "fit-critic": lambda values: CriticSettings.parse(layered(values, flags)),
        "decode": lambda values: decode_settings(config, {"checkpoint": "run", "prompt": "a"}),
        "compare": lambda values: plan_comparison(values, flags | source),
        "run": lambda values: plan_run(config, flags),
        "prompts": lambda values: PromptsSettings.parse(values | {"output_dir": "x"}),
    }
    for command, parse in parsers.items():
        if isinstance(config.get(command), dict):
            checked.append(parse(values_for(command, config)))
    assert checked


def test_the_presets_hold_the_settings_that_the_manual_gives():
    assert decode_settings(load_config("demo"), {"checkpoint": "run"})[1].method == Mcts()
    trainings, comparison = plan_run(load_config("paper"), {"output_dir": "out", "prompts": "data"})
    assert [(each.settings.reward, each.settings.kl_coef) for each in trainings[:2]] == [
        ("sentiment:positive", 0.15),
        ("sentiment:negative", 0.15),
    ]
    search = next(each for each in comparison.entries if each.name == "negative: PPO-MCTS")
    assert (search.decode.prompts, search.decode.models.checkpoint) == (
        "data/positive_prompts.jsonl",
        "out/negative",
    )
    assert (
        search.decoding.method.simulations,
        search.decoding.method.branching,
        search.decoding.generation.samples,
    ) == (
        50,
        50,
        25,
    )


@pytest.mark.parametrize(
    "command",
    [
        "train --config paper-positive",
        "compare --config paper-negative --checkpoint x",
        "run --config paper",
    ],
)
def test_the_papers_presets_never_fall_back_on_the_demos_prompts(cli, command, tmp_path):
    assert "needs --prompts" in cli.fails(*command.split(), "--output_dir", tmp_path)


def test_a_runs_own_config_serves_for_decoding(run, cli):
    decode = ["decode", "--checkpoint", run, "--method", "greedy", "--prompt", "a"]
    assert cli(*decode, "--config", run / "config.yaml").out == cli(*decode).out


@pytest.mark.parametrize("source", ["flags", "config"])
def test_a_shared_setting_reaches_every_row_whose_method_has_it(source):
    rows = [{"method": name} for name in ("sample", "guided", "best-of-n", "greedy")]
    given = {"config": {"methods": rows, "model": "m", "prompt": "a"}, "flags": {"output_dir": "o"}}
    given[source] |= {"top_p": "0.5", "temperature": "0.7"}
    *sampled, _ = [entry.decoding.method for entry in plan_comparison(**given).entries]
    assert [(method.top_p, method.temperature) for method in sampled] == [(0.5, 0.7)] * 3


def test_a_named_dial_leaves_a_rows_other_dials_alone():
    row = {"method": "sample", "proxy": {"a": "prompt:a", "b": "prompt:b"}, "dial": {"a": 0}}
    config = {"model": "model", "prompt": "text", "output_dir": "out", "methods": [row]}
    [entry] = plan_comparison(config, {"dial": {"b": 2}}).entries
    assert entry.decoding.dials == {"a": 0, "b": 2}
