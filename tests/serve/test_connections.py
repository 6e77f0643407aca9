"""No client is waited for without end, and none learns of another's prompts."""

import json
import socket
import threading

import pytest

from tests.support.serving import wait_until
from valuetree.decode.methods.sample import Greedy

LONG = {"prompt": "a", "n": 8, "max_tokens": 30, "logprobs": 34, "ignore_eos": True}


def client_that_sent(served, body, missing=0):
    content = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: here\r\nContent-Length: {len(content)}"
    whole = f"{head}\r\n\r\n{content}".encode()
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.connect(("127.0.0.1", served.http.base_url.port))
    client.sendall(whole[: len(whole) - missing])
    return client


@pytest.mark.parametrize(
    ("body", "missing"),
    [({}, 20), ({}, 1), (LONG, 0), (LONG | {"stream": True}, 0)],
    ids=["head", "body", "response", "stream"],
)
def test_a_client_that_stalls_is_dropped(serving_gpt2, body, missing):
    with serving_gpt2(client_timeout=0.2) as served:
        served.listening.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
        connections = served.server.http.server_state.connections
        with client_that_sent(served, body, missing):
            wait_until(lambda: connections)
            wait_until(lambda: not connections)
        wait_until(lambda: not served.metric("valuetree_requests_in_hand"))


def test_the_time_that_an_answer_takes_is_not_held_against_the_client(serving_gpt2, monkeypatch):
    def slow(self, node, search):
        threading.Event().wait(0.6)
        return (yield from decode(self, node, search))

    decode = Greedy.decode
    with serving_gpt2(client_timeout=0.2) as served:
        monkeypatch.setattr(Greedy, "decode", slow)
        assert served.ask(model="greedy", prompt="a")["choices"]


def test_an_upload_counts_against_the_limit_and_holds_up_no_shutdown(serving_gpt2):
    with serving_gpt2(max_requests=1, shutdown_timeout=1) as served:
        client = client_that_sent(served, {}, missing=1)
        wait_until(lambda: served.metric("valuetree_requests_in_hand"))
        assert served.post(prompt="a").status_code == 429
        served.server.http.should_exit = True
        served.thread.join(20)  # Sooner than the client would be dropped.
        assert not served.thread.is_alive()
    client.close()


@pytest.mark.parametrize(
    ("flags", "headers", "unsalted"),
    [
        ({}, {}, ""),
        ({}, {"X-Forwarded-For": "127.0.0.1"}, None),
        ({"share_prompts": False}, {}, None),
        ({"host": "0.0.0.0"}, {}, None),  # The test's socket is still on loopback.
        ({"host": "0.0.0.0", "share_prompts": True}, {}, ""),
    ],
)
def test_who_shares_the_prompt_cache(serving_gpt2, monkeypatch, flags, headers, unsalted):
    def note(self, node, search):
        salts[node.prefix.task.prompt.text] = node.prefix.task.cache_salt
        return decode(self, node, search)

    decode = Greedy.decode
    salts = {}
    with serving_gpt2(**flags) as served:
        monkeypatch.setattr(Greedy, "decode", note)
        served.http.headers.update(headers)
        for prompt, salt in {"a": None, "b": "", "c": "mine"}.items():
            served.ask(model="greedy", prompt=prompt, max_tokens=1, cache_salt=salt)
    assert salts == {"a": unsalted, "b": unsalted, "c": "mine"}
