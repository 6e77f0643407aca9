"""What released versions stored still opens, decodes and resumes.

Each folder of tests/fixtures/releases is named after the commit that wrote it, and lies over the
fixture whose model it used. /STORED stands for the folder's own path. Seeded draws may change
between releases, so only values, greedy tokens and rows that are kept are compared.
"""

import json
import shutil
import sys
from math import log
from pathlib import Path
from types import SimpleNamespace

import pytest

import valuetree
from tests.support import decoding, tiny
from tests.support.paths import ROOT
from valuetree.storage.generations import read_results

FIXTURES = ROOT / "tests/fixtures"
RELEASES = {
    "a54c82d": ("format-1", "run", "mcts --simulations 4 --branching 3"),
    "dfa07ee": ("format-2", "vowels", "guided --strength 20"),
    "20b9986": ("format-2", "vowels", "guided --strength 20"),
}
REWARD = "--reward reward.py:vowels"
with_exports = pytest.mark.parametrize("release", ["dfa07ee", "20b9986"], indirect=True)
latest_only = pytest.mark.parametrize("release", ["20b9986"], indirect=True)


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Copies fixtures into one folder, and works there."""

    def copy(*names):
        folder = tmp_path.resolve() / "copy"
        for name in names:
            shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)
        for path in [*folder.rglob("*.json"), *folder.rglob("*.yaml")]:
            path.write_text(path.read_text().replace("/STORED", str(folder)))
        monkeypatch.chdir(folder)

    return copy


@pytest.fixture(params=RELEASES)
def release(request, unpack, cli):
    under, run, steered = RELEASES[request.param]
    unpack(under, f"releases/{request.param}")

    def decode(flags, checkpoint=run, call=cli):
        return call(*f"decode --checkpoint {checkpoint} --prompts prompts.txt {flags}".split())

    return SimpleNamespace(name=request.param, run=run, steered=steered, decode=decode)


def read(name):
    return json.loads(Path(name).read_text())


def tokens(name):
    return [row["token_ids"] for row in tiny.rows(name)]


def steps_of(run):
    return [row["step"] for row in tiny.rows(f"{run}/metrics.jsonl")]


@pytest.mark.parametrize("fixture", ["format-1", "format-2"])
def test_a_run_gives_the_log_probability_and_the_value_that_it_gave(fixture, unpack):
    unpack(fixture)
    assert decoding.probe("run") == pytest.approx(read("probe.json"), abs=1e-4)


@latest_only
def test_so_do_a_run_and_an_export_of_format_3(release):
    for name, stored in read("probes.json").items():
        assert decoding.probe(name) == pytest.approx(stored, abs=1e-4)


def test_a_run_decodes_the_greedy_tokens_that_it_did(release):
    release.decode("--method sample --top_k 1 --output sampled.jsonl")
    assert tokens("sampled.jsonl") == tokens("greedy.jsonl")
    release.decode("--method mcts --simulations 6 --branching 3 --visit_temperature 0 --output m")
    assert tokens("m") == tokens("searched.jsonl")


@latest_only
def test_the_all_token_head_favours_the_tokens_that_it_did(release):
    release.decode("--method guided --strength 20 --min_p 1 --output again.jsonl")
    assert tokens("again.jsonl") == tokens("guided-greedy.jsonl")


@with_exports
def test_an_export_decodes_as_its_run_did(release):
    search = "--method mcts --simulations 6 --branching 3 --visit_temperature 0"
    release.decode(f"{search} --output again.jsonl", checkpoint="export")
    assert tokens("again.jsonl") == tokens("searched.jsonl")


def test_a_run_with_a_python_reward_resumes_on_its_stored_scale(release, cli):
    def scale():
        manifest = read(max(Path(release.run).glob("checkpoints/*/manifest.json")))
        return manifest["reward_mean"], manifest["reward_std"]

    before = scale()
    resumed = cli("train", "--config", f"{release.run}/config.yaml", "--resume", "--steps", 3)
    assert "has changed" not in resumed.err
    assert (steps_of(release.run), scale()) == ([1, 2, 3], before)


@latest_only
def test_a_reward_that_was_known_by_its_bytecode_keeps_its_scale_and_resumes(release, capsys):
    def vowels(completions):
        return tiny.vowels(completions)

    decoder = valuetree.Decoder("in-memory", reward=vowels)
    decoder.generate(["a"], "mcts", simulations=2, guide="reward")
    settings = {"episodes_per_step": 8, "calibration_episodes": 8, "max_new_tokens": 4}
    settings |= {"lora_r": 1, "learning_rate": 1e-2, "steps": 3, "resume": True}
    valuetree.train_ppo("run/base", "prompts.txt", vowels, "in-memory", **settings)
    said = capsys.readouterr().err
    assert "calibrating" not in said
    assert "has changed" not in said
    assert steps_of("in-memory") == [1, 2, 3]


@latest_only
def test_a_file_ranked_by_a_module_is_finished_until_the_module_changes(release, cli, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setitem(sys.modules, "reward", None)  # So that it is forgotten afterwards.
    del sys.modules["reward"]
    flags = "--samples 2 --method best-of-n --candidates 3 --guide reward --reward reward:vowels"
    flags += " --untrained --output by-module.jsonl"
    assert "already finished" in release.decode(flags).err
    Path("reward.py").write_text("def vowels(completions):\n    return [0] * len(completions)\n")
    assert "different reward dependencies" in release.decode(flags, call=cli.fails)


@pytest.mark.parametrize("release", ["dfa07ee"], indirect=True)
def test_a_file_that_was_ranked_by_a_raw_sum_is_refused(release, cli):
    flags = "--checkpoint vowels --prompts prompts.txt --output by-sum.jsonl --method best-of-n"
    flags += " --candidates 3 --guide reward --reward"
    error = cli.fails("decode", *flags.split(), "reward.py:vowels - degenerate")
    assert "different rule for ranking" in error


@latest_only
def test_an_old_kl_is_shown_as_a_bound_only_where_it_is_one(release, cli):
    release.decode("--samples 2 --method best-of-n --candidates 3 --output unfinished-best.jsonl")
    names = ["best.jsonl", "unfinished-best.jsonl", "by-module.jsonl", "finished.jsonl"]
    trained, resumed, untrained, guided = cli.json("evaluate", *names, "--metrics", "kl")
    assert "kl" not in trained
    assert "kl" not in resumed
    assert (untrained["kl"], untrained["kl_is_bound"]) == (pytest.approx(log(3) - 2 / 3), True)
    assert guided["kl"] > 0
    plain, best = read_results(Path("results/results.json"))
    assert (plain["kl"] > 0, best["kl"]) == (True, None)


def test_search_by_a_python_reward_uses_the_stored_scale(release):
    search = f"--method mcts --simulations 2 --guide reward {REWARD}"
    assert "calibrating" not in release.decode(search).err


def test_a_run_of_format_2_takes_more_critic_steps_and_has_a_best(unpack, cli):
    unpack("format-2")
    assert valuetree.Decoder("run/best").generate(["a"], "guided", strength=300, mix="1,2")
    cli("train", "--config", "run/config.yaml", "--resume", "--critic_steps", 2)
    assert steps_of("run") == [1, 2, 3, 4]


def test_a_proxy_of_format_3_gives_the_chances_that_it_gave_and_resumes(unpack, cli):
    def first_choices(name):
        trees = read(f"{name}.trees.json")["trees"].values()
        return {
            (prompt, child["token"]): child["chance"]
            for prompt, own in enumerate(trees)
            for child in own[0]["children"]
        }

    unpack("format-2", "format-3")
    decode = ["decode", "--model", "run/base", "--proxy", "proxy", "--method", "guided"]
    decode += ["--prompts", "prompts.txt", "--samples", 2]
    assert "already finished" in cli(*decode, "--output", "steered.jsonl").err
    cli(*decode, "--output", "again.jsonl")
    assert first_choices("again.jsonl") == pytest.approx(first_choices("steered.jsonl"), abs=1e-3)
    cli("train", "--config", "proxy/config.yaml", "--resume", "--critic_steps", 2)
    assert steps_of("proxy") == [1, 2, 3, 4]


def test_a_finished_file_is_known_as_finished(release, cli):
    flags = f"--samples 2 --method {release.steered} --output finished.jsonl"
    assert "already finished" in release.decode(flags).err
    assert "different seed" in release.decode(f"{flags} --seed 1", call=cli.fails)


@pytest.mark.parametrize("name", ["unfinished", "unfinished-best", "unfinished-steer"])
def test_an_unfinished_file_keeps_its_rows_and_gets_the_rest(release, name):
    method = {
        "unfinished": release.steered,
        "unfinished-best": "best-of-n --candidates 3",
        "unfinished-steer": f"{ROOT}/examples/steer.py:Steer {REWARD}",
    }[name]
    [part] = Path(f"{name}.jsonl.partial").glob("*.jsonl")
    kept = [entry["row"] for entry in tiny.rows(part)]
    said = release.decode(f"--samples 2 --method {method} --output {name}.jsonl").err
    assert "3 of 6 rows are done" in said
    written = {(row["index"], row["sample"]): row for row in tiny.rows(f"{name}.jsonl")}
    assert len(written) == 6
    for row in kept:
        assert written[row["index"], row["sample"]]["token_ids"] == row["token_ids"]


def test_finished_files_are_scored_and_reported(release, cli):
    names = ["finished.jsonl", "steer.jsonl"]
    results = cli.json("evaluate", *names, "--metrics", "length", "reward", *REWARD.split())
    for name, result in zip(names, results, strict=True):
        vowels = tiny.vowels([row["completion"] for row in tiny.rows(name)])
        assert result["reward"] == pytest.approx(sum(vowels) / 6)
        assert result["rows_per_token"]["policy"] > 0
    cli("report", ".")
    assert '"trees":' in Path("report.html").read_text()


def test_a_comparison_is_run_again_on_its_stored_files(release, cli):
    before = [result["reward"] for result in read("results/results.json")["results"]]
    assert cli("compare", "--config", "compare.yaml").err.count("already finished") == 2
    assert [result["reward"] for result in read("results/results.json")["results"]] == before


@latest_only
def test_a_tuned_config_decodes_with_its_settings(release, cli):
    decode = ["decode", "--config", "tuned.yaml", "--prompts", "prompts.txt", "--output"]
    assert "already finished" in cli(*decode, "tuned.jsonl").err
    cli(*decode, "again.jsonl")
    assert read("again.jsonl.meta.json")["settings"]["strength"] == 16


def test_a_sheet_is_read_with_its_key(release, cli):
    filled = Path("sheet.csv").read_text("utf-8").replace("”,\n", "”,A\n")
    Path("filled.csv").write_text(filled, "utf-8")
    sides = [pair["first_is"] for pair in read("key.json")["pairs"].values()]
    result = cli.json("ab-results", "filled.csv", "--key", "key.json")
    assert result["judged"] == 6
    assert result["win"] == pytest.approx(100 * sides.count("a") / 6)
