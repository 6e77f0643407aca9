"""Stop texts and streams."""

from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import valuetree
from tests.support import tiny
from valuetree.data.prompts import Prompt
from valuetree.decode.methods.registry import METHODS
from valuetree.decode.text.from_prompts import to_tasks
from valuetree.decode.text.streaming import TextStream
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Node
from valuetree.models.tokenization import Tokenization
from valuetree.runtime.settings import ChatSettings

PIECES = ["a", "b", "ab", "ba", "bab", "\n"]
TOKENIZERS = [tiny.byte_level, tiny.sentencepiece_like]
PADDING = 299  # The model has this id, and the tokenizers do not.
WORDS = ["a", "b", "ab", " cat", " ", "\n", "漢", "漢a", "é", "😀"]
SILENT = ["<step>", "<other>", PADDING]
PROMPTS = st.sampled_from(["cat", "漢", "cat" + "<other>" * 20, " cat" * 70 + "<step>"])
SCRIPTS = st.lists(st.sampled_from(WORDS + SILENT), min_size=1, max_size=12)
STOPS = st.lists(
    st.lists(st.sampled_from([*WORDS, "<step>"]), min_size=1, max_size=2).map("".join), max_size=3
)


def spell(before, tokens):
    return "".join(PIECES[token] for token in tokens)


@cache
def tokenization_of(make):
    tokenizer = make()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<step>", "<other>"]})
    config = tiny.config("llama", vocab_size=PADDING + 1, max_position_embeddings=512)
    return Tokenization.from_configs(tokenizer, config)


def task_of(make, prompt, stops):
    chat = ChatSettings(chat=False, stop=stops)
    task = to_tasks([Prompt(prompt)], tokenization_of(make), 1, chat)[0]
    return replace(task, max_new_tokens=100)


def tokens_of(make, script):
    tokenization = tokenization_of(make)
    cat = tokenization.encode(Prompt("cat"), 0)
    tokens = []
    for word in script:
        if word == PADDING:
            tokens.append(word)
        elif word in SILENT:
            tokens.append(tokenization.tokenizer.convert_tokens_to_ids(word))
        else:
            tokens += tokenization.continuation(Prompt("cat"), cat, word)
    return tokens


def written(task, script):
    """The tokens that a search keeps of the script, and their stream."""
    node = Node.root(task)
    stream = TextStream(task)
    pieces = []
    for number, token in enumerate(script, 1):
        node = node.child(token)
        pieces.append(stream.piece(node.tokens, node.done or number == len(script)))
        if node.done:
            break
    return node.tokens, "".join(pieces)


def plain_cut(tokenizer, ids, tokens, stops):
    """The text before the first stop text, by decoding everything. None if it holds none."""
    step = tokenizer.convert_tokens_to_ids("<step>")
    heads = []
    for stop in stops:
        shown = [t for t in tokens if t not in tokenizer.all_special_ids or t == step]
        skip = "<step>" not in stop
        before = [token for token in ids if token not in tokenizer.all_special_ids]
        start = len(tokenizer.decode(before))
        text = tokenizer.decode(before + shown, skip_special_tokens=skip)[start:]
        if stop in text:
            heads.append(text.partition(stop)[0].replace("<step>", ""))
    return min(heads, key=len, default=None)


@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=12),
    st.lists(st.text("ab\n", min_size=1, max_size=5), max_size=2),
)
def test_a_stop_text_ends_the_completion_across_tokens_and_never_streams(script, stops):
    task = Task([0], len(script), stop_texts=stops, spell=spell)
    texts = {end: spell((), script[:end]) for end in range(1, len(script))}
    ends = [end for end, text in texts.items() if any(stop in text for stop in stops)]
    tokens, streamed = written(task, script)
    assert tokens == script[: min(ends, default=None)]
    expected = text = spell((), tokens)
    for stop in stops:
        expected = min(expected, text.partition(stop)[0], key=len)
    assert task.completion(tokens) == streamed == expected


@pytest.mark.parametrize("make", TOKENIZERS)
@settings(max_examples=200)
@given(PROMPTS, SCRIPTS, STOPS)
def test_stop_texts_agree_with_a_plain_decode(make, prompt, script, stops):
    task = task_of(make, prompt, stops)
    tokenizer = tokenization_of(make).tokenizer
    script_tokens = tokens_of(make, script)
    expected = "".join(word for word in script if word not in SILENT)
    for end in range(1, len(script_tokens) + 1):
        cut = plain_cut(tokenizer, task.ids, script_tokens[:end], stops)
        if cut is not None:
            expected = cut
            break
    tokens, streamed = written(task, script_tokens)
    assert tokens == script_tokens[:end]
    assert task.completion(tokens) == streamed == expected


@pytest.mark.parametrize("make", TOKENIZERS)
@settings(max_examples=200)
@given(PROMPTS, SCRIPTS, STOPS, st.randoms(use_true_random=False))
def test_a_stream_of_broken_characters_is_the_completion(make, prompt, script, stops, rng):
    kept = [token for token in tokens_of(make, script) if rng.random() < 0.8]
    task = task_of(make, prompt, stops)
    tokens, streamed = written(task, [*kept, tiny.EOS])
    assert streamed == task.completion(tokens)


@pytest.mark.parametrize("make", TOKENIZERS)
def test_a_broken_character_leaves_its_neighbours_whole(make):
    task = task_of(make, "漢", [])
    whole = tokens_of(make, ["é"])
    stray = tokens_of(make, ["😀"])[:1]
    assert task.completion(whole + stray + whole + stray) == "é\ufffdé\ufffd"


@pytest.mark.parametrize("make", TOKENIZERS)
def test_a_stop_text_is_found_across_any_number_of_silent_tokens(make):
    script = tokens_of(make, [" cat", "a", *SILENT * 9, "b", "b"])
    assert written(task_of(make, "cat", ["ab"]), script) == (script[:-1], " cat")


def test_a_piece_decodes_few_tokens_however_long_the_text(monkeypatch):
    tokenizer = tokenization_of(tiny.byte_level).tokenizer
    task = task_of(tiny.byte_level, "ab" * 120, ["\n\n"])
    script = tokens_of(tiny.byte_level, ["漢", "\n", "é"] * 15)
    decode = tokenizer.decode
    lengths = []

    def counting(ids, **options):
        lengths.append(len(ids))
        return decode(ids, **options)

    monkeypatch.setattr(tokenizer, "decode", counting)
    assert written(task, script)[1] == "漢\né" * 15
    assert max(lengths) < 12


@pytest.mark.parametrize("method", METHODS)
def test_every_method_stops_and_streams_what_it_generates(run, assets, method):
    decoder = valuetree.Decoder(run, amateur=assets.amateur)
    options = {"ban_eos": True, "max_new_tokens": 5}
    [whole] = decoder.generate("we saw", method, **options)
    pieces = list(decoder.stream("we saw", method, **options))
    assert "".join(pieces) == whole
    all_at_once = ("best-of-n", "vote", "block-search", "contrastive-decoding")
    assert len(pieces) > 1 or method in all_at_once
    letters = list(tiny.LETTERS[:20])
    rows = decoder.decode(tiny.PROMPTS, method, stop=letters, **options)
    assert not any(set(row["completion"]) & set(letters) for row in rows)
    assert any(len(row["token_ids"]) < 5 for row in rows)


def test_training_stops_at_the_text_and_decoding_inherits_it(train_flags, cli, tmp_path):
    (tmp_path / "r.py").write_text(
        "def reward(completions):\n"
        "    assert not any(set(each) & set('e\\n') for each in completions)\n"
        "    return list(map(len, completions))\n"
    )
    flags = ["--reward", f"{tmp_path}/r.py:reward", "--max_new_tokens", 30, "--ban_eos"]
    flags += ["--output_dir", tmp_path / "run"]
    cli("train", *train_flags, *flags, "--stop", "e", "--stop", r"\n")
    assert tiny.rows(tmp_path / "run/metrics.jsonl")[0]["length"] < 25
    decoder = valuetree.Decoder(tmp_path / "run")
    assert "e" in "".join(decoder.generate(tiny.PROMPTS, stop=[]))
    [text] = decoder.generate(["a"])
    assert not set(text) & set("e\n")
    shown = cli("decode", "--checkpoint", tmp_path / "run", "--prompt", "a", "--method", "sample")
    assert shown.out == f"a{text}\n"
