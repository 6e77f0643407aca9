"""`--server` against the real servers."""

import re

import pytest
import urllib3

from tests.servers.conftest import MODEL, PROMPTS
from valuetree import Decoder
from valuetree.errors import ValuetreeError

SHORT = {"max_new_tokens": 6}


@pytest.fixture(scope="module", params=["llama", "vllm"])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def steered(url, proxy):
    return Decoder(server=url, proxy=proxy)


@pytest.fixture(scope="module")
def ranked(url, proxy):
    return Decoder(server=url, critic=proxy)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        # A draw goes by the candidates' order, which a near-tie anywhere among them can change.
        ("guided", {"temperature": 1e-3}),
        ("guided", {"branching": 5}),
        ("greedy", {"ban_eos": True}),
    ],
)
def test_tokens_and_kl_under_a_proxy_are_the_local_ones(steered, local, method, settings):
    prompts = [*PROMPTS[:2], "日本語"]  # Its next tokens are parts of characters.
    found = steered.decode(prompts, method, kl=True, **SHORT, **settings)
    expected = local.decode(prompts, method, kl=True, **SHORT, **settings)
    assert [row["token_ids"] for row in found] == [row["token_ids"] for row in expected]
    assert [row["kl"] for row in found] == pytest.approx([row["kl"] for row in expected], abs=0.1)


@pytest.mark.parametrize("method", ["best-of-n", "block-search", "vote"])
def test_blocks_that_leave_no_choice_are_the_greedy_text(ranked, method):
    settings = {"block_tokens": 4, "num_beams": 1} if method == "block-search" else {}
    found = ranked.generate(PROMPTS[:2], method, candidates=2, top_k=1, **SHORT, **settings)
    assert found == Decoder(MODEL).generate(PROMPTS[:2], "greedy", **SHORT)


def test_samples_differ_and_follow_their_seed(ranked):
    settings = SHORT | {"samples": 3, "temperature": 0.8, "top_k": 5, "ban_eos": True, "kl": True}
    rows = ranked.decode(PROMPTS[:1], **settings)
    assert len({row["completion"] for row in rows}) > 1
    assert all(0 < row["kl"] < 1 and len(row["token_ids"]) == 6 for row in rows)
    assert ranked.generate(PROMPTS[:1], **settings) == [row["completion"] for row in rows]


def test_llama_server_needs_no_tokenizer_to_give_text(llama):
    found = Decoder(server=llama).generate(PROMPTS[:2], top_k=1, **SHORT)
    assert found == Decoder(MODEL).generate(PROMPTS[:2], "greedy", **SHORT)


def test_llama_server_reads_each_token_once_even_with_more_prompts_than_slots(llama, proxy):
    def tokens_read():
        metrics = urllib3.request("GET", f"{llama}/metrics").data.decode()
        return float(re.search(r"^llamacpp:prompt_tokens_total (\S+)", metrics, re.M)[1])

    openings = ["One", "Two", "Red", "Blue", "Cats", "Dogs", "Rain", "Snow"]
    prompts = [f"{opening} and all that, as we know, is" for opening in openings]
    decoder = Decoder(server=llama, proxy=proxy)
    before = tokens_read()
    decoder.generate(prompts, "guided", max_new_tokens=10, ban_eos=True)
    assert tokens_read() - before <= len(prompts) * (10 + 10)


def test_vllm_is_refused_with_the_flag_that_would_help(vllm, proxy):
    decoder = Decoder(server=vllm, critic=proxy)
    with pytest.raises(ValuetreeError, match="start it with --max-logprobs 100"):
        decoder.generate(PROMPTS, "guided", branching=100)
    with pytest.raises(ValuetreeError, match="has no typical_p"):
        decoder.generate(PROMPTS, typical_p=0.5)
