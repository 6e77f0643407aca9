"""The forms that pairs and labels come in."""

import json

import pytest

from valuetree.data.judgements import JudgementSelection, read_judgements, wanted_labels
from valuetree.errors import ValuetreeError


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def read(tmp_path):
    def call(content, **selection):
        is_table = isinstance(content, str)
        path = tmp_path / ("rows.csv" if is_table else "rows.jsonl")
        path.write_text(content if is_table else "\n".join(map(json.dumps, content * 2)))
        return read_judgements(str(path), JudgementSelection(**selection))

    return call


ASKED = [user("Why?")]
SYSTEM = {"role": "system", "content": "Be"}
YES, NO = assistant("Yes"), assistant("No")
HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Why?\n\nAssistant:"
TURNS = [user("Hi"), assistant("Hello"), *ASKED]
GPT = [{"from": "gpt", "value": text} for text in ("Yes", "No")]


@pytest.mark.parametrize(
    ("start", "chosen", "rejected", "prompt"),
    [
        ({"prompt": "Why? "}, "Yes", "No", "Why? "),
        ({}, "Why?Yes", "Why?No", "Why?"),
        ({}, "It is Yes", "It is No", "It is "),
        ({}, "Yes", "No", ""),
        ({"prompt": ASKED}, [YES], [NO], ASKED),
        ({"prompt": ASKED}, "Yes", "No", ASKED),
        ({"prompt": "Why?"}, [YES], [NO], ASKED),
        ({}, [*TURNS, YES], [*TURNS, NO], TURNS),
        ({"prompt": "Why?"}, [*ASKED, YES], [*ASKED, NO], ASKED),
        ({"conversations": [{"from": "human", "value": "Why?"}]}, *GPT, ASKED),
        ({}, f"{HH} Yes", f"{HH} No", TURNS),
        ({"prompt": HH}, " Yes", " No", TURNS),
        ({"instruction": "Why?", "input": "", "output": "So"}, "Yes", "No", ASKED),
        ({"Instruction": "Add", "input": "1, 2"}, "Yes", "No", [user("Add\n\n1, 2")]),
        ({"system": "Be", "question": "Why?"}, "Yes", "No", [SYSTEM, *ASKED]),
        ({"system": "Be"}, [*ASKED, YES], [*ASKED, NO], [SYSTEM, *ASKED]),
        ({"system": "Be"}, f"{HH} Yes", f"{HH} No", [SYSTEM, *TURNS]),
        ({"prompt": [SYSTEM, *ASKED]}, [*ASKED, YES], [*ASKED, NO], [SYSTEM, *ASKED]),
        ({"prompt": TURNS[:2]}, [*ASKED, YES], [*ASKED, NO], TURNS),
        ({"prompt": "Why?", "history": [["Hi", "Hello"]]}, "Yes", "No", TURNS),
        ({"prompt": "Why?", "history": [["Hi", "Hello"]]}, [*ASKED, YES], [*ASKED, NO], TURNS),
        ({"prompt": "Why? ", "context": "Rain."}, "Yes", "No", "Rain.\n\nWhy? "),
        ({}, [*TURNS, YES], "No", TURNS),
        ({"context": TURNS}, "Yes", "No", TURNS),
        ({"input": {"messages": ASKED}}, [YES], [NO], ASKED),
        ({}, json.dumps([*ASKED, YES]), json.dumps([*ASKED, NO]), ASKED),
    ],
)
def test_each_form_of_a_pair(read, start, chosen, rejected, prompt):
    pair, _ = read([start | {"chosen": chosen, "rejected": rejected}])
    found = [(text.prompt.content, text.completion) for text in pair.texts]
    assert found == [(prompt, "Yes"), (prompt, "No")]


def test_an_answers_reasoning_and_calls_are_read_with_it(read):
    chosen = YES | {"reasoning": "Hm", "tool_calls": [{"name": "add"}]}
    pair, _ = read([{"prompt": ASKED, "chosen": [chosen], "rejected": [NO]}])
    assert pair.texts[0].whole == 'Why?\n\nHm\n\n{"name": "add", "arguments": {}}\n\nYes'


def test_a_pairs_columns_may_have_other_names(read):
    [known] = read("prompt,chosen_response,rejected_response\np,a,b\n")
    flags = {"prompt_column": "Ask", "chosen_column": "Good", "rejected_column": "bad"}
    [named] = read("bad,good,ask\nb,a,p\n", **flags)
    assert [text.whole for text in [*known.texts, *named.texts]] == ["pa", "pb"] * 2


def test_a_first_row_without_a_prompt_takes_none_from_the_others(read, capsys):
    pair = {"chosen": "a", "rejected": "b"}
    assert [row.texts[0].whole for row in read([pair, pair | {"prompt": "p"}])] == ["a", "pa"] * 2
    assert "line 1: prompt is blank" in capsys.readouterr().err


def test_a_prompt_under_an_unknown_name_is_pointed_out(read, capsys):
    read("post,chosen,rejected\np,a,b\n")
    assert "if it is in post, name that with --prompt_column" in capsys.readouterr().err


def test_chat_makes_a_plain_prompt_a_request(read):
    [pair] = read("Question;Chosen;Rejected\nWhy?;Yes;No\n", chat=True)
    assert pair.texts[0].prompt.content == ASKED


def test_labels_however_they_are_spelt(read):
    rows = read("text;label\na;1\nb;1e+00\nc;0,0\n")
    assert [(row.texts[0].whole, row.label) for row in rows] == [("a", "1"), ("b", "1"), ("c", "0")]
    assert wanted_labels(rows, None) == {"1"}
    rows = read(
        "Review,Mood\na,Glad\nb, glad \nc,sad\nd,OK\n", column="review", label_column="Mood"
    )
    assert wanted_labels(rows, ["GLAD", "ok"]) == {"glad", "ok"}
    for named in (None, ["happy"], ["glad", "sad", "ok"]):
        with pytest.raises(ValuetreeError, match=r"--label must name.*glad \(2\), sad \(1\)"):
            wanted_labels(rows, named)
    with pytest.raises(ValuetreeError, match="same label"):
        wanted_labels(rows[:2], None)


def test_trls_unpaired_rows_are_labelled_texts(read):
    row, _ = read([{"prompt": ASKED, "completion": [NO], "label": False}])
    assert (row.texts[0].prompt.content, row.texts[0].completion, row.label) == (
        ASKED,
        "No",
        "false",
    )


def test_rows_that_teach_nothing_are_skipped_aloud(read, capsys):
    assert len(read("chosen,rejected\na,b\nc,c\nd,\ne,e\nf,g\n", limit=4)) == 1
    said = capsys.readouterr().err
    assert "line 3: chosen and rejected are the same, so the row is skipped (2 in all)" in said
    assert "line 4: chosen or rejected is blank" in said


def test_no_other_column_stands_in_for_a_blank_prompt(read, capsys):
    [pair] = read("instruction,input,chosen,rejected\n,x,a,b\n")
    assert pair.texts[0].whole == "a"
    assert "line 2: instruction is blank" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "holds no rows"),
        ([{"chosen": "a", "worse": "b"}], "needs chosen and rejected.*has chosen, worse"),
        ([{"chosen": "a", "rejected": "b"}, {"chosen": "a"}], "line 2: no rejected"),
        ([{"chosen": ASKED, "rejected": [NO]}], "must end with the assistant's text"),
        ([{"chosen": ["a"], "rejected": ["b"]}], "line 1.*messages with a role and content"),
        ([{"text": "a", "label": [1, 0]}], "one word or number"),
        ([{"text": "a", "label": "\ud83d"}], "line 1: .*half of a Unicode"),
    ],
)
def test_a_faulty_row_is_named(read, rows, message):
    with pytest.raises(ValuetreeError, match=message):
        read(rows)


def test_hh_rlhf_as_published(public_data):
    path = public_data / "preferences/hh-harmless-test.jsonl.gz"
    rows = read_judgements(str(path), JudgementSelection())
    assert len(rows) == 2312
    assert all(text.prompt.content[0]["role"] == "user" for row in rows for text in row.texts)
