"""A chat model gets the tokens that it was trained to see, and stops at the end of its turn."""

import copy
import json
import time

import pytest
import tiny
import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers.processors import TemplateProcessing

import valuetree
from valuetree.data.prompts import as_chats, from_memory
from valuetree.models.tokenization import Tokenization
from valuetree.rewards.reward import Sample
from valuetree.rewards.specs import load_reward
from valuetree.runtime.settings import Runtime, Turn

QUESTION, ANSWER = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}
OPTIONS = "{% if tools %}{{ tools[0].name }},{% endif %}{% if think %}think,{% endif %}"


def with_template(template):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template = template
    return tokenizer


def seen(row, tokenizer, **settings):
    [prompt] = as_chats(from_memory([row]), Turn(**settings))
    ids = Tokenization(tokenizer, tiny.language_model("gpt2")).encode(prompt, 1)
    return "".join(tokenizer.convert_ids_to_tokens(ids))


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ("hi", {}, "hi"),
        ("hi", {"chat": True}, "user: hi<end>assistant: "),
        ("hi", {"system": "be"}, "system: be<end>user: hi<end>assistant: "),
        ("hi", {"chat": True, "chat_template_kwargs": '{"think": true}'}, "think,user: hi<end>assistant: "),
        ([QUESTION, ANSWER], {}, "user: hi<end>assistant: yo"),
        ([QUESTION, ANSWER], {"chat": True}, "user: hi<end>assistant: "),
        ({"messages": [QUESTION], "tools": [{"name": "add"}]}, {}, "add,user: hi<end>assistant: "),
        (
            {"messages": [QUESTION], "chat_template_kwargs": {"think": False}},
            {"chat_template_kwargs": {"think": True}},
            "user: hi<end>assistant: ",
        ),
        (
            {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]},
            {},
            "user: hi<end>assistant: ",
        ),
    ],
)
def test_what_the_model_sees(row, settings, expected):
    assert seen(row, with_template(OPTIONS + tiny.TEMPLATE), **settings) == expected


def test_a_start_token_comes_once_and_no_end_token_closes_a_prompt():
    tokenizer = with_template("<eos>" + tiny.TEMPLATE)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<eos> $A <eos>", special_tokens=[("<eos>", 0)])
    text = "<eos>user: hi<end>assistant: "
    assert seen([QUESTION], tokenizer) == seen(text, tokenizer) == text
    assert seen("hi", tokenizer) == "<eos>hi"


def test_a_turn_ends_at_the_templates_token_although_no_config_lists_it(assets):
    decoder = valuetree.Decoder(assets.gpt2)
    chats, texts = (decoder.decode(["hi"], samples=30, max_new_tokens=40, chat=chat) for chat in (True, False))
    assert any(row["token_ids"][-1] == 1 for row in chats)
    assert not any(1 in row["token_ids"][:-1] for row in chats)
    assert any(1 in row["token_ids"][:-1] for row in texts)


def test_an_unused_template_and_a_gold_answer_draw_warnings(assets, capsys):
    valuetree.Decoder(assets.gpt2).decode(["hi", [QUESTION, ANSWER]])
    messages = capsys.readouterr().err
    assert "prompt 0 is plain text" in messages
    assert "prompt 1 ends with the assistant" in messages


def test_decoding_inherits_the_chat_settings_and_a_dated_template_resumes(tmp_path, monkeypatch):
    dated = with_template("{{ strftime_now('%A') | lower }}" + tiny.TEMPLATE)
    model = tiny.save(tiny.language_model("gpt2"), tmp_path / "model", dated)
    for steps, zone in ((1, "AAA+12"), (2, "BBB-12")):  # They are always on different days.
        with monkeypatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            settings = tiny.QUICK | {"steps": steps, "system": "be", "resume": True}
            run = valuetree.train_ppo(
                model, ["hi"], lambda completions: [0] * len(completions), tmp_path / "r", **settings
            )
        time.tzset()
    assert len(tiny.rows(run / "metrics.jsonl")) == 2
    assert valuetree.Decoder(run).decode(["hi"])[0]["prompt"] == [{"role": "system", "content": "be"}, QUESTION]


@pytest.mark.parametrize("lora", [False, True])
def test_a_chat_reward_model_that_names_no_labels_scores_the_whole_conversation(tmp_path, lora):
    model = tiny.language_model("llama", 0, transformers.AutoModelForSequenceClassification, num_labels=1)
    if lora:
        model.name_or_path = tiny.save(tiny.language_model("llama"), tmp_path / "base")
        model.model.load_state_dict(tiny.language_model("llama").model.state_dict())
        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    folder = tiny.save(model, tmp_path / "scorer")
    if not lora:
        config = json.loads((tmp_path / "scorer/config.json").read_text())
        del config["id2label"], config["label2id"]
        (tmp_path / "scorer/config.json").write_text(json.dumps(config))
    [score] = load_reward(f"model:{folder}", Runtime())([Sample(*from_memory([[QUESTION]]), "yo")])
    ids = tiny.tokenizer()("user: hi<end>assistant: yo<end>").input_ids
    assert score.value == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-4)


def test_a_reward_models_template_that_refuses_gives_one_line(tmp_path):
    model = tiny.language_model("llama", 0, transformers.AutoModelForSequenceClassification, num_labels=1)
    folder = tiny.save(model, tmp_path, with_template("{{ raise_exception('no system role') }}"))
    with pytest.raises(valuetree.ValuetreeError, match=r"chat template refuses.*no system role"):
        load_reward(f"model:{folder}", Runtime())([Sample(*from_memory([[QUESTION]]), "yo")])
