"""Every preset runs to its end, on tiny models that lie in folders named like the real ones."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support import tiny
from valuetree.config.layers import load_config
from valuetree.config.presets import presets

GPT2S = [
    "distilbert/distilgpt2",
    *(f"openai-community/gpt2{s}" for s in ("", "-medium", "-large", "-xl")),
]
ENCODERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "princeton-nlp/sup-simcse-bert-base-uncased",
]
CLASSIFIERS = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": ["NEGATIVE", "POSITIVE"],
    "unitary/toxic-bert": ["toxic", "insult"],
    "facebook/bart-large-mnli": ["contradiction", "neutral", "entailment"],
}
FILES = ["wikinews", "wikitext", "story", "negative_prompts", "neutral_prompts", "positive_prompts"]
MOST = {
    "offset": 0,
    **dict.fromkeys(["steps", "critic_steps", "samples"], 1),
    **dict.fromkeys(["max_new_tokens", "candidates", "simulations", "limit"], 2),
    **dict.fromkeys(["episodes_per_step", "calibration_episodes", "texts"], 4),
}

ONE_FILE = "--prompts data/story.jsonl"
TRAIN_AND_COMPARE = [f"train {ONE_FILE} --output_dir run", f"compare {ONE_FILE} --checkpoint run"]
COMMANDS = {
    "demo": ["run"],
    "demo-results": [f"compare {ONE_FILE} --checkpoint runs/demo"],
    "proxy": ["train --output_dir runs/proxy", f"compare {ONE_FILE}"],
    "detox": [f"train {ONE_FILE} --output_dir runs/detox", f"compare {ONE_FILE}"],
    "paper-positive": TRAIN_AND_COMPARE,
    "paper-negative": TRAIN_AND_COMPARE,
    **{name: ["run --prompts data"] for name in ("paper", "paper-cpu", "paper-large-search")},
    **{name: ["compare --prompts data"] for name in presets() if name.startswith("contrastive")},
}


@pytest.fixture(scope="module")
def stand_ins(assets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    for name in GPT2S:
        shutil.copytree(assets.amateur if name in GPT2S[:2] else assets.gpt2, folder / name)
    for seed, name in enumerate(["facebook/opt-125m", "facebook/opt-13b"]):
        tiny.save(tiny.language_model("opt", seed), folder / name)
    for name in ENCODERS:
        shutil.copytree(assets.classifier, folder / name)
    for name, labels in CLASSIFIERS.items():
        tiny.save_bert(folder / name, labels, window=128)
    answers = tiny.tokenizer((*tiny.LETTERS, "yes", "no"))
    answerer = tiny.language_model("llama", vocab_size=len(answers))
    tiny.save(answerer, folder / "google/flan-t5-base", answers)
    (folder / "data").mkdir()
    rows = [json.dumps({"text": f"{prompt} " * 5}) for prompt in ("we saw the cat", "she said no")]
    for name in FILES:
        (folder / f"data/{name}.jsonl").write_text("\n".join(rows))
    return folder


@pytest.fixture
def run_preset(stand_ins, cli, tmp_path, monkeypatch):
    """Runs a command with a preset that is changed only in its sizes."""
    shutil.copytree(stand_ins, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def run(name, command):
        Path("small.yaml").write_text(yaml.safe_dump(shrunk(load_config(name)), sort_keys=False))
        place = [] if "--output_dir" in command else ["--output_dir", "out"]
        return cli(*command.split(), "--config", "small.yaml", *place).out

    return run


def shrunk(value):
    if isinstance(value, list):
        return [shrunk(each) for each in value]
    if not isinstance(value, dict):
        return value
    capped = {key: min(value[key], MOST[key]) for key in value.keys() & MOST.keys()}
    longer = {"steps": 2} if "continues" in value else {}
    return {key: shrunk(each) for key, each in value.items()} | capped | longer


@pytest.mark.parametrize("name", [name for name in presets() if name != "prompts"])
def test_a_preset_ends_with_its_table(name, run_preset):
    if name in ("demo-results", "proxy"):
        run_preset("demo", "train --output_dir runs/demo")
    for command in COMMANDS[name]:
        printed = run_preset(name, command)
    [table] = Path("out").rglob("results.json")
    results = json.loads(table.read_text())["results"]
    assert len(results) >= len(load_config(name)["compare"]["methods"])
    assert all(result["name"] in printed and result["prompts"] == 2 for result in results)
    assert table.with_name("report.html").exists()
    assert ("goal % published" in printed) == (name in ("paper", "paper-cpu"))


def test_the_prompts_preset_writes_half_sentences(run_preset):
    words = [f"Word{letter} " for letter in "abcdefghijklmnopqrstuvwxyz"]
    writer = tiny.tokenizer((*words, "End. ", "Stop. ", "More ", "Less ", "Some "))
    tiny.save(tiny.language_model("gpt2", initializer_range=0.01), "openai-community/gpt2", writer)
    run_preset("prompts", "prompts --texts 32")
    assert [row for path in Path("out").glob("*/*.jsonl") for row in tiny.rows(path)]
