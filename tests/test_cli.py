"""The commands, as a user meets them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import plain
import pytest
import tiny
import yaml
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

import valuetree
from valuetree.config.layers import decode_settings, layered, load_config, presets, values_for
from valuetree.config.pipeline import plan_run
from valuetree.config.settings import PromptsSettings
from valuetree.config.sweeps import plan_comparison
from valuetree.decode.methods.mcts import Mcts
from valuetree.decode.methods.steer import Steer
from valuetree.storage.checkpoints import open_checkpoint
from valuetree.train.settings import CriticSettings, PpoSettings

ROOT = Path(__file__).parents[1]


def test_help_and_mistakes_come_before_torch_is_imported():
    script = """
import contextlib, sys
from valuetree.cli import main
from valuetree.cli.commands import COMMANDS
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert main("decode --model m --method mcts --prompt a".split()) == 1
assert main("train --config demo --output_dir x --prompts nothing.txt".split()) == 1
assert "torch" not in sys.modules
"""
    assert "--c_puct" in subprocess.check_output([sys.executable, "-c", script], text=True)
    assert subprocess.check_output([sys.executable, "-m", "valuetree", "--version"], cwd=ROOT).startswith(b"valuetree")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method mtcs", "did you mean mcts"),
        ("--method sample --top-pp 1", "did you mean top_p"),
        ("--method greedy --top_k 5", "greedy ignores --top_k"),
        ("--method sample --top_p 1.5", "--top_p '1.5'"),
        ("--method sample --temperature nan", "--temperature 'nan'"),
        ("--method mcts --simulations 1000000", "less than or equal to 10000"),
        ("--method mcts", "needs a critic"),
        ("--method mcts --guide reward", "--reward is needed"),
        ("--method mcts --guide reward --reward joy", "is not a reward"),
        ("--method mcts --guide reward --reward sentiment --kl_term", "--kl_term needs --checkpoint"),
        ("--method sample --reward sentiment", "ignores --reward"),
        ("--method sample --explain", "needs --method mcts"),
        ("--method contrastive-decoding", "--amateur"),
        ("--method contrastive-decoding --amateur a --do_sample --num_beams 3", "ignores --num_beams"),
        ("--method sample --prompts x.txt", "either --prompt"),
        ("--method sample", "./no-model does not exist"),
    ],
)
def test_a_mistake_gets_one_line(cli, flags, message):
    assert message in cli.fails("decode", "--model", "./no-model", "--prompt", "a", *flags.split())


def test_a_switch_does_not_take_the_file_after_it(cli, tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_text(json.dumps({"prompt": "a", "completion": " b c b c"}))
    expected = cli.json("evaluate", file, "--metrics", "dist_2")
    for flags in (["--json", file], ["--json", "true", file], ["--json", "--trust-remote-code", file]):
        assert json.loads(cli("evaluate", "--metrics", "dist_2", *flags).out) == expected
    table = cli("evaluate", file, "--metrics", "dist_2").out
    assert cli("evaluate", "--json", "false", file, "--metrics", "dist_2").out == table
    assert "before the flags" in cli.fails("evaluate", "--metrics", "dist_2", file)


def test_a_flag_beats_the_config_which_beats_the_manifest(run, cli, assets, tmp_path):
    def length(*flags):
        done = cli(
            "decode",
            "--checkpoint",
            run,
            "--prompts",
            assets.prompts,
            "--limit",
            1,
            "--method",
            "sample",
            "--ban_eos",
            *flags,
        )
        return len(json.loads(done.out)["token_ids"]), "trained on 5 new tokens" in done.err

    (tmp_path / "my.yaml").write_text("max_new_tokens: 3\nlearning_rate: 1")
    assert length() == (5, False)
    assert length("--config", tmp_path / "my.yaml") == (3, False)
    assert length("--config", tmp_path / "my.yaml", "--max-new-tokens=7") == (7, True)


def test_an_overlong_prompt_is_named_before_any_work_and_an_empty_one_starts_the_text(assets, cli, tmp_path):
    (tmp_path / "p.txt").write_text("short\n" + "a" * 120)
    decode = ["decode", "--model", assets.gpt2, "--method", "greedy"]
    assert "p.txt, line 2: 120 tokens plus 20" in cli.fails(
        *decode, "--prompts", tmp_path / "p.txt", "--output", tmp_path / "out.jsonl"
    )
    assert not list(tmp_path.glob("out*"))
    assert "<eos>" + cli(*decode, "--prompt", "").out == cli(*decode, "--prompt", "<eos>").out


def test_a_manifest_cannot_make_us_run_code(run, cli, tmp_path):
    shutil.copytree(run, tmp_path / "run")
    (tmp_path / "trap.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w')\ndef f(completions): return [0] * len(completions)"
    )
    manifest = open_checkpoint(tmp_path / "run").path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"reward": f"{tmp_path}/trap.py:f"}))
    decode = ["decode", "--checkpoint", tmp_path / "run", "--prompt", "a", "--method", "best-of-n"]
    assert "only when you name it" in cli.fails(*decode, "--guide", "reward")
    assert "only when you name it" in cli.fails(
        "fit-critic", "--checkpoint", tmp_path / "run", "--prompts", "demo:test/neutral"
    )
    cli(*decode, "--output", tmp_path / "out.jsonl")
    assert "only when you name it" in cli.fails("evaluate", tmp_path / "out.jsonl", "--metrics", "reward")
    assert not (tmp_path / "ran").exists()
    cli(*decode, "--guide", "reward", "--reward", f"{tmp_path}/trap.py:f")
    assert (tmp_path / "ran").exists()


def test_remote_code_runs_only_on_request(assets, cli, tmp_path):
    folder = shutil.copytree(assets.gpt2, tmp_path / "model")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    custom = {
        "model_type": "custom",
        "auto_map": {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"},
    }
    (folder / "config.json").write_text(json.dumps(custom))
    assert "--trust_remote_code" in cli.fails("decode", "--model", folder, "--prompt", "a", "--method", "greedy")
    assert not (tmp_path / "ran").exists()


def test_explain_shows_the_search_and_text_stays_text(run, cli):
    prompt = "\x1b]0;title\x07[bold red]a[/]"
    done = cli("decode", "--checkpoint", run, "--prompt", prompt, "--method", "mcts", "--explain", "--ban_eos")
    assert done.out.count("chosen") == done.out.count("favourite") == 5
    assert "\x1b" not in done.out + done.err
    assert "\\x1b]0;title\\x07[bold red]a[/]" in done.out


def test_prompts_from_a_corpus(assets, cli, tmp_path):
    words = ["cats", "dogs", "owls", "bees", "eels", "rats", "elks", "cows", "hens", "apes"]
    sentences = [f"Mr. Lee saw {one} and {other} by the old mill today." for one in words for other in words]
    (tmp_path / "corpus.txt").write_text(
        " ".join([*sentences, sentences[0], "Too short.", "And this one never ends, however long it gets"])
    )
    build = [
        "prompts",
        "--corpus",
        tmp_path / "corpus.txt",
        "--reward",
        f"classifier:{assets.classifier}:positive",
        "--exclude",
        "RATS",
        "--margin",
        0.4,
    ]
    cli(*build, "--output_dir", tmp_path / "a")
    found = {path: tiny.rows(path) for path in (tmp_path / "a").glob("*/*.jsonl")}
    assert sorted(row["prompt"] for rows in found.values() for row in rows) == sorted(
        f"Mr. Lee saw {one} and" for one in words if one != "rats"
    )
    assert all((row["score"] <= 0.4) == (path.stem == "negative") for path, rows in found.items() for row in rows)
    assert "--overwrite" in cli.fails(*build, "--output_dir", tmp_path / "a")
    cli(*build, "--output_dir", tmp_path / "b", "--model", assets.gpt2, "--continuations", 4)
    assert {row["score"] for path in (tmp_path / "b").glob("*/*.jsonl") for row in tiny.rows(path)} <= {
        0,
        0.25,
        0.5,
        0.75,
        1,
    }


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
    _, best = decode_settings(load_config("best"), {"checkpoint": "run", "prompt": "a"})
    assert best == Steer(top_p=0.5, keep=4, floor=0.05, proposals=4, policy_weight=0.05)
    assert decode_settings(load_config("demo"), {"checkpoint": "run"})[1] == Mcts()
    trainings, comparison = plan_run(load_config("paper"), {"output_dir": "out", "prompts": "data"})
    assert [(each.settings.reward, each.settings.kl_coef) for each in trainings[:2]] == [
        ("sentiment:positive", 0.15),
        ("sentiment:negative", 0.15),
    ]
    search = next(each for each in comparison.entries if each.name == "negative: PPO-MCTS")
    assert (search.decode.prompts, search.decode.checkpoint) == ("data/positive_prompts.jsonl", "out/negative")
    assert (search.method.simulations, search.method.branching, search.decode.samples) == (50, 50, 25)


@pytest.mark.parametrize("place", ["train", "run"])
def test_a_folder_that_only_training_needs_leaves_the_comparisons_prompts_alone(place):
    blank = {"prompts": "{prompts}/train.txt"}
    config = {
        "reward": "sentiment:positive",
        "train": {"model": "m"} | (blank if place == "train" else {}),
        "run": {"trainings": {"ppo": blank if place == "run" else {}}},
        "compare": {"prompts": "test.txt", "methods": [{"method": "sample"}]},
    }
    [training], comparison = plan_run(config, {"output_dir": "out", "prompts": "data"})
    assert "data/train.txt" in training.settings.prompts
    assert comparison.entries[0].decode.prompts == "test.txt"


def decoded(cli, *flags):
    return [json.loads(line)["token_ids"] for line in cli("decode", *flags).out.splitlines()]


def test_untrained_decodes_with_the_model_that_training_started_from(run, assets, cli):
    flags = ["--prompts", assets.prompts, "--method", "sample", "--max_new_tokens", 5]
    base = decoded(cli, *flags, "--model", assets.gpt2)
    assert decoded(cli, *flags, "--checkpoint", run, "--untrained") == base != decoded(cli, *flags, "--checkpoint", run)


def test_kl_term_charges_the_search_the_runs_own_penalty(run, assets):
    decoder = valuetree.Decoder(run)
    [free], [charged] = (decoder.decode(["we"], "mcts", simulations=1, trees=1, kl_term=flag) for flag in (False, True))
    child, ids = charged["trees"][0]["children"][0], tiny.tokenizer()("we").input_ids
    models = AutoPeftModelForCausalLM.from_pretrained(open_checkpoint(run).policy), tiny.language_model("gpt2")
    policy, reference = (float(plain.logits(model, ids).log_softmax(0)[child["token"]]) for model in models)
    assert abs(policy - reference) > 0.01
    assert child["q"] - free["trees"][0]["children"][0]["q"] == pytest.approx(-0.05 * (policy - reference), abs=3e-5)


@pytest.mark.parametrize(
    "command", ["train --config paper-positive", "compare --config paper-negative --checkpoint x", "run --config paper"]
)
def test_the_papers_presets_never_fall_back_on_the_demos_prompts(cli, command, tmp_path):
    assert "needs --prompts" in cli.fails(*command.split(), "--output_dir", tmp_path)


def test_run_trains_sweeps_and_resumes(assets, cli, tmp_path):
    config = {
        "reward": f"classifier:{assets.classifier}:positive",
        "prompts": assets.prompts,
        "episodes_per_step": 4,
        "train": {"model": assets.gpt2, "steps": 1, "max_new_tokens": 4, "calibration_episodes": 4},
        "fit-critic": {"steps": 1},
        "run": {"trainings": {"short": {"refit": True}, "long": {"continues": "short", "steps": 3}}},
        "compare": {
            "fluency_model": assets.llama,
            "samples": 2,
            "baseline": "sample",
            "simulations": 4,
            "methods": [
                {"method": "sample"},
                {"name": "base", "method": "sample", "untrained": True},
                {"name": "longer", "method": "sample", "checkpoint": "{output_dir}/long"},
                {"method": "mcts", "critic": "refit", "branching": [2, 3], "c_puct": [1, 8]},
                {"name": "other", "method": "contrastive-decoding", "model": assets.gpt2, "amateur": assets.amateur},
            ],
        },
    }
    (tmp_path / "my.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    command = ["run", "--config", tmp_path / "my.yaml", "--output_dir", tmp_path / "out", "--limit", 3]
    first = cli(*command)
    results = json.loads((tmp_path / "out/results/results.json").read_text())["results"]
    assert [each["name"] for each in results[3:7]] == [f"mcts branching={k} c_puct={c}" for k in (2, 3) for c in (1, 8)]
    assert results[3]["versus"]["reward"]["difference"] == pytest.approx(results[3]["reward"] - results[0]["reward"])
    assert 0 < results[3]["rows_per_token"]["critic"] <= 4
    assert (results[0]["prompts"], results[0]["samples_per_prompt"]) == (3, 2)
    cli("train", "--config", tmp_path / "my.yaml", "--steps", 3, "--output_dir", tmp_path / "whole")
    assert all(
        weight.equal(tiny.weights(tmp_path / "whole")[name])
        for name, weight in tiny.weights(tmp_path / "out/long").items()
    )
    again = cli(*command)
    assert again.out == first.out
    assert again.err.count("already") == 3 + len(results)
    assert "different seed" in cli.fails(*command, "--seed", 1)


def test_a_later_training_of_a_run_starts_from_an_earlier_ones_critic(assets, cli, tmp_path):
    def config(critic):
        frozen = {"critic": critic, "critic_learning_rate": 0, "head_learning_rate": 0, "seed": 1}
        values = {
            "reward": f"classifier:{assets.classifier}:positive",
            "prompts": assets.prompts,
            "episodes_per_step": 4,
            "train": {"model": assets.gpt2, "steps": 1, "max_new_tokens": 4, "calibration_episodes": 4},
            "run": {"trainings": {"first": {}, "second": frozen}},
            "compare": {"metrics": ["reward"], "methods": [{"method": "sample"}]},
        }
        (tmp_path / "my.yaml").write_text(yaml.safe_dump(values, sort_keys=False))
        return ["run", "--config", tmp_path / "my.yaml", "--output_dir", tmp_path / "out", "--limit", 2]

    assert "frist" in cli.fails(*config("{output_dir}/frist"))
    assert not (tmp_path / "out/first").exists()
    cli(*config("{output_dir}/first"))
    first, second = (
        load_file(next((tmp_path / "out" / name).glob("checkpoints/*/critic/adapter_model.safetensors")))
        for name in ("first", "second")
    )
    adapted = [name for name in first if "lora_B" in name]
    assert adapted
    assert all(first[name].any() and first[name].equal(second[name]) for name in adapted)
    stored = tmp_path / "out/second/config.yaml"
    assert "after step 1" in cli("train", "--config", stored, "--resume", "--steps", 2).err
    assert "critic" not in values_for("decode", load_config(str(stored)))
