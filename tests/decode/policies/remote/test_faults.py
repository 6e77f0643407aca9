"""A server's failure is never taken for an answer."""

from random import Random

import pytest

from tests.support import tiny
from tests.support.mock_server import FAULTS, ODD_BODIES, SLOW_FAULTS
from valuetree import Decoder
from valuetree.errors import ValuetreeError

DECODINGS = [
    ("text", "sample", {}),
    ("text", "vote", {"chat": True, "candidates": 2}),
    ("text", "block-search", {"guide": "reward", "block_tokens": 2, "candidates": 2}),
    ("tokens", "sample", {"ban_eos": True}),
    ("tokens", "sample", {"temperature": 0.5, "kl": True}),
    ("tokens", "greedy", {}),
]


def rows(server, kind, method, settings, **options):
    if kind == "tokens":
        server.owner, server.tokenizer = "vllm", tiny.tokenizer()
    decoder = Decoder(
        server=server.url, tokenizer=server.tokenizer, reward=tiny.vowels, concurrency=2, **options
    )
    return decoder.decode(tiny.PROMPTS[:2], method, max_new_tokens=4, **settings)


@pytest.mark.parametrize("number", range(len(DECODINGS)))
def test_under_random_faults_the_rows_are_an_unbroken_runs_or_it_fails(server, waits, number):
    rng = Random(number)
    expected = rows(server, *DECODINGS[number])
    of_the_list = []

    def fail_to_list(path, body):
        return of_the_list.pop() if path == "/v1/models" and of_the_list else None

    server.intercept = fail_to_list
    outcomes = []
    for _ in range(16):
        of_the_list[:] = [(rng.choice([200, 503]), rng.choice([*ODD_BODIES.values()]))]
        del of_the_list[: rng.random() < 0.7]
        server.faults = [rng.choice(FAULTS) if rng.random() < 0.4 else None for _ in range(12)]
        try:
            found = rows(server, *DECODINGS[number], server_retries=rng.choice([0, 1, 12]))
        except ValuetreeError:
            outcomes.append("failed")
        else:
            assert found == expected
            outcomes.append("equal")
    assert set(outcomes) == {"failed", "equal"}


@pytest.mark.parametrize("decoding", [DECODINGS[0], DECODINGS[3]], ids=["text", "tokens"])
def test_each_fault_is_retried(server, waits, decoding):
    expected = rows(server, *decoding)
    server.faults = [None, None, *FAULTS] if decoding[0] == "tokens" else [*FAULTS[:-1]]
    assert rows(server, *decoding, server_retries=len(FAULTS)) == expected
    assert (server.faults, len(waits)) == ([], len(FAULTS) - (decoding[0] == "text"))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("abort", "finish_reason abort"),
        ("cut", "cut a text at 2 of 4 tokens"),
        ("another model", "other weights"),
        ("an error", "overloaded"),
        ("garbage", r"did not answer as expected: check server \(<html>\[31mhello\)"),
    ],
)
def test_a_lasting_fault_is_named(server, waits, fault, cause):
    decoder = Decoder(server=server.url)
    decoder.generate(["a"])
    server.faults = [fault] * 6
    with pytest.raises(ValuetreeError, match=cause):
        decoder.generate(["a"], max_new_tokens=4)


@pytest.mark.parametrize("fault", SLOW_FAULTS)
def test_the_timeout_is_for_the_whole_answer(server, fault):
    decoder = Decoder(server=server.url, server_timeout=0.5, server_retries=0)
    server.faults = [fault]
    with pytest.raises(ValuetreeError, match="server_timeout"):
        decoder.generate(["a"])


def test_waits_double_or_are_as_long_as_the_server_says(server, waits):
    server.faults = [429, 500, "drop", 503]
    Decoder(server=server.url).generate(["a"])
    assert waits == [2.5, *(pytest.approx(each, rel=0.21) for each in (1.25, 2.5, 5))]


@pytest.mark.parametrize(
    "cards",
    [
        [{"id": "words", "meta": {"n_ctx": -1}}],
        [{"id": "words", "max_model_len": "long"}],
        [3],
        {"id": []},
    ],
)
def test_an_odd_list_of_models_is_one_line(server, waits, cards):
    server.intercept = lambda path, body: (200, {"data": cards})
    with pytest.raises(ValuetreeError, match="did not answer as expected"):
        Decoder(server=server.url)


def test_a_file_belongs_to_the_weights_that_wrote_it(server, assets, cli, tmp_path):
    server.owner, server.tokenizer = "vllm", tiny.tokenizer()
    command = ["decode", "--server", server.url, "--tokenizer", assets.gpt2, "--method", "sample"]
    command += ["--prompts", assets.prompts, "--output", tmp_path / "out.jsonl"]
    cli(*command)
    server.weights = 0.01  # As rounding may do.
    assert "already finished" in cli(*command).err
    server.weights = 1
    assert "different weights on the server" in cli.fails(*command)
