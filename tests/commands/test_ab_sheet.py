"""A/B sheets are blind and inert, and `ab-results` reads them back."""

import csv
import json

import pytest


@pytest.fixture
def write(tmp_path, monkeypatch):
    """The arguments that write sheet.csv and key.json, in the working directory."""
    monkeypatch.chdir(tmp_path)
    for name, text in (("first", "=HYPERLINK(1) good"), ("second", "@bad\n\x1b[0m; é")):
        rows = [json.dumps({"prompt": f"-{n}", "completion": text}) for n in range(20)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    outputs = ["--output", "sheet.csv", "--key", "key.json", "--seed", 0]
    return ["ab-sheet", "first.jsonl", "second.jsonl", *outputs]


def test_a_sheet_is_blind_inert_and_reads_back_however_it_is_saved(cli, write, tmp_path):
    sheet = tmp_path / "sheet.csv"
    read = ["ab-results", sheet, "--key", "key.json"]
    cli(*write)
    assert "--overwrite" in cli.fails(*write)
    assert "no choice" in cli.fails(*read)
    text = sheet.read_text("utf-8-sig")
    header, *rows = csv.reader(text.splitlines(keepends=True))
    assert not any(word in text for word in ("first", "second", "\x1b"))
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row)
    assert 9 <= sum("good" in row[2] for row in rows) <= 11
    assert [row[1] for row in rows] != [f"“-{n}”" for n in range(20)]
    for number, row in enumerate(rows):
        good, bad = "Ab" if "good" in row[2] else "bA"
        row[4] = ([good] * 10 + [" Tie"] * 4 + [bad] * 2 + [""] * 4)[number]
    saved = [[name.title() for name in header], *sorted(rows), []]
    for encoding, delimiter in {
        "utf-8": ",",
        "cp1252": ";",
        "mac-roman": ",",
        "utf-16": "\t",
    }.items():
        with sheet.open("w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows(saved)
        verdict = cli.json(*read)
        assert [verdict[name] for name in ("win", "tie", "loss", "blank")] == [62.5, 25, 12.5, 4]
    assert verdict["intervals"]["win"][0] < 62.5 < verdict["intervals"]["win"][1]
    assert "win  62.5%" in cli(*read).out
    sheet.write_text(f"id,choice\n{rows[0][0]},maybe\n")
    assert "line 2: the choice 'maybe'" in cli.fails(*read)


@pytest.mark.parametrize("flag", ["--output", "--key"])
@pytest.mark.parametrize("place", ["folder", "first.jsonl/inside", "first.jsonl.meta.json"])
def test_a_failed_overwrite_keeps_the_sheet_and_its_key(cli, write, tmp_path, flag, place):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    cli(*write)
    (tmp_path / "folder").mkdir()
    before = contents()
    assert place in cli.fails(*write, "--overwrite", "--seed", 1, flag, place)
    assert contents() == before


def test_a_sheet_is_not_read_with_another_sheets_key_of_the_same_seed(cli, write):
    cli(*write)
    outputs = ["--output", "other.csv", "--key", "key.json", "--seed", 0, "--overwrite"]
    cli("ab-sheet", "second.jsonl", "first.jsonl", *outputs)
    assert "is not in key.json" in cli.fails("ab-results", "sheet.csv", "--key", "key.json")
