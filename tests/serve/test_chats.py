"""All of a chat reaches the model, and all of its answer reaches the client."""

import json
from functools import partial

import pytest
from transformers import AutoModelForSequenceClassification

from tests.support import tiny
from tests.support.serving import serving
from valuetree import Decoder
from valuetree.decode.methods.sample import Greedy

HELLO = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": "clock"}}]
MARKERS = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<think>", "</think>", "<call>"]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}<|message|>"
    "{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function.name }}{% endfor %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% if enable_thinking %}<think>{% endif %}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    "{# <|channel|> <|end|> #}"
)
CHANNELS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>ok"
CALL = {"open": "<call>", "close": "<|end|>", "content": "json", "repeats": True}
RESPONSE_TEMPLATE = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": CALL | {"transform": {"type": "function", "function": "{content}"}},
        "content": {},
    },
}
ONE_CALL = '<call>{"name": "clock", "arguments": {"zone": "é"}}<|end|>'


def save(folder, template):
    tokenizer = tiny.byte_level()
    tokenizer.add_special_tokens({"extra_special_tokens": MARKERS})
    tokenizer.chat_template = template
    tokenizer.response_template = RESPONSE_TEMPLATE
    model = tiny.language_model("llama", vocab_size=len(tokenizer), max_position_embeddings=256)
    return tiny.save(model, folder, tokenizer)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("chats"), TEMPLATE)


@pytest.fixture(scope="module")
def chats(folder):
    with serving(model=folder, max_new_tokens=150) as server:
        yield server


@pytest.fixture
def writes(chats, monkeypatch):
    """Has the model `greedy` write a text, and then end."""
    return partial(chats.script, monkeypatch, Greedy)


def seen(server, messages, **body):
    answer = server.ask(messages=messages, max_tokens=1, return_token_ids=True, **body)
    return server.models.tokenization.tokenizer.decode(answer["choices"][0]["prompt_token_ids"])


def test_tools_calls_and_reasoning_reach_the_model(chats):
    call = {"id": "1", "type": "function", "function": {"name": "count", "arguments": "{}"}}
    answer = {"role": "assistant", "content": None, "reasoning": "why", "tool_calls": [call]}
    history = [*HELLO, answer, {"role": "tool", "tool_call_id": "1", "content": "12"}]
    text = seen(chats, history, tools=TOOLS)
    assert [part for part in ("clock", "why", "<call>count", "12") if part not in text] == []
    assert "clock" not in seen(chats, HELLO, tools=TOOLS, tool_choice="none")


def test_a_template_without_tools_answers_but_drops_no_message(served):
    assert seen(served, HELLO, tools=TOOLS) == seen(served, HELLO)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "count"}}]}
    assert "drops the tool_calls" in served.post(messages=[*HELLO, call, *HELLO]).text


@pytest.mark.parametrize(
    "body", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}]
)
def test_thinking_can_be_turned_off(chats, body):
    assert seen(chats, HELLO, **body) == seen(chats, HELLO) + "<think></think>"


@pytest.mark.parametrize("option", [{"chat_template": "{{ 1 }}"}, {"tokenize": True}, {"a": [1]}])
def test_an_option_cannot_replace_the_template(chats, option):
    response = chats.post(messages=HELLO, chat_template_kwargs=option)
    assert (response.status_code, "cannot set" in response.text) == (400, True)


@pytest.mark.parametrize(
    ("written", "body", "thought", "content"),
    [
        (CHANNELS, {}, "hm", "ok"),
        ("<think>hm</think>ok", {}, "hm", "ok"),
        ("hm</think>ok", {"chat_template_kwargs": {"enable_thinking": True}}, "hm", "ok"),
        ("<think>hm", {}, "hm", ""),
        ("ok<call>clock", {}, "", "ok<call>clock"),
        (CHANNELS, {"skip_special_tokens": False}, "", CHANNELS),
    ],
)
def test_thoughts_are_apart_from_the_answer(chats, writes, written, body, thought, content):
    writes(written)
    body = body | {"model": "greedy", "messages": HELLO}
    whole = [chats.ask(**body)["choices"][0]["message"]]
    streamed = [chunk["choices"][0]["delta"] for chunk in chats.chunks(**body)]
    for parts in (whole, streamed):
        assert "".join(part.get("reasoning_content", "") for part in parts) == thought
        assert "".join(part["content"] for part in parts) == content


def through_the_client(server, stream, **body):
    """The choice as the openai package puts it together."""
    completions = server.client.chat.completions
    if not stream:
        return completions.create(**body).choices[0]
    with completions.stream(**body) as events:
        return events.get_final_completion().choices[0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("written", "content", "calls"),
    [
        (f"<think>hm</think>{ONE_CALL}{ONE_CALL}", "", 2),
        (f"wait{ONE_CALL}", "wait", 1),
        ("no call", "no call", 0),
        ('wait\n<call>{"name": "clo', 'wait\n<call>{"name": "clo', 0),
        ('<call>{"name": 3}<|end|> and on', '<call>{"name": 3}<|end|> and on', 0),
    ],
)
def test_tool_calls_come_back_parsed_or_else_as_text(
    chats, writes, stream, written, content, calls
):
    writes(written)
    choice = through_the_client(chats, stream, model="greedy", messages=HELLO, tools=TOOLS)
    message = choice.message
    assert (message.content or "") == content
    assert getattr(message, "reasoning_content", None) == ("hm" if "hm" in written else None)
    found = [(each.function.name, each.function.arguments) for each in message.tool_calls or []]
    assert [(name, json.loads(text)) for name, text in found] == [("clock", {"zone": "é"})] * calls
    assert len({each.id for each in message.tool_calls or []}) == calls
    assert choice.finish_reason == ("tool_calls" if calls else "stop")


def test_a_family_that_transformers_knows_needs_no_response_template(chats, writes, monkeypatch):
    spelling = chats.models.spelling
    monkeypatch.setattr(spelling.tokenizer, "response_template", None)
    text = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    writes(text)
    body = {"model": "greedy", "messages": HELLO, "tools": TOOLS}
    assert chats.ask(**body)["choices"][0]["message"]["content"] == text
    monkeypatch.setattr(spelling, "config", tiny.config("qwen3"))
    [call] = chats.ask(**body)["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "clock", "arguments": "{}"}

    monkeypatch.setattr(
        spelling.tokenizer, "chat_template", TEMPLATE + "<|im_start|>assistant\n\n\n"
    )
    writes("yes")
    assert chats.ask(**body)["choices"][0]["message"]["content"] == "yes"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("stop", "text"), [([], "é 漢ab 東."), (["b 東"], "é 漢a")])
def test_a_chats_tokens_and_bytes_spell_its_answer(chats, writes, stream, stop, text):
    writes("é 漢ab 東.")
    body = {"model": "greedy", "messages": HELLO, "logprobs": True, "stop": stop}
    answers = chats.chunks(**body) if stream else [chats.ask(**body)]
    entries = [each for part in answers for each in part["choices"][0]["logprobs"]["content"]]
    assert "".join(each["token"] for each in entries) == text
    assert b"".join(bytes(each["bytes"]) for each in entries) == text.encode()


@pytest.mark.parametrize("stream", [False, True])
def test_a_completions_tokens_stand_at_their_offsets(chats, writes, stream):
    writes("é<call> ab, c")
    body = {"model": "greedy", "prompt": "<|start|>漢a", "echo": True, "logprobs": 1, "stop": "b,"}
    answers = chats.chunks(**body) if stream else [chats.ask(**body)]
    listed = [answer["choices"][0]["logprobs"] for answer in answers]
    tokens = [token for each in listed for token in each["tokens"]]
    assert "".join(tokens) == "".join(each["choices"][0]["text"] for each in answers)
    assert "".join(tokens) == "<|start|>漢aé a"
    offsets = [offset for each in listed for offset in each["text_offset"]]
    assert offsets == [len("".join(tokens[:place])) for place in range(len(tokens))]


def test_a_client_with_a_small_models_tokenizer_uses_the_servers_template(folder, tmp_path):
    small = save(tmp_path / "small", "{{ messages[0].content }}")
    critic = tiny.language_model(
        "llama", auto=AutoModelForSequenceClassification, num_labels=1, vocab_size=300
    )
    critic.save_pretrained(small)
    settings = {"chat": True, "max_new_tokens": 6}
    with serving(model=folder, system="be brief") as server:
        server.models.by_name = {"large": server.models.by_name["sample"]}
        found = Decoder(server=server.url, critic=small).decode(["hi"], "greedy", **settings)
    assert found == Decoder(folder).decode(["hi"], "greedy", **settings)
