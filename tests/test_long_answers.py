"""Stop texts, streaming, `block-search` and `vote`."""

from collections import Counter
from math import inf

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy import Toy

import valuetree
from valuetree.decode.answers import Models
from valuetree.decode.decoder import Driver
from valuetree.decode.engine import Job
from valuetree.decode.methods.block_search import BlockSearch
from valuetree.decode.methods.registry import METHODS
from valuetree.decode.methods.sample import Greedy
from valuetree.decode.methods.vote import Vote
from valuetree.decode.tree import Task

PIECES = ["a", "b", "ab", "ba", "bab", "\n"]


def spell(before, tokens):
    return "".join(PIECES[token] for token in tokens)


@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=12), st.lists(st.text("ab\n", min_size=1, max_size=5), max_size=2)
)
def test_a_stop_text_ends_the_completion_across_tokens_and_never_streams(script, stops):
    policy = Toy(lambda tokens: [0.0 if token == script[len(tokens) - 1] else -inf for token in range(6)])
    driver, task = Driver(Models(policy), Greedy(), 0, 1), Task([0], len(script), stop_texts=stops, spell=spell)
    ends = [end for end in range(1, len(script)) if any(stop in spell((), script[:end]) for stop in stops)]
    [finished] = driver.run([Job(0, task, [0])])
    assert finished.tokens == script[: min(ends, default=None)]
    expected = text = spell((), finished.tokens)
    for stop in stops:
        expected = min(expected, text.partition(stop)[0], key=len)
    assert task.completion(finished.tokens) == "".join(driver.stream(task)) == expected


@pytest.mark.parametrize("method", METHODS)
def test_every_method_stops_and_streams_what_it_generates(run, assets, method):
    decoder, settings = valuetree.Decoder(run, amateur=assets.amateur), {"ban_eos": True, "max_new_tokens": 5}
    [whole], pieces = decoder.generate("we saw", method, **settings), list(decoder.stream("we saw", method, **settings))
    assert "".join(pieces) == whole
    assert len(pieces) > 1 or method in ("best-of-n", "vote", "steer", "block-search", "contrastive-decoding")
    letters = list(tiny.LETTERS[:20])
    rows = decoder.decode(tiny.PROMPTS, method, stop=letters, **settings)
    assert not any(set(row["completion"]) & set(letters) for row in rows)
    assert any(len(row["token_ids"]) < 5 for row in rows)


def test_training_stops_at_the_text_and_decoding_inherits_it(train_flags, cli, tmp_path):
    (tmp_path / "r.py").write_text(
        "def reward(completions):\n    assert not any(set(each) & set('e\\n') for each in completions)\n"
        "    return list(map(len, completions))\n"
    )
    flags = [
        "--reward",
        f"{tmp_path}/r.py:reward",
        "--max_new_tokens",
        30,
        "--ban_eos",
        "--output_dir",
        tmp_path / "run",
    ]
    cli("train", *train_flags, *flags, "--stop", "e", "--stop", r"\n")
    assert tiny.rows(tmp_path / "run/metrics.jsonl")[0]["length"] < 25
    decoder = valuetree.Decoder(tmp_path / "run")
    assert "e" in "".join(decoder.generate(tiny.PROMPTS, stop=[]))
    [text] = decoder.generate(["a"])
    assert not set(text) & set("e\n")
    assert cli("decode", "--checkpoint", tmp_path / "run", "--prompt", "a", "--method", "sample").out == f"a{text}\n"


class Counting(Toy):
    """Values a text by how many of its tokens are 0."""

    def values(self, prefixes):
        return torch.tensor([float(text.count(0)) for text in self._read(prefixes)])


@pytest.mark.parametrize("blocks", [{"block_tokens": 2}, {"block_end": "\n"}])
def test_block_search_values_whole_blocks_and_keeps_the_best(blocks):
    critic, task = Counting(), Task([1], 8, spell=spell)
    method = BlockSearch(num_beams=2, candidates=100, **blocks)
    [finished] = Driver(Models(Toy(lambda tokens: [0.0, *[-inf] * 4, 0.0]), critic), method, 0, 1).run(
        [Job(0, task, [0])]
    )
    valued = [text[1:] for text in critic.asked]
    assert all(len(text) == 8 or (text[-1] == 5 if "block_end" in blocks else len(text) % 2 == 0) for text in valued)
    assert min(map(len, valued)) == (1 if "block_end" in blocks else 2)
    assert finished.tokens.count(0) == max(text.count(0) for text in valued if len(text) == 8) >= 7


def test_vote_takes_the_commonest_answer_or_the_best_valued():
    def winners(**settings):
        policy = Toy(lambda tokens: [0.0, 0.5, -inf, -inf, -inf, 1.5])  # The likeliest token gives no answer.
        driver = Driver(Models(policy, Counting()), Vote(candidates=300, answer="[ab]", **settings), 0, 8)
        return Counter(each.tokens[0] for each in driver.run([Job(0, Task([1], 1, spell=spell), range(8))]))

    assert winners() == {1: 8}
    assert winners(guide="critic") == {0: 8}


@pytest.mark.parametrize(
    ("pattern", "text", "answer"),
    [
        (None, "3 + 4 is 1,200.0.", "1200"),
        (None, "5-3 is -2.5", "-2.5"),
        (None, "none", None),
        (r"is (\w+)", "is a, is b", "b"),
    ],
)
def test_an_answer_is_the_last_match(pattern, text, answer):
    assert Vote(answer=pattern).answer_in(text) == answer
