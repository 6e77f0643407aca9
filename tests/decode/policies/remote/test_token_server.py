"""`--server` against `valuetree serve`, which gives tokens as vLLM does."""

import pytest

from tests.support import tiny
from tests.support.serving import serving
from valuetree import Decoder
from valuetree.errors import ValuetreeError
from valuetree.storage.checkpoints import open_checkpoint


@pytest.fixture(scope="module")
def url(assets):
    with serving(model=assets.llama, method="sample") as server:
        yield server.root


@pytest.mark.parametrize(
    ("role", "method", "settings"),
    [
        ("proxy", "guided", {}),
        ("proxy", "sample", {"ban_eos": True, "temperature": 0.7}),
        ("proxy", "best-of-n", {"candidates": 3}),
        ("critic", "guided", {"branching": 5, "ban_eos": True, "chat": True}),
        ("critic", "greedy", {"stop": "e"}),
        ("critic", "mcts", {"simulations": 3, "prior_temperature": 1}),
    ],
)
def test_tokens_and_kl_are_the_local_ones(url, assets, run, role, method, settings):
    decoders = (
        Decoder(server=url, concurrency=4, **{role: run}),
        Decoder(assets.llama, **{role: run}),
    )
    found, expected = (each.decode(tiny.PROMPTS, method, kl=True, **settings) for each in decoders)
    assert found == [row | {"kl": pytest.approx(row["kl"], abs=1e-3)} for row in expected]


def test_an_adapter_a_run_and_an_export_steer_it_together(url, assets, run, cli, tmp_path):
    cli("export", "--checkpoint", run, "--output_dir", tmp_path / "export")
    proxy = {"adapter": open_checkpoint(run).policy, "run": run, "export": tmp_path / "export"}
    settings = {"dial": {"adapter": 2, "export": 3}, "kl": True}
    expected = Decoder(assets.llama, proxy=run).decode(tiny.PROMPTS, "sample", dial=6, kl=True)
    remote = Decoder(server=url, proxy=proxy)
    found = remote.decode(tiny.PROMPTS, "sample", **settings)
    assert found == [row | {"kl": pytest.approx(row["kl"], abs=1e-3)} for row in expected]
    expected = Decoder(assets.llama, proxy=proxy).generate(tiny.PROMPTS, "guided", **settings)
    assert remote.generate(tiny.PROMPTS, **settings) == expected


@pytest.mark.parametrize("method", ["sample", "best-of-n", "block-search", "vote"])
def test_blocks_that_leave_no_choice_are_the_greedy_tokens(url, assets, run, method):
    settings = {"block_tokens": 2} if method == "block-search" else {}
    settings |= {"candidates": 2} if method != "sample" else {}
    found = Decoder(server=url, critic=run).decode(tiny.PROMPTS, method, top_k=1, **settings)
    assert found == Decoder(assets.llama, critic=run).decode(tiny.PROMPTS, "greedy")


def test_the_kl_of_a_temperature_comes_with_the_block(url, assets):
    settings = {"max_new_tokens": 1, "temperature": 0.5, "top_k": 8, "ban_eos": True, "kl": True}
    [found] = Decoder(server=url, tokenizer=assets.llama).decode(["a"], **settings)
    [expected] = Decoder(assets.llama).decode(["a"], **settings)
    assert found["kl"] == pytest.approx(expected["kl"], abs=1e-4)
    assert found["kl"] > 0.01
    assert found["kl_candidates"] == 8


def test_what_it_cannot_give_is_refused(url, assets, run, tmp_path):
    with pytest.raises(ValuetreeError, match="prior_temperature 1"):
        Decoder(server=url, critic=run).generate(["a"], "mcts")
    tiny.tokenizer(tiny.LETTERS[::-1]).save_pretrained(tmp_path)
    with pytest.raises(ValuetreeError, match="tokenizer is not that of the server"):
        Decoder(server=url, tokenizer=tmp_path)
    with serving(model=assets.llama, method="sample", max_logprobs=4) as server:
        decoder = Decoder(server=server.url, critic=run)
        with pytest.raises(ValuetreeError, match="start it with --max_logprobs 30"):
            decoder.generate(["a"], "guided")
        assert "kl" not in decoder.decode(["a"], temperature=0.5, kl=True)[0]


def test_the_servers_own_defaults_change_nothing(assets):
    settings = {"top_k": 1, "max_new_tokens": 30}
    expected = Decoder(assets.llama).decode(tiny.PROMPTS, **settings)
    assert any(row["token_ids"][-1] == tiny.EOS for row in expected)
    own = {"stop": list(tiny.LETTERS[:16]), "ban_eos": True, "proxy": "prompt:be brief", "dial": 9}
    with serving(model=assets.llama, typical_p=0.2, **own) as server:
        assert Decoder(server=server.url).decode(tiny.PROMPTS, **settings) == expected


def test_weights_that_change_under_a_decoder_are_refused(assets, waits):
    with serving(model=assets.llama) as server:
        decoder = Decoder(server=server.url)
        server.models._policy = server.models._policy._replace(fingerprint="later")
        with pytest.raises(ValuetreeError, match="other weights"):
            decoder.generate(["a"])
