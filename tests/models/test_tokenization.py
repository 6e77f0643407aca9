"""A chat model gets the tokens that it was trained to see, and stops at the end of its turn."""

import copy
import time

import pytest
from tokenizers.processors import TemplateProcessing

import valuetree
from tests.support import tiny
from valuetree.data.prompts import as_chats, from_memory
from valuetree.models.tokenization import Tokenization
from valuetree.runtime.settings import ChatSettings

QUESTION, ANSWER = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}


OPTIONS = "{% if tools %}{{ tools[0].name }},{% endif %}{% if think %}think,{% endif %}"


def with_template(template):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template = template
    return tokenizer


def seen(row, tokenizer, **settings):
    [prompt] = as_chats(from_memory([row]), ChatSettings(**settings))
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
