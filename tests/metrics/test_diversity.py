"""Diversity of words."""

import json

import pytest

import valuetree
from valuetree.metrics.diversity import distinct, div


def test_dist_1_is_each_prompts_distinct_words_over_its_words():
    texts = [("p", "a b a"), ("p", "b c"), ("q", "d d")]
    rows = [{"prompt": prompt, "completion": text} for prompt, text in texts]
    assert valuetree.evaluate(rows, metrics=["dist_1"])["dist_1"] == pytest.approx(0.55)


def test_each_character_is_a_word_in_a_script_with_no_spaces():
    rows = [{"prompt": "p", "completion": text} for text in ("很好很好", "很好看")]
    found = valuetree.evaluate(rows, metrics=["dist_2"])
    assert found["dist_2"] == pytest.approx(3 / 7)
    assert "each character as a word" in str(found["notes"])
    assert distinct(["the city of 北京 is old"], 2) == pytest.approx(5 / 6)


def test_diversity_by_hand():
    assert distinct(["a b a b", "a b c"], 2) == pytest.approx(3 / 7)  # ab, ba, bc over seven words
    assert div(["a b a b a", "c d e f"]) == pytest.approx(
        (2 + 3) / (4 + 3) * (2 + 2) / (3 + 2) * (2 + 1) / (2 + 1)
    )
    assert distinct([""], 2) is div(["a b"]) is None


def test_div_matches_the_published_figures(public_data):
    rows = json.loads((public_data / "published/wikitext_contrastive_search.json").read_text())
    assert div([row["generated_result"]["0"] for row in rows]) == pytest.approx(0.8935, abs=0.001)
    assert div([row["reference_text"] for row in rows]) == pytest.approx(0.9298, abs=0.001)


def test_stock_phrases_count_prompts_not_samples_and_need_a_hundred():
    rows = [{"prompt": str(n), "completion": f"word {n} of text {n}"} for n in range(150)]
    for n in range(3):
        rows[n]["completion"] += [" a great place", " A Great place to be", " a great\nplace"][n]
    rows += [{"prompt": "149", "completion": "only here, often"}] * 48 + [
        {"prompt": n, "completion": "in two prompts"} for n in "56"
    ]
    assert valuetree.evaluate(rows, metrics=["dist_2"])["stock_phrases"] == pytest.approx(
        100 * 3 / 200
    )
    assert "stock_phrases" not in valuetree.evaluate(rows[:99], metrics=["dist_2"])
