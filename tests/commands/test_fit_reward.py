"""`valuetree fit-reward`, and the reward that it writes."""

import json
import shlex
from itertools import product

import pytest
import transformers
from safetensors import SafetensorError

from tests.support import families, tiny
from valuetree.data.prompts import from_memory
from valuetree.models.structure import input_embeddings
from valuetree.rewards.reward import RewardInput
from valuetree.rewards.specs import load_reward
from valuetree.runtime.settings import Runtime

TOPICS = ["".join(letters) for letters in product("abcdefg", "hijklmn")]
PAIRS = [{"instruction": topic, "chosen": "yy", "rejected": "zz"} for topic in TOPICS]
LABELLED = [{"text": topic, "label": "h" < topic[1] < "l"} for topic in TOPICS]


@pytest.fixture
def flags(tmp_path):
    def call(rows, model, rate=0.01):
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        places = ["--data", tmp_path / "rows.json", "--output_dir", tmp_path / "my reward"]
        return ["fit-reward", *places, "--model", model, "--learning_rate", rate]

    return call


@pytest.fixture
def trained_on(monkeypatch):
    """The examples that a trainer is given."""
    examples = []
    train = transformers.Trainer.train

    def spy(trainer):
        examples.extend(trainer.train_dataset)
        return train(trainer)

    monkeypatch.setattr(transformers.Trainer, "train", spy)
    return examples


@pytest.mark.parametrize(
    ("model", "column"),
    [("classifier", "instruction"), ("llama", "instruction"), ("gpt2", "prompt")],
)
def test_a_reward_reads_chats_as_it_read_its_pairs(
    assets, cli, flags, trained_on, tmp_path, model, column
):
    gap = "\n\n" if column == "prompt" else ""
    rows = [{column: topic + gap, "chosen": "yy", "rejected": "zz"} for topic in TOPICS]
    printed = cli(*flags(rows, getattr(assets, model)))
    assert printed.out.splitlines()[:2] == [
        "held-out accuracy: 100.0% [100.0%, 100.0%] on 10 rows",
        "the longer one wins: 50.0%",
    ]
    assert "warning" not in printed.err
    assert ("--chat" in printed.out) == (column == "instruction")

    reward = load_reward(f"model:{tmp_path}/my reward", Runtime())
    read = []
    reward.parts[0].reward.model.register_forward_pre_hook(
        lambda module, _, inputs: read.extend(inputs["input_ids"].tolist()), with_kwargs=True
    )
    chats = from_memory([[{"role": "user", "content": topic}] for topic in TOPICS])
    chosen = reward([RewardInput(chat, "yy") for chat in chats])
    assert sum(example["chosen_ids"] in read for example in trained_on) == 39
    rejected = reward([RewardInput(chat, "zz") for chat in chats])
    threshold = float(printed.out.partition("--goal_threshold ")[2].split()[0])
    assert rejected[0].value < threshold < chosen[0].value


def test_labels_give_a_reward_that_the_printed_command_trains_on(assets, cli, flags, tmp_path):
    rows = [
        {"text": f"{topic} {word}", "label": label}
        for topic in TOPICS
        for word, label in (("yy", "Kind"), ("zz", "rude"))
    ]
    printed = cli(*flags(rows, assets.classifier), "--label", "kind", "--batch_size", 5).out
    assert "held-out accuracy: 100.0%" in printed
    assert "the commonest label: " in printed
    [prompt] = from_memory([""])
    reward = load_reward(f"classifier:{tmp_path}/my reward:wanted", Runtime())
    goals = [
        each.goal for each in reward([RewardInput(prompt, text) for text in ("ah yy", "ah zz")])
    ]
    assert goals == [True, False]

    blanks = {"MODEL": assets.gpt2, "FILE": assets.prompts, "RUN": tmp_path / "run"}
    words = [
        blanks.get(word, word) for word in shlex.split(printed.partition("next: valuetree")[2])
    ]
    assert f"model:{tmp_path}/my reward@completion" in words
    cli(*words, "--steps", 1, "--episodes_per_step", 4, "--calibration_episodes", 4)
    assert "goal_rate" in tiny.rows(tmp_path / "run/metrics.jsonl")[0]


def test_pairs_that_contradict_each_other_draw_a_warning(assets, cli, flags):
    rows = [
        {"prompt": topic, "chosen": chosen, "rejected": rejected}
        for topic in TOPICS
        for chosen, rejected in ("yz", "zy")
    ]
    printed = cli(*flags(rows, assets.classifier), "--epochs", 1)
    assert "held-out accuracy: 50.0%" in printed.out
    assert "learnt nothing" in printed.err
    assert "no space between" in printed.err


@pytest.fixture
def fit(assets, flags):
    return [*flags(PAIRS[:10], assets.classifier), "--epochs", 1]


def raising(error):
    def call(*arguments, **others):
        raise error

    return call


def test_nothing_is_overwritten_or_left_half_written(cli, fit, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "train", raising(KeyboardInterrupt()))
    cli(*fit, expected=130)
    assert not (tmp_path / "my reward").exists()
    (tmp_path / "my reward").mkdir()
    (tmp_path / "my reward/notes.txt").write_text("mine")
    assert "exists: choose another" in cli.fails(*fit)
    assert (tmp_path / "my reward/notes.txt").read_text() == "mine"


def loads(folder):
    return load_reward(f"model:{folder}", Runtime())([RewardInput(*from_memory(["a"]), "b")])


def test_the_model_stays_if_measuring_it_fails(cli, fit, tmp_path, monkeypatch):
    monkeypatch.setattr("valuetree.commands.fit_reward._measure", raising(KeyError("odd")))
    assert f"the model is in {tmp_path}/my reward" in cli.fails(*fit)
    assert loads(tmp_path / "my reward")


def test_a_file_that_appears_in_the_folder_costs_neither(cli, fit, tmp_path, monkeypatch):
    mine = tmp_path / "my reward/config.json"
    monkeypatch.setattr(transformers.Trainer, "train", lambda _: mine.write_text("mine"))
    assert loads(cli.fails(*fit).partition("its files are in ")[2].strip())
    assert mine.read_text() == "mine"


def test_on_a_full_disk_the_model_goes_where_there_is_room(cli, fit, tmp_path, monkeypatch):
    save = transformers.PreTrainedModel.save_pretrained

    def save_unless_full(model, folder):
        save(model, folder)
        if "my reward" in str(folder):
            raise SafetensorError("No space left on device")

    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", save_unless_full)
    message = cli.fails(*fit)
    assert "No space left" in message
    assert loads(message.partition("the trained model is in ")[2].strip())
    assert not (tmp_path / "my reward").exists()


@pytest.mark.parametrize(
    ("family", "rows"),
    [("granite", PAIRS), ("gemma3", PAIRS), ("mistral3", LABELLED), ("qwen3_5", LABELLED)],
)
def test_a_wrapped_model_and_one_with_no_classifier_class_train(cli, flags, tmp_path, family, rows):
    start = families.build(family)
    cli(*flags(rows, tiny.save(start, tmp_path / "start"), rate=1e-9), "--epochs", 1)
    trained = load_reward(f"model:{tmp_path}/my reward", Runtime()).parts[0].reward.model
    assert input_embeddings(trained).allclose(input_embeddings(start), atol=1e-5)


def test_rows_that_cannot_be_learnt_from_are_refused_before_a_model_loads(cli, flags):
    assert "9 usable rows" in cli.fails(*flags(PAIRS[:9], "unloaded"))
    assert "drop --label" in cli.fails(*flags(PAIRS, "unloaded"), "--label", "a")
    rare = [{"text": topic, "label": topic == "ah"} for topic in TOPICS]
    assert "all wanted or all unwanted" in cli.fails(*flags(rare, "unloaded"))
