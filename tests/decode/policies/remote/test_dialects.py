"""Servers that refuse our fields, have defaults of their own, or lack something."""

import pytest

from tests.support import tiny
from valuetree import Decoder
from valuetree.errors import ValuetreeError


def test_an_unknown_server_gets_no_neutral_filter(server):
    Decoder(server=server.url).generate(["a"], top_p=1, top_k=0)
    assert server.served[0][0].keys() == {"model", "prompt", "max_tokens", "seed", "temperature"}


@pytest.mark.parametrize(("owner", "off"), [("vllm", -1), ("sglang", -1), ("llamacpp", 0)])
def test_a_known_servers_own_filters_are_turned_off(server, owner, off):
    server.owner = owner
    Decoder(server=server.url).generate(["a"], min_p=0.1)
    assert {"top_k": off, "top_p": 1, "min_p": 0.1}.items() <= server.served[0][0].items()


@pytest.mark.parametrize(
    ("field", "status", "error"),
    [
        ("seed", 400, [{"error": {"message": 'Unknown name "seed": Cannot find field.'}}]),
        ("stop", 400, {"error": {"message": "Unsupported parameter: 'stop'"}}),
        ("temperature", 422, {"error": "`temperature` is not allowed"}),
        ("max_tokens", 400, {"error": {"message": "No max_tokens: use 'max_completion_tokens'"}}),
    ],
)
def test_a_refused_field_is_dropped_or_renamed_once(server, caplog, field, status, error):
    refusals = []

    def refuse(path, body):
        if field in body:
            refusals.append(body)
            return status, error
        if "max_completion_tokens" in body:
            body["max_tokens"] = body.pop("max_completion_tokens")

    server.intercept = refuse
    decoder = Decoder(server=server.url, concurrency=1)
    texts = decoder.generate(["a", "b"], max_new_tokens=30, stop=".", chat=True)
    assert texts == [text.partition(".")[0] for _, text in server.served]
    assert (len(refusals), server.served[0][0]["max_tokens"]) == (1, 30)
    assert caplog.text.count("takes no seed") == (field == "seed")


@pytest.mark.parametrize("field", ["temperature", "max_tokens"])
def test_what_the_user_asked_for_is_never_dropped(server, field):
    decoder = Decoder(server=server.url)
    server.intercept = lambda path, body: field in body and (400, f"{field} is too large")
    with pytest.raises(ValuetreeError, match=f"{field} is too large"):
        decoder.generate(["a"], temperature=3)


def test_a_key_that_cannot_list_models_is_enough_with_a_name(server):
    server.intercept = lambda path, body: path == "/v1/models" and (403, {})
    assert Decoder("words", server=server.url).generate(["a"]) == [server.served[0][1]]
    with pytest.raises(ValuetreeError, match="VALUETREE_SERVER_KEY"):
        Decoder(server=server.url)


def test_the_key_of_our_own_server_is_never_sent(server, monkeypatch):
    monkeypatch.setenv("VALUETREE_API_KEY", "ours")
    server.key = "ours"
    with pytest.raises(ValuetreeError, match="answered 401"):
        Decoder(server=server.url)


def test_a_message_in_parts_is_read_and_a_tool_call_is_refused(server):
    decoder = Decoder(server=server.url)
    parts = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "yes"}]
    choice = {"message": {"content": parts}, "finish_reason": "stop"}
    server.intercept = lambda path, body: (200, {"choices": [choice]})
    assert decoder.generate(["a"], chat=True) == ["yes"]
    choice |= {"message": {"content": None}, "finish_reason": "tool_calls"}
    with pytest.raises(ValuetreeError, match="tool call"):
        decoder.generate(["a"], chat=True)


def test_tokens_that_are_listed_by_their_text_are_refused_for_that(server):
    server.owner, server.tokenizer = "sglang", tiny.tokenizer()
    choice = {"finish_reason": "length", "logprobs": {"top_logprobs": [{"7": -1.0}]}}
    server.intercept = lambda path, body: "logprobs" in body and (200, {"choices": [choice]})
    decoder = Decoder(server=server.url, tokenizer=tiny.tokenizer())
    assert decoder.generate(["a"])
    with pytest.raises(ValuetreeError, match="but it names them by their text"):
        decoder.generate(["a"], "greedy")


def test_a_borrowed_tokenizers_template_is_never_used(server, run):
    server.owner, server.tokenizer = "sglang", tiny.tokenizer()
    decoder = Decoder(server=server.url, critic=run)
    assert decoder.generate(["a"])
    with pytest.raises(ValuetreeError, match="give tokenizer"):
        decoder.generate(["a"], chat=True)


def test_ollama_is_asked_by_its_own_routes(server, assets, run):
    asked = []

    def ollama(path, body):
        if path in ("/api/generate", "/api/chat"):
            asked.append((path, body))
            text = {"response": " on"} if "prompt" in body else {"message": {"content": " hi"}}
            return 200, text | {"done_reason": "length", "eval_count": 2}
        return path == "/api/version" and (200, {"version": "0.13.0"})

    server.models, server.intercept = ["tiny:latest", "other:1b"], ollama
    decoder = Decoder("tiny", server=server.url, tokenizer=assets.gpt2, critic=run)
    blocks = {"block_tokens": 2, "num_beams": 1, "candidates": 1}
    decoder.generate(["a"], "block-search", chat=True, max_new_tokens=4, **blocks)
    _, last = asked[-1]
    assert (last["prompt"], last["raw"]) == ("user: a<end>assistant:  on", True)
    assert Decoder("tiny", server=server.url).generate(["a"], chat=True, max_new_tokens=2) == [
        " hi"
    ]
    assert {"top_k": 0, "repeat_penalty": 1}.items() <= asked[-1][1]["options"].items()
