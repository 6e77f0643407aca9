"""Prompts in Python's usual containers."""

import datasets
import numpy
import pandas
import pyarrow
import pytest

from valuetree import ValuetreeError
from valuetree.data.prompts import from_memory
from valuetree.runtime.settings import PromptSelection

TEXTS = ["the cat", "we saw"]
TABLE = {"prompt": TEXTS, "answer": [1, 2]}
CHAT = [{"role": "user", "content": "hi"}]


def contents(given, column=None):
    return [prompt.content for prompt in from_memory(given, PromptSelection(column=column))]


def test_a_table_is_read_as_its_rows(tmp_path):
    frame = pandas.DataFrame(TABLE)
    frame.to_parquet(tmp_path / "a.parquet")
    dataset = datasets.Dataset.from_dict(TABLE)
    tables = [TABLE, frame, frame.to_dict(), frame.to_dict("series"), pyarrow.table(TABLE)]
    tables += [dataset, dataset[:2], dataset.with_format("numpy"), dataset.to_iterable_dataset()]
    tables += [[row for _, row in frame.iterrows()], tmp_path / "a.parquet"]
    for table in tables:
        found = [(prompt.content, prompt.columns) for prompt in from_memory(table)]
        assert repr(found) == repr([("the cat", {"answer": 1}), ("we saw", {"answer": 2})])


def test_a_column_is_read_as_its_texts():
    column = datasets.Dataset.from_dict(TABLE)["prompt"]
    for given in (numpy.array(TEXTS), pandas.Series(TEXTS, [7, 3]), iter(TEXTS), column):
        assert repr(contents(given)) == repr(TEXTS)
    assert contents({"query": TEXTS}, "query") == TEXTS


def test_one_text_row_or_chat_is_one_prompt():
    assert contents("a.txt") == ["a.txt"]
    assert contents({"prompt": "a", "options": ["b", "c"]}) == ["a"]
    assert contents({"turns": ["a", "and?"], "reference": ["b", "c"]}) == ["a"]
    assert contents({"messages": CHAT}) == contents(CHAT) == [CHAT]


def test_chats_survive_a_frame_that_holds_them_as_arrays():
    frame = pyarrow.table({"messages": [CHAT, CHAT]}).to_pandas()
    assert contents(frame) == contents({"messages": [CHAT, CHAT]}) == [CHAT, CHAT]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (pandas.DataFrame({"prompt": ["a", None]}), "prompt 1: no prompt"),
        (pandas.DataFrame({"query": TEXTS}), "the row has query"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict(TABLE)), "splits 'train'"),
        ({"prompt": TEXTS, "answer": [1]}, "a prompt is text"),
        (5, "expected a list"),
    ],
)
def test_what_holds_no_prompts_is_refused(given, message):
    with pytest.raises(ValuetreeError, match=message):
        from_memory(given)
