"""Compressed files, and what stands under a table."""

import json

import pandas
import pyarrow
import pytest

from valuetree import ValuetreeError
from valuetree.data.prompts import read_prompts
from valuetree.runtime.settings import PromptSelection

TABLE = {"prompt": ["The café was", "we saw"], "score": [1, 2]}


def texts(source, **selection):
    return [prompt.content for prompt in read_prompts(str(source), PromptSelection(**selection))]


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_a_compressed_file_opens_and_a_cut_one_is_refused(tmp_path, suffix):
    table, lines = tmp_path / f"a.csv.{suffix}", tmp_path / f"a.jsonl.{suffix}"
    pandas.DataFrame(TABLE).to_csv(table)
    pandas.DataFrame(TABLE).to_json(lines, orient="records", lines=True)
    assert texts(table) == texts(lines) == TABLE["prompt"]
    lines.write_bytes(lines.read_bytes()[:-12])
    with pytest.raises(ValuetreeError, match=r"cannot read .*a\.jsonl"):
        texts(lines)


@pytest.mark.parametrize("name", ["a.json.zst", "a.json.lz4"])
def test_arrows_compressions_and_a_json_of_columns(tmp_path, name):
    with pyarrow.output_stream(tmp_path / name) as file:
        file.write(json.dumps(TABLE).encode())
    assert texts(tmp_path / name) == TABLE["prompt"]


def test_a_nested_column_can_be_named(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"doc": {"turns": ["a", "b"]}}))
    assert texts(tmp_path / "a.jsonl", column="doc.turns.1") == ["b"]


@pytest.mark.parametrize(
    "content",
    [
        "```csv\nprompt,n\nTotal,1\nb,2\n```\n\nI hope that this helps, and good luck, too!\n",
        "prompt\nTotal\nb\n```\n",
        "prompt,n\nTotal,1\nb,2\nTotal,3\n,\n",
        "id,prompt,n\n1,Total,1\n2,b,2\nGrand total:,,=SUM(C2:C3)\n",
    ],
)
def test_a_closing_fence_or_a_row_of_totals_is_no_prompt(tmp_path, content, capsys):
    (tmp_path / "a.csv").write_text(content)
    assert texts(tmp_path / "a.csv") == ["Total", "b"]
    assert "warning" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,n\na,1\nExported on Monday\n", "line 3 may be a note"),
        ("a.csv", "prompt\n\"[{'role': 'user', 'content': 'hi'}]\"\n", "looks like a list"),
        ("a.txt", "id,prompt\n1,a\n", "may be a table's"),
        ("a.txt", "```\na\n```\n", "Markdown fence"),
    ],
)
def test_a_row_that_may_be_no_prompt_draws_a_warning(tmp_path, name, content, message, capsys):
    (tmp_path / name).write_text(content)
    texts(tmp_path / name)
    assert message in capsys.readouterr().err
