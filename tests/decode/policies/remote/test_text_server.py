"""`--server` with an endpoint that gives only text."""

import json
import threading

import pytest

from tests.support import tiny
from valuetree import Decoder
from valuetree.decode.methods.base import Method
from valuetree.decode.policies.remote import stand_in_tokens
from valuetree.errors import ValuetreeError

KEY = "sk-never-to-be-seen"


def texts(server):
    return [text for _, text in server.served]


@pytest.mark.parametrize("text", ["", " a  b_c\r\n\t", "漢字。e\u0301🙂\0", "one, two, three."])
@pytest.mark.parametrize("count", [1, 3, 30])
def test_pieces_spell_any_text_exactly(text, count):
    tokens = stand_in_tokens.split(text, count)
    assert len(tokens) == count
    assert stand_in_tokens.spell((), tokens) == text


def test_a_sample_is_one_request_and_has_no_kl(server):
    [row] = Decoder(server=server.url).decode(
        ["Ünïcode"], max_new_tokens=9, temperature=0.5, kl=True
    )
    [(body, text)] = server.served
    assert (body["model"], body["prompt"], body["temperature"]) == ("words", "Ünïcode", 0.5)
    assert (row["completion"], len(row["token_ids"])) == (text, 9)
    assert "kl" not in row


def test_best_of_n_keeps_the_text_that_the_critic_likes_best(server, run):
    decoder = Decoder("words", server=f"{server.url}/v1/", critic=run)
    [best] = decoder.generate(["the cat"], "best-of-n", candidates=6)
    values = Decoder(run).values(["the cat"] * 6, texts(server))
    assert best == max(zip([each[-1] for each in values], texts(server), strict=True))[1]


def test_block_search_goes_on_from_the_best_block(server):
    decoder = Decoder(server=server.url, reward=tiny.vowels)
    settings = {"guide": "reward", "num_beams": 1, "candidates": 3, "max_new_tokens": 6}
    [text] = decoder.generate(["a"], "block-search", block_tokens=4, **settings)
    first, second = server.served[:3], server.served[3:]
    assert [body["max_tokens"] for body, _ in server.served] == [4, 4, 4, 2, 2, 2]
    [start] = {body["prompt"].removeprefix("a") for body, _ in second}
    assert tiny.vowels([start]) == [max(tiny.vowels([block for _, block in first]))]
    assert text in [start + block for _, block in second]


def test_a_block_is_cut_at_its_end_text(server):
    decoder = Decoder(server=server.url, reward=tiny.vowels)
    settings = {"guide": "reward", "num_beams": 1, "candidates": 1, "max_new_tokens": 40}
    [row] = decoder.decode(["a"], "block-search", block_end="\n", **settings)
    lines = ["".join(text.partition("\n")[:2]) for text in texts(server)]
    assert len(lines) > 2
    assert (row["completion"], len(row["token_ids"])) == ("".join(lines), 40)


def test_texts_end_where_the_server_ends_them_or_at_a_stop_text(server):
    decoder = Decoder(server=server.url)
    [text] = decoder.generate(["a"], max_new_tokens=60, stop=".")
    assert text == texts(server)[0].partition(".")[0] != texts(server)[0]
    server.ends_after = 3
    assert decoder.generate(["a"], max_new_tokens=60) == texts(server)[1:]


def test_a_chat_goes_as_messages_until_it_must_be_continued(server, assets, run):
    decoder = Decoder(server=server.url, reward=tiny.vowels)
    assert decoder.generate(["hi"], "vote", chat=True, candidates=3)[0] in texts(server)
    assert server.served[0][0]["messages"] == [{"role": "user", "content": "hi"}]
    with pytest.raises(ValuetreeError, match="give tokenizer"):
        decoder.generate(["hi"], "block-search", chat=True, guide="reward")
    assert len(server.served) == 3
    decoder = Decoder(server=server.url, tokenizer=assets.gpt2, critic=run)
    decoder.generate(["hi"], "block-search", chat=True, block_tokens=2)
    assert server.served[-1][0]["prompt"].startswith("user: hi<end>assistant: ")


class LateOptions(Method):
    """It does not say that it asks for options."""

    def decode(self, node, search):
        [node] = yield from search.sample([node])
        while not node.done:
            options = yield from search.options(node, 2)
            node = node.child(options.tokens[-1])
        return node


@pytest.mark.parametrize("method", ["greedy", "guided", "mcts", "stepwise-value"])
def test_a_method_that_needs_more_is_refused_before_any_work(server, run, method):
    decoder = Decoder(server=server.url, critic=run, reward=tiny.vowels)
    with pytest.raises(ValuetreeError, match=r"gives only text: decode with .* vLLM, llama-server"):
        decoder.generate(["a"], method)
    assert not server.served


def test_a_method_that_declares_nothing_is_refused_when_it_asks(server):
    with pytest.raises(ValuetreeError, match="needs the server's tokens"):
        Decoder(server=server.url).generate(["a"], LateOptions)


def test_mistakes_get_one_line(server, run, assets, cli):
    def fails(*flags, url=server.url, method="sample"):
        return cli.fails("decode", "--server", url, "--prompt", "a", "--method", method, *flags)

    assert "--proxy needs the server's tokens" in fails("--proxy", run)
    assert "--ban_eos needs the server's tokens" in fails("--ban_eos")
    assert "give the run as --critic or --proxy" in fails("--checkpoint", run)
    assert "cannot run with --server" in fails(method="contrastive-search")
    assert "give --critic" in fails(method="best-of-n")
    assert "takes a URL" in fails(url="localhost:8000")
    assert KEY not in fails(url=server.url.replace("//", f"//me:{KEY}@"))
    assert KEY not in fails(url=f"{server.url}?key={KEY}")
    server.models = ["one", "two"]
    assert "give --model NAME, since" in fails()
    local = ["decode", "--model", assets.gpt2, "--prompt", "a", "--method", "sample"]
    assert "is for --server" in cli.fails(*local, "--tokenizer", assets.gpt2)
    assert not server.served


def test_requests_run_side_by_side_within_the_limit(server):
    server.together = threading.Barrier(3)
    Decoder(server=server.url, concurrency=3).generate(["a", "b"], "vote", candidates=6)
    assert (server.most_in_flight, len(server.served)) == (3, 12)


def test_a_refusal_is_not_retried_and_a_decoder_outlives_a_failure(server, waits):
    decoder = Decoder(server=server.url, server_retries=1)
    server.faults = [400, 503, 503]
    with pytest.raises(ValuetreeError, match="answered 400"):
        decoder.generate(["a"])
    assert not waits
    with pytest.raises(ValuetreeError, match="answered 503 to every attempt"):
        decoder.generate(["a"])
    assert decoder.generate(["a"]) == texts(server)


def test_after_a_death_the_same_command_does_the_rest(server, waits, run, assets, cli, tmp_path):
    command = ["decode", "--server", server.url, "--critic", run, "--prompts", assets.prompts]
    command += ["--method", "best-of-n", "--candidates", 2, "--concurrency", 4, "--output"]
    cli(*command, tmp_path / "whole.jsonl")
    server.served.clear()
    server.dies_after = 8
    assert "run the same command again" in cli.fails(*command, tmp_path / "cut.jsonl")
    assert len(waits) <= 4 * 5  # The requests in flight are retried, and no others.
    server.dies_after = None
    assert "4 of 7 rows are done" in cli(*command, tmp_path / "cut.jsonl").err
    assert len(server.served) == 2 * 7
    assert tiny.rows(tmp_path / "cut.jsonl") == tiny.rows(tmp_path / "whole.jsonl")


def test_compare_never_stores_or_prints_the_key(
    server, waits, run, assets, cli, tmp_path, monkeypatch
):
    rows = [
        {"method": "sample"},
        {"method": "best-of-n", "critic": str(run), "candidates": 2},
        {"name": "local", "method": "sample", "checkpoint": str(run)},
    ]
    config = tmp_path / "config.yaml"
    config.write_text(json.dumps({"compare": {"methods": rows}}))
    command = ["compare", "--config", config, "--server", server.url, "--prompts", assets.prompts]
    command += ["--reward", f"classifier:{assets.classifier}:positive", "--metrics", "goal_rate"]
    command += ["--limit", 2, "--output_dir", tmp_path / "results", "--verbose"]
    server.key = KEY
    assert "set VALUETREE_SERVER_KEY" in cli.fails(*command)
    monkeypatch.setenv("VALUETREE_SERVER_KEY", f"{KEY}\n")
    server.faults = [400] * 2
    printed = [*cli(*command, expected=1), *cli(*command)]
    assert "Bearer ***" in printed[1]
    stored = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert (tmp_path / "results/report.html").exists()
    assert not any(KEY in text for text in [*printed, *stored])
    assert len(server.served) == 2 + 2 * 2
