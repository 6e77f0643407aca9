"""`valuetree tune`."""

import re
from unittest.mock import patch

import pytest
import yaml

import valuetree
from tests.support import tiny
from valuetree.commands.fit_critic import critic_settings
from valuetree.commands.tune_search import Trial

REWARD = "def f(completions):\n    return [sum(c in 'aeiou' for c in t) for t in completions]\n"


@pytest.fixture(scope="module")
def tune(assets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tune")
    (folder / "reward.py").write_text(REWARD)
    reward = f"{folder}/reward.py:f"
    settings = {"steps": 8, "batch_size": 64, "learning_rate": 2e-2, "samples_per_prompt": 4}
    settings |= {"critic_steps": 2, "critic_target": "goal", "goal_threshold": 2}
    settings |= {"max_new_tokens": 4, "ban_eos": True, "proxy_for": assets.llama}
    run = valuetree.train_ppo(assets.gpt2, tiny.PROMPTS, reward, folder / "run", **settings)
    flags = ["--model", assets.llama, "--proxy", run, "--prompts", assets.prompts, "--samples", 8]
    return ["tune", *flags, "--reward", reward, "--coherence_model", assets.classifier]


def test_the_written_config_gives_the_figures_that_were_printed(tune, assets, cli, tmp_path):
    config = tmp_path / "tuned.yaml"
    printed = cli(*tune, "--target_rate", 40, "--output", config).out
    trials = re.findall(r"^dial (\S+): goal rate (\S+)%.* kl (\S+),", printed, re.M)
    assert len(trials) >= 4
    assert printed.count(" |") == 3 * len(trials)
    assert trials[0][::2] == ("0", "0.0")
    dial, rate, kl = min(
        (each for each in trials if float(each[1]) >= 40), key=lambda each: float(each[0])
    )
    assert yaml.safe_load(config.read_text())["decode"]["dial"] == float(dial)

    output = tmp_path / "out.jsonl"
    cli(
        "decode",
        "--config",
        config,
        "--prompts",
        assets.prompts,
        "--samples",
        8,
        "--output",
        output,
    )
    found = valuetree.evaluate(output, reward=tiny.vowels, goal_threshold=2, metrics=["goal_rate"])
    assert (f"{found['goal_rate']:.1f}", f"{found['kl']:.1f}") == (rate, kl)
    assert "exists" in cli.fails(*tune, "--target_rate", 40, "--output", config)


def test_the_config_of_an_instruction_gives_the_printed_figures_too(tune, assets, cli, tmp_path):
    model = tiny.save(tiny.language_model("llama", max_position_embeddings=512), tmp_path / "model")
    config, output = tmp_path / "tuned.yaml", tmp_path / "out.jsonl"
    own = ["--model", model, "--proxy", "prompt:" + "be brief. " * 30, "--max_new_tokens", 4]
    aim = ["--goal_threshold", 1, "--target_rate", 1, "--output", config]
    with patch("valuetree.commands.tune.search", lambda aim, attempt: [attempt(1.5)]):
        printed = cli(*tune, *own, *aim).out
    cli(
        "decode", "--config", config, "--prompts", assets.prompts, "--samples=8", "--output", output
    )
    found = valuetree.evaluate(output, reward=tiny.vowels, goal_threshold=1, metrics=["goal_rate"])
    assert f"dial 1.5: goal rate {found['goal_rate']:.1f}%" in printed
    assert f"kl {found['kl']:.1f}," in printed
    assert found["kl"] > 0.1


def test_nothing_is_written_if_no_strength_will_do(tune, cli, tmp_path):
    aim = ["--target_rate", 99, "--kl_budget", 0.01, "--output", tmp_path / "tuned.yaml"]
    assert "more than --kl_budget" in cli.fails(*tune, *aim)
    assert not list(tmp_path.iterdir())
    assert "--target_rate PERCENT" in cli.fails(*tune, *aim[-2:])


def test_a_file_that_appears_meanwhile_is_kept_beside_the_config(tune, cli, tmp_path, monkeypatch):
    output = tmp_path / "tuned.yaml"

    def search(aim, attempt):
        output.write_text("mine")
        return [Trial(1.0, 50.0, 1.0)]

    monkeypatch.setattr("valuetree.commands.tune.search", search)
    assert "tuned-2.yaml" in cli(*tune, "--target_rate", 40, "--output", output).err
    assert output.read_text() == "mine"
    assert yaml.safe_load((tmp_path / "tuned-2.yaml").read_text())["decode"]["method"] == "guided"


def test_a_refit_with_a_top_p_of_1_keeps_the_runs_goal_critic(tune):
    values = {"checkpoint": str(tune[4]), "prompts": "unread", "reward": tune[-3]}
    targets = [critic_settings(values | {"top_p": top_p}).critic_target for top_p in ("1", "0.9")]
    assert targets == ["goal", "reward"]
