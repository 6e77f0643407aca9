"""Stop texts and streams."""

from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st

import valuetree
from tests.support import tiny
from tests.support.toy import Toy
from valuetree.decode.answers import Models
from valuetree.decode.driver import Driver
from valuetree.decode.engine import Job
from valuetree.decode.methods.registry import METHODS
from valuetree.decode.methods.sample import Greedy
from valuetree.decode.prefix import Task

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
