"""Which source of a setting wins, through every entry point."""

import json
import shutil

import pytest
import yaml

import valuetree
from tests.support import tiny
from tests.support.serving import serving
from valuetree import plan
from valuetree.config.resolve import resolve
from valuetree.config.runs import open_runs
from valuetree.config.settings import ModelSettings
from valuetree.load import Models
from valuetree.networks import Networks
from valuetree.serve import requests
from valuetree.storage.checkpoints import open_checkpoint

STORED = {"strength": 5, "branching": 7, "proxy_strength": 2, "mix": [3]}
IN_CONFIG = {"strength": 4, "branching": 6, "proxy_strength": 3, "mix": [2]}
AS_FLAGS = {"strength": 3, "branching": 5, "proxy_strength": 4, "mix": [4]}
DEFAULTS = {"strength": 8, "branching": 50, "proxy_strength": 1, "mix": []}
# What the run stores, the config and the flags, and then what must be used.
SOURCES = {
    "no source": ({}, {}, {}, DEFAULTS),
    "the run": (STORED, {}, {}, STORED),
    "the config over the run": (STORED, IN_CONFIG, {}, IN_CONFIG),
    "a flag over both": (STORED, IN_CONFIG, AS_FLAGS, AS_FLAGS),
    "the dial times each": (
        STORED,
        {"dial": 9, "proxy_strength": 3},
        {"dial": 0.5},
        STORED | {"strength": 2.5, "proxy_strength": 1.5},
    ),
    "each key by itself": (
        STORED,
        {"branching": 6, "strength": 4},
        {"strength": 0},
        STORED | {"branching": 6, "strength": 0},
    ),
}


class Reached(Exception):
    """The settings have got as far as the engine."""


def used(method, mix, proxy_strength):
    own = {"strength": method.strength, "branching": method.branching}
    return own | {"proxy_strength": proxy_strength, "mix": list(mix or ())}


def used_by_job(settings):
    return used(settings.method, settings.mix, settings.roles.policy.strengths[0].proxy)


def storing(run, folder, defaults):
    manifest = open_checkpoint(shutil.copytree(run, folder)).path / "manifest.json"
    stored = json.loads(manifest.read_text())
    stored["critic"]["defaults"] = defaults
    manifest.write_text(json.dumps(stored))
    return str(folder)


def words(flags):
    return [word for key, value in flags.items() for word in (f"--{key}", str(value).strip("[]"))]


@pytest.fixture
def entry_points(assets, cli, tmp_path, monkeypatch):
    """Each takes a run, a config and flags, and returns what would steer."""

    def until_the_engine(call):
        def stop(self, *arguments):
            raise Reached(self.settings)

        monkeypatch.setattr(plan.Plan, "rows", stop)
        with pytest.raises(Reached) as reached:
            call()
        return used_by_job(*reached.value.args)

    def command(name, run, config, flags, *more):
        (tmp_path / "my.yaml").write_text(yaml.safe_dump(config))
        models = ["--model", assets.llama, "--proxy", run, "--prompts", assets.prompts]
        arguments = [name, *models, "--config", tmp_path / "my.yaml", *words(flags), *more]
        return until_the_engine(lambda: cli(*arguments))

    def decode(run, config, flags):
        return command("decode", run, config, flags, "--method", "guided")

    def compare(run, config, flags):
        config = config | {"methods": [{"method": "guided"}]}
        return command("compare", run, config, flags, "--output_dir", tmp_path / "out")

    def tune(run, config, flags):
        monkeypatch.setattr("valuetree.commands.tune_search._LEVELS", [1.0])
        return command("tune", run, config, flags, "--kl_budget", 1, "--output", tmp_path / "tuned")

    def decoder(run, config, flags):
        own = valuetree.Decoder(assets.llama, proxy=run)
        return until_the_engine(lambda: own.generate(["a"], "guided", **config | flags))

    def server(run, config, flags):
        jobs = []
        make = requests.Job
        monkeypatch.setattr(requests, "Job", lambda *a, **k: jobs.append(a[0]) or make(*a, **k))
        with serving({"decode": config}, model=assets.llama, proxy=run, method="guided") as served:
            served.ask(prompt="a", max_tokens=1, **flags)
        return used_by_job(*jobs)

    def other_loops(run, config, flags):
        models = Models(ModelSettings(model=assets.llama, proxy=run))
        row = plan.guided_rule(Networks(models), flags, config)
        return used(row.rule, row.mix, row.strengths[0].proxy)

    return {each.__name__: each for each in (decode, compare, tune, decoder, server, other_loops)}


@pytest.mark.parametrize("entry", ["decode", "compare", "tune", "decoder", "server", "other_loops"])
@pytest.mark.parametrize("sources", SOURCES)
def test_a_flag_beats_the_config_which_beats_the_run(entry_points, run, tmp_path, entry, sources):
    stored, config, flags, winners = SOURCES[sources]
    assert entry_points[entry](storing(run, tmp_path / "run", stored), config, flags) == winners


def test_verbose_prints_the_runs_defaults_that_are_used(run, cli, tmp_path):
    flags = ["--checkpoint", storing(run, tmp_path / "run", STORED), "--method", "guided"]
    printed = cli("decode", *flags, "--prompt", "a", "--verbose").err.split()
    assert {"strength=5.0", "branching=7", "max_new_tokens=5", "device='cpu'"} <= set(printed)
    assert not {"strength=8.0", "branching=30", "device='auto'"} & set(printed)


def test_only_guided_takes_the_stored_branching_and_mix(run, tmp_path):
    runs = open_runs(ModelSettings(checkpoint=storing(run, tmp_path / "run", STORED)))
    decoding = resolve({"method": "mcts"}, {}, runs)
    assert (decoding.method.branching, decoding.mix) == (20, None)


def test_only_a_method_that_asks_the_critic_is_warned_of_its_length(run, capsys):
    decoder = valuetree.Decoder(run)
    decoder.generate(["a"], "sample", max_new_tokens=6)
    assert "critic" not in capsys.readouterr().err
    decoder.generate(["a"], "guided", max_new_tokens=6)
    assert "the critic was trained on 5" in capsys.readouterr().err


def test_a_chat_gets_all_the_room_that_there_is_and_a_text_20_tokens(assets):
    class Endless(valuetree.Method):
        def decode(self, node, search):
            while not node.done:
                yield from search.options(node, 1)
                node = node.child(5)
            return node

    chat = [{"role": "user", "content": "hi"}]
    rows = valuetree.Decoder(assets.llama).decode(["hi", chat], Endless)
    asked = len(tiny.tokenizer()("user: hi<end>assistant: ").input_ids)
    assert [len(row["token_ids"]) for row in rows] == [20, 128 - asked]
    decoding = resolve({"method": "sample", "chat": True}, {}, open_runs(ModelSettings()))
    assert decoding.for_prompts([plan.Prompt("hi")]).generation.max_new_tokens == 512


def test_a_file_of_chats_in_format_1_keeps_its_20_tokens(assets, cli, tmp_path):
    decode = ["decode", "--model", assets.llama, "--method", "sample", "--chat", "--prompt", "a"]
    cli(*decode, "--output", tmp_path / "out.jsonl", "--max_new_tokens", 20)
    assert "different max_new_tokens" in cli.fails(*decode, "--output", tmp_path / "out.jsonl")
    meta = tmp_path / "out.jsonl.meta.json"
    meta.write_text(json.dumps(json.loads(meta.read_text()) | {"format_version": 1}))
    assert "already finished" in cli(*decode, "--output", tmp_path / "out.jsonl").err


@pytest.mark.parametrize("begun_at", [{}, {"max_new_tokens": 20}])
def test_chats_are_trained_with_room_to_end_unless_begun_otherwise(assets, tmp_path, begun_at):
    def train(**settings):
        sizes = {"episodes_per_step": 2, "calibration_episodes": 2, "chat": True, "resume": True}
        return valuetree.train_ppo(assets.llama, ["a"], "degenerate", tmp_path, **sizes, **settings)

    train(steps=1, **begun_at)
    asked = len(tiny.tokenizer()("user: a<end>assistant: ").input_ids)
    expected = begun_at.get("max_new_tokens", 128 - asked)
    assert open_checkpoint(train(steps=2)).manifest.max_new_tokens == expected
