"""A bad request gets a 4xx, and costs no other request anything."""

import json
import socket

import openai
import pytest
from pydantic import ValidationError

from tests.support import tiny
from tests.support.serving import serving, wait_until
from valuetree.decode.methods.sample import Greedy
from valuetree.serve.schemas import ChatBody, CompletionBody

CHAT = [{"role": "user", "content": "a"}]
EVERY_TOKEN = {str(token): -100 for token in range(tiny.VOCABULARY)}
BAD = [
    ({"prompt": None}, "prompt"),
    ({"prompt": []}, "at least one"),
    ({"prompt": [[3], []]}, "at least one"),
    ({"prompt": [1, "a"]}, "token ids"),
    ({"prompt": [-1]}, "token ids"),
    ({"prompt": [tiny.VOCABULARY]}, "token ids"),
    ({"prompt": [10**30]}, "token ids"),
    ({"prompt": "a" * 128}, "This model's maximum context length is 128"),
    ({"prompt": "a" * 2**20}, "1024 kB"),
    ({"max_tokens": 128}, "context length is 128"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"n": 0}, "n:"),
    ({"n": 10**30}, "limit of 64"),
    ({"prompt": ["a"] * 33, "n": 2}, "limit of 64"),
    ({"logprobs": 257}, "limit of 256"),
    ({"logprobs": 256, "n": 64, "max_tokens": 100}, "fewer"),
    ({"stop": ["a"] * 17}, "stop"),
    ({"messages": CHAT * 5000}, "at most 4096"),
    ({"messages": CHAT, "tools": [{}] * 2000}, "at most 1024"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": 1e300}, "temperature"),
    ({"strength": 1e308}, "strength"),
    ({"strength": "hard"}, "strength"),
    ({"strength": [1]}, "strength"),
    ({"strenght": 1}, "did you mean strength"),
    ({"confidence": 0.5}, "critic_target"),
    ({"mix": [1, 2]}, "2 weights"),
    ({"mix": [None] * 5000}, "1024 characters"),
    ({"dial": -1}, "dial"),
    ({"dial": {"cold": 1}}, "names no proxy cold"),
    ({"model": "unsteered", "dial": 1}, "no proxy"),
    ({"mix": [1e300]}, "mix"),
    ({"simulations": 3}, "has no simulations"),
    ({"presence_penalty": 3}, "presence_penalty"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"best_of": 2}, "vLLM with the plug-in"),
    ({"tool_choice": "required"}, "vLLM with the plug-in"),
    ({"web_search_options": {"a": 1}}, "vLLM with the plug-in"),
    ({"response_format": {"type": "yaml"}}, "response_format"),
    ({"response_format": {"type": "json_schema"}}, "json_schema.schema"),
    ({"stop_token_ids": [3]}, "stop_token_ids"),
    ({"logit_bias": {"34": 5}}, "from 0 to 33"),
    ({"logit_bias": {"-1": 5}}, "logit_bias"),
    ({"logit_bias": EVERY_TOKEN}, "no token"),
    ({"model": "unsteered", "proxy_strength": 1}, "no proxy"),
    ({"model": "unsteered", "mix": [1]}, "no critic"),
    ({"model": "sample", "typical_p": 1e-60}, "typical_p"),
    ({"model": "mcts", "simulations": 129}, "limit of 128"),
    ({"model": "mcts", "simulations": "5000"}, "limit of 128"),
    ({"model": "mcts", "prior_temperature": 1e-300}, "prior_temperature"),
    ({"model": "block-search", "num_beams": 100}, "times candidates"),
    ({"model": "mcts", "terminal_reward": True}, "would need"),
    ({"model": "mcts", "kl_term": True}, "would need"),
    ({"model": "best-of-n", "guide": "reward"}, "only whoever starts"),
    ({"model": "vote", "answer": "a+"}, "only whoever starts"),
    ({"reward": "mine.py:score"}, "cannot set reward"),
    ({"method": "mine.py:Mine"}, "cannot set method"),
    ({"critic": "folder"}, "cannot set critic"),
    ({"chat_template": "{{ 1 }}"}, "cannot set chat_template"),
]


@pytest.mark.parametrize(("body", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_a_bad_field_is_a_400_that_names_the_cause(served, body, cause):
    response = served.post(**{"prompt": "a"} | body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"[]",
        b"\xff",
        b"[" * 5000,
        b'{"messages": []}',
        b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
        b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}',
        b'{"messages": [{"role": "user", "content": "a"}], "temperature": NaN}',
        b'{"messages": [{"role": "user", "content": "a"}], "strength": Infinity}',
    ],
    ids=range(9),
)
def test_a_body_that_is_no_request_is_a_400(served, content):
    assert served.http.post("/v1/chat/completions", content=content).status_code == 400


def test_neutral_values_and_extreme_ones_that_mean_something_are_taken(served):
    neutral = {"repetition_penalty": 1.0, "frequency_penalty": 0, "logit_bias": {}, "user": "me"}
    neutral |= {"stop_token_ids": [], "reasoning_effort": "none", "use_beam_search": False}
    edges = {"top_k": -1, "top_p": 0, "stop": "", "seed": -1, "suffix": None, "strength": None}
    assert len(set(served.texts(model="sample", prompt="", n=3, **neutral, **edges))) == 1


def test_a_method_that_cannot_run_is_a_404_that_says_why(served):
    with pytest.raises(openai.NotFoundError, match=r"not offered: .*amateur"):
        served.client.chat.completions.create(model="contrastive-decoding", messages=CHAT)


def test_a_missing_route_points_to_the_chats_and_to_vllm(served):
    with pytest.raises(openai.NotFoundError, match=r"/v1/chat/completions.*valuetree\.vllm:Guided"):
        served.client.responses.create(model="default", input="a")


@pytest.mark.parametrize("field", ["prompt", "stop", "logit_bias", "messages", "tools"])
def test_a_long_bad_field_makes_a_few_errors_and_not_one_for_each_item(field):
    bad = dict.fromkeys(map("x{}".format, range(5000))) if field == "logit_bias" else [None] * 5000
    kind, body = (CompletionBody, {}) if field == "prompt" else (ChatBody, {"messages": CHAT})
    with pytest.raises(ValidationError) as raised:
        kind.model_validate_json(json.dumps(body | {field: bad}))
    assert raised.value.error_count() < 5


def test_a_search_past_the_memory_budget_is_a_400_even_as_a_stream(assets):
    with serving(model=assets.gpt2, kv_budget_gb=1e-5) as served:
        response = served.post(prompt="a", max_tokens=100, stream=True)
        assert response.status_code == 400
        assert "budget" in response.text
        assert served.ask(prompt="a", max_tokens=2)["choices"]


def test_a_method_that_fails_ends_only_its_own_request(served, monkeypatch, caplog):
    def fail(self, node, search):
        options = yield from search.options(node, 1)
        search.decide(node.child(options.tokens[0]))
        yield from search.options(node, 2)
        raise KeyError("secret")

    monkeypatch.setattr(Greedy, "decode", fail)
    expected = served.texts(prompt="a", seed=0)
    response = served.post(model="greedy", prompt="a")
    assert (response.status_code, "secret" in response.text) == (500, False)
    assert "secret" in caplog.text
    assert served.chunks(model="greedy", prompt="a")[-1]["error"]["type"] == "server_error"
    assert served.texts(prompt="a", seed=0) == expected


def test_the_key_guards_all_but_health(serving_gpt2, monkeypatch):
    monkeypatch.setenv("VALUETREE_API_KEY", "right")
    with serving_gpt2() as served:
        assert served.ask(prompt="a", max_tokens=1)["choices"]
        with pytest.raises(openai.AuthenticationError):
            served.client.with_options(api_key="wrong").chat.completions.create(
                model="", messages=CHAT
            )
        del served.http.headers["Authorization"]
        statuses = [served.http.get(path).status_code for path in ("/v1/models", "/metrics")]
        assert statuses == [401, 401]
        assert served.http.get("/health").status_code == 200


@pytest.mark.parametrize("stream", ["true", "false"])
def test_a_full_queue_is_a_429_until_a_client_leaves(serving_gpt2, monkeypatch, stream):
    def for_ever(self, node, search):
        while True:
            [child] = yield from search.sample([node])
            search.decide(child)

    with serving_gpt2(max_requests=1) as served:
        monkeypatch.setattr(Greedy, "decode", for_ever)
        body = f'{{"model": "greedy", "prompt": "a", "stream": {stream}}}'
        head = f"POST /v1/completions HTTP/1.1\r\nHost: here\r\nContent-Length: {len(body)}"
        with socket.create_connection(("127.0.0.1", served.http.base_url.port)) as client:
            client.sendall(f"{head}\r\n\r\n{body}".encode())
            wait_until(lambda: served.metric("valuetree_kv_bytes"))
            assert served.post(prompt="a").status_code == 429
        wait_until(lambda: not served.metric("valuetree_kv_bytes"))
        assert served.metric("valuetree_requests_total", model="greedy", status="499") == 1
        assert served.ask(prompt="a")["choices"]
