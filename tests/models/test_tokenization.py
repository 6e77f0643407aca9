"""A chat model gets the tokens that it was trained to see, and stops at the end of its turn."""

import copy
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers.processors import TemplateProcessing

import valuetree
from tests.support import tiny
from valuetree.data.prompts import Prompt, as_chats, from_memory
from valuetree.models.tokenization import Tokenization, render_chat
from valuetree.runtime.settings import ChatSettings

QUESTION = {"role": "user", "content": "hi"}
ANSWER = {"role": "assistant", "content": "yo"}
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
        (
            "hi",
            {"chat": True, "chat_template_kwargs": '{"think": true}'},
            "think,user: hi<end>assistant: ",
        ),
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


@pytest.mark.parametrize("rows", [tiny.VOCABULARY - 2, tiny.VOCABULARY + 6])
def test_without_weights_it_knows_the_same(rows):
    model = tiny.language_model("llama", vocab_size=rows, eos_token_id=[0, 5])
    whole = Tokenization(tiny.tokenizer(), model)
    for generation_config in (model.generation_config, None):
        light = Tokenization.from_configs(tiny.tokenizer(), model.config, generation_config)
        assert (light.stop, light.window, light.silent) == ({0, 5}, 128, whole.silent)
        assert light.size == whole.size == min(rows, tiny.VOCABULARY)


def test_threads_share_a_tokenizer_that_was_saved_with_truncation():
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.backend_tokenizer.enable_truncation(2)
    tokenization = Tokenization.from_configs(tokenizer, tiny.config("gpt2"))
    assert tokenizer.backend_tokenizer.truncation is None

    def round_trip(text):
        return tokenization.completion([3], tokenization.encode(Prompt(text), 0))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(round_trip, tiny.PROMPTS * 20)) == tiny.PROMPTS * 20


@pytest.mark.parametrize("text", ["s", " sat", "t sat", "漢"])
@pytest.mark.parametrize("content", ["cat ca", [QUESTION], [QUESTION, ANSWER]])
def test_a_completion_that_is_given_as_text_gains_no_space(content, text):
    tokenizer = tiny.sentencepiece_like()
    tokenizer.chat_template = tiny.TEMPLATE
    tokenization = Tokenization.from_configs(tokenizer, tiny.config("llama", vocab_size=260))
    ids = tokenization.encode(Prompt(content), 0)
    tokens = tokenization.continuation(Prompt(content), ids, text)
    assert tokenization.completion(ids, tokens) == text


def test_an_answer_finishes_the_message_that_a_prefill_began():
    tokenizer = with_template("{{ messages[-1].thought }}" + tiny.TEMPLATE)
    begun = Prompt([QUESTION, ANSWER | {"thought": "hm,"}])
    assert render_chat(tokenizer, begun, "u") == "hm,user: hi<end>assistant: you<end>"


def test_a_start_token_comes_once_and_no_end_token_closes_a_prompt():
    tokenizer = with_template("<eos>" + tiny.TEMPLATE)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<eos> $A <eos>", special_tokens=[("<eos>", 0)]
    )
    text = "<eos>user: hi<end>assistant: "
    assert seen([QUESTION], tokenizer) == seen(text, tokenizer) == text
    assert seen("hi", tokenizer) == "<eos>hi"


def test_a_turn_ends_at_the_templates_token_although_no_config_lists_it(assets):
    decoder = valuetree.Decoder(assets.gpt2)
    chats, texts = (
        decoder.decode(["hi"], samples=30, max_new_tokens=40, chat=chat) for chat in (True, False)
    )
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
                model,
                ["hi"],
                lambda completions: [0] * len(completions),
                tmp_path / "r",
                **settings,
            )
        time.tzset()
    assert len(tiny.rows(run / "metrics.jsonl")) == 2
    assert valuetree.Decoder(run).decode(["hi"])[0]["prompt"] == [
        {"role": "system", "content": "be"},
        QUESTION,
    ]
