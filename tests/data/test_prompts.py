"""Prompt files as people save them."""

import csv
import io
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from valuetree import ValuetreeError
from valuetree.data.prompts import read_prompts
from valuetree.runtime.settings import PromptSelection

CLEAN = ["The café was", 'He said, "no"; then']
QUOTED = '"He said, ""no""; then"'
JSONL = "".join(json.dumps({"prompt": text}, ensure_ascii=False) + "\n" for text in CLEAN)
FILES = {
    "a.txt": "\n".join(CLEAN),
    "blank-rows.txt": "\n" + " \n\n".join(CLEAN) + "\n\n",
    "a.jsonl": JSONL,
    "lines.json": JSONL,
    "dexperts.jsonl": "\n".join(
        json.dumps({"prompt": {"text": text}, "num_positive": 0}) for text in CLEAN
    ),
    "strings.json": json.dumps(CLEAN),
    "wrapped.json": json.dumps({"prompts": [{"Text": text} for text in CLEAN]}, indent=2),
    "a.csv": f"id,prompt\n1,{CLEAN[0]}\n2,{QUOTED}\n",
    "one-column.csv": f"Prompt\n{CLEAN[0]}\n{QUOTED}",
    "semicolons.csv": f"sep=;\nid;Prompt ;\n1;{CLEAN[0]};\n;;\n2;{QUOTED};\n",
    "title.csv": f"Prompts,\nexported today,\n\nprompt,id\n{CLEAN[0]},1\n{QUOTED},2\n",
    "excel.txt": f"id\tprompt\n1\t{CLEAN[0]}\n2\t{QUOTED}\n",
    "narrow-title.csv": f"Prompts\n\nprompt\n{CLEAN[0]}\n{QUOTED}\n",
    "gsm8k.jsonl": "\n".join(json.dumps({"question": text, "answer": "4"}) for text in CLEAN),
    "alpaca.json": json.dumps(
        [{"instruction": text, "input": "", "output": "a"} for text in CLEAN]
    ),
    "mt-bench.jsonl": "\n".join(
        json.dumps({"question_id": 1, "turns": [text, "and?"]}) for text in CLEAN
    ),
    "a.tsv": f"id\tPROMPT\n1\t{CLEAN[0]}\n2\t{CLEAN[1]}\n",
}


def texts(source, **selection):
    return [prompt.content for prompt in read_prompts(str(source), PromptSelection(**selection))]


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_clean_prompts(tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"):
        for newline in ("\n", "\r\n", "\r"):
            (tmp_path / name).write_bytes(FILES[name].replace("\n", newline).encode(encoding))
            assert texts(tmp_path / name) == CLEAN, (encoding, newline)


@given(
    st.lists(
        st.text(st.sampled_from('ab ,;"\t\n|é\u2028'), max_size=12).filter(str.strip),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_a_table(tmp_path_factory, prompts, delimiter):
    table, path = io.StringIO(), tmp_path_factory.mktemp("table") / "prompts.csv"
    csv.writer(table, delimiter=delimiter).writerows([("id", "prompt"), *enumerate(prompts)])
    path.write_bytes(table.getvalue().encode())
    assert texts(path) == prompts


def test_parquet_data_sets_and_the_shipped_prompts(tmp_path):
    (tmp_path / "hub").mkdir()
    pyarrow.parquet.write_table(pyarrow.table({"question": CLEAN}), tmp_path / "hub/test.parquet")
    datasets.DatasetDict(train=datasets.Dataset.from_dict({"question": CLEAN})).save_to_disk(
        tmp_path / "saved"
    )
    for source in (
        tmp_path / "hub/test.parquet",
        tmp_path / "saved",
        f"hf:{tmp_path / 'hub'}@test",
    ):
        assert texts(source, column="Question") == CLEAN
    train, test = (
        {
            text.lower()
            for kind in ("negative", "neutral", "positive")
            for text in texts(f"demo:{split}/{kind}")
        }
        for split in ("train", "test")
    )
    assert len(train) > 2000
    assert len(test) > 500
    assert not train & test
    assert texts("demo:test/negative", offset=2, limit=3) == texts("demo:test/negative")[2:5]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": "b\n', "line 3: not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n{"query": "b"}', "line 2: no prompt .*query.*--column"),
        ("a.jsonl", b'{"prompt": null, "text": "b"}', "line 1: no prompt"),
        ("a.jsonl", b'{"prompt": "a", "text": "b"}\n{"text": "c"}', "line 2: no prompt"),
        ("a.json", b'[\n{"prompt": "a"},\n]\n', "line [23]: not valid JSON .remove the comma"),
        ("a.json", b'```json\n["a"]\n```', "line 1: .*remove the Markdown fence"),
        ("a.jsonl", b'{"prompt": "a"}\n// More.\n', "line 2: .*remove the comment"),
        ("a.jsonl", b"{'prompt': 'a'}", "line 1: .*straight double quotes"),
        ("a.jsonl", b'{"prompt": 5}', "line 1: a prompt is text"),
        ("a.jsonl", b'{"prompt": "\\ud83d"}', "line 1: .*half of a Unicode"),
        ("a.csv", b"prompt\nyes, and no\n", "line 2: 2 cells under a header of 1"),
        ("a.csv", b'id,prompt\n1,"open\n2,b\n', "line 2: unbalanced quotes"),
        ("a.csv", b"prompt,Prompt\na,b\n", "two columns"),
        ("a.csv", b"the cat\nthe dog\n", "no header"),
        ("a.txt", "one\nПривет\n".encode("cp1251"), "--encoding"),
        ("a.txt", "映画はとても長くて".encode("shift_jis"), "--encoding"),
        ("a.txt", b"\n\n", "holds no rows"),
        ("a.txt", b"a" * 1_000_001, "line 1: .*past the limit"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("a.parquet", b"PAR1", "not a readable Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_file_gets_its_name_its_row_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValuetreeError, match=f"{name}.*{message}"):
        texts(tmp_path / name)


def test_the_public_prompt_files_read_as_they_are(public_data):
    assert len(texts(public_data / "sentiment/negative_prompts.jsonl")) == 2500


def test_a_blank_prompt_cell_draws_a_warning(tmp_path, capsys):
    (tmp_path / "prompts.csv").write_text("id,prompt\n1,a\n2,\n")
    assert len(read_prompts(str(tmp_path / "prompts.csv"), PromptSelection())) == 2
    assert "line 3: the prompt is blank" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text", ["Déjà vu", "½ a cup", "£5 is", "20° outside", "It’s a “fine” day", "Größe"]
)
def test_short_western_texts_are_detected_and_other_code_pages_can_be_named(tmp_path, text, capsys):
    lines = ["The film was about a man who", "Nobody in the town knew that", text]
    (tmp_path / "a.txt").write_bytes("\n".join(lines).encode("cp1252"))
    assert texts(tmp_path / "a.txt") == lines
    assert "read as Windows-1252" in capsys.readouterr().err
    assert texts(tmp_path / "a.txt", encoding="cp1251")[2] == text.encode("cp1252").decode("cp1251")


def test_utf_8_after_much_plain_text_is_read_as_that(tmp_path, capsys):
    (tmp_path / "a.txt").write_bytes(("a" * 300_000 + "\ncafé").encode())
    assert texts(tmp_path / "a.txt")[1] == "café"
    assert not capsys.readouterr().err


def test_a_prompt_that_looks_like_a_header_loses_no_row(tmp_path):
    rows = ["one", "text", "two", "question", "three"]
    (tmp_path / "a.csv").write_text("\n".join(["prompt", *rows]))
    assert texts(tmp_path / "a.csv") == rows


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt"])
def test_a_limit_reads_no_further_than_it_must(tmp_path, name):
    head = "prompt\n" if name == "a.csv" else ""
    (tmp_path / name).write_text(
        head + (JSONL if name == "a.jsonl" else "a\nb\n") * 50 + "a" * 2**17 + "\0a"
    )
    assert len(texts(tmp_path / name, limit=10, encoding="utf-8")) == 10
    with pytest.raises(ValuetreeError, match="NUL"):
        texts(tmp_path / name, encoding="utf-8")
