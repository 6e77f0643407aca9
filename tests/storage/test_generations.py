"""Reading generations, ours and other tools'."""

import gzip
import json

import datasets
import pandas
import pytest

from valuetree import ValuetreeError
from valuetree.storage.generations import GenerationColumns, as_generations, read_generations

TABLE = {"prompt": ["p", "p", "q"], "completion": ["a", "b", "c"], "gold": [1, 1, 2]}


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.jsonl", '{"prompt": {"text": "p"}, "generations": [{"text": "a"}, {"text": "b"}]}', {}),
        (
            "a.json",
            '[{"prefix": "p", "out": {"0": "a", "1": "b"}}]',
            {"prompt_column": "prefix", "completion_column": "out"},
        ),
        ("a.csv", "Question;Model answer\np;a\np;b\n", {"completion_column": "model answer"}),
    ],
)
def test_other_tools_generations(tmp_path, name, content, columns):
    (tmp_path / name).write_text(content)
    rows = read_generations(tmp_path / name, None, GenerationColumns(**columns)).rows
    assert [(row.group, row.prompt.text, row.completion) for row in rows] == [
        (0, "p", "a"),
        (0, "p", "b"),
    ]


def test_any_container_or_path_holds_generations(tmp_path):
    frame = pandas.DataFrame(TABLE)
    frame.to_json(tmp_path / "columns.json")
    frame.to_json(tmp_path / "rows.jsonl.gz", orient="records", lines=True)
    paths = [tmp_path / "columns.json", str(tmp_path / "rows.jsonl.gz")]
    for given in [
        TABLE,
        frame,
        frame.to_dict("records"),
        datasets.Dataset.from_dict(TABLE),
        *paths,
    ]:
        rows = as_generations(given, GenerationColumns()).rows
        found = [(row.group, row.completion, row.prompt.columns["gold"]) for row in rows]
        assert found == [(0, "a", 1), (0, "b", 1), (1, "c", 2)]
    with pytest.raises(ValuetreeError, match="row 0 must be a dict"):
        as_generations(["a", "b"], GenerationColumns())


def test_dots_name_a_nested_column(tmp_path):
    row = {"doc": {"Question": "p", "gold": "r"}, "reply": {"choices": [{"text": "a"}]}}
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(json.dumps(row).encode()))
    columns = GenerationColumns(
        prompt_column="doc.question",
        completion_column="reply.choices.0.text",
        reference_column="doc.gold",
    )
    [read] = read_generations(tmp_path / "a.jsonl.gz", None, columns).rows
    assert (read.prompt.text, read.completion, read.prompt.reference) == ("p", "a", "r")


def test_a_whole_chat_is_not_taken_for_several_samples():
    chat = [{"role": "user", "content": "p"}, {"role": "assistant", "content": "a"}]
    with pytest.raises(ValuetreeError, match="needs a prompt and a completion"):
        as_generations([{"prompt": "p", "completion": chat}], GenerationColumns())


def test_completions_that_repeat_their_prompts_draw_a_warning(capsys):
    as_generations({"prompt": ["p", "q"], "completion": ["p a", "q b"]}, GenerationColumns())
    assert "starts with its prompt" in capsys.readouterr().err


def test_a_row_with_no_prompt_draws_a_warning(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("prompt,completion,time\n,,seconds\np,a,3\n")
    read_generations(tmp_path / "a.csv")
    assert "line 2: the prompt is blank" in capsys.readouterr().err


def test_half_a_character_in_a_completion_is_refused_by_its_line(tmp_path, cli):
    (tmp_path / "a.jsonl").write_text('{"prompt": "p", "completion": "a\\ud83d"}')
    assert "line 1: the text holds half" in cli.fails("evaluate", tmp_path / "a.jsonl")


def test_a_bound_is_still_one_after_a_spreadsheet_has_saved_it(tmp_path):
    heading = "prompt,completion,kl,kl_is_bound,kl_candidates"
    (tmp_path / "a.csv").write_text(f"{heading}\np,a,1.5,TRUE,50.0\nq,b,2,,\nr,c,nan,,\n")
    rows = read_generations(tmp_path / "a.csv").rows
    found = [row.kl and tuple(row.kl.model_dump().values()) for row in rows]
    assert found == [(1.5, True, 50), (2, False, None), None]
