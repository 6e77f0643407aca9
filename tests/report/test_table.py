"""`kl` beside the goal rate, in every form of the table and in the first chart."""

import csv

import pytest

from valuetree.data.prompts import Prompt
from valuetree.report import charts
from valuetree.report.table import spreadsheet, table_rows
from valuetree.report.terminal import print_results
from valuetree.runtime.files import without_local_folders
from valuetree.storage.generations import Generation

SIZE = {"prompts": 9, "seconds": 1.0}
RESULTS = [
    {"name": "guided", "goal_rate": 90.0, "kl": 18.04, "kl_candidates": 50, **SIZE},
    {"name": "best", "goal_rate": 80.0, "kl": 1.4, "kl_is_bound": True, **SIZE},
    {"name": "old", "goal_rate": 5.0, **SIZE},
]
RESULTS[0]["intervals"] = {"kl": [17.0, 19.5]}
RESULTS[0]["versus"] = {"baseline": "old", "goal_rate": {"difference": 85.0}}


def test_kl_stands_beside_the_goal_rate():
    rows = table_rows(RESULTS)
    assert list(rows[0])[:5] == ["method", "goal %", "kl", "kl candidates", "goal gain"]
    assert [row["kl"] for row in rows] == ["18.0 [17.0, 19.5]", "≤ 1.4", "–"]
    assert [row["kl candidates"] for row in rows] == ["50", "all", "–"]
    assert table_rows(RESULTS[2:])[0]["kl"] == "–"
    assert "kl" not in table_rows([{"name": "unscored", **SIZE}])[0]


def test_latex_and_spreadsheets_keep_the_marks_in_their_own_ways(capsys):
    print_results(RESULTS, "latex", [])
    latex = capsys.readouterr().out.replace(r"\raggedleft ", "")
    assert r"80.0 & $\leq$ 1.4 & all &" in latex
    assert "5.0 & -- & -- &" in latex
    assert latex.isascii()
    rows = list(csv.DictReader(spreadsheet(RESULTS).splitlines()))
    assert [row["kl"] for row in rows] == ["18.04", "1.4", ""]
    assert [row["kl is a bound"] for row in rows] == ["", "yes", ""]
    assert (rows[0]["kl low"], rows[0]["kl high"]) == ("17.0", "19.5")


def test_markdown_has_the_notes_as_plain_items(capsys):
    print_results([RESULTS[2] | {"notes": ["# a *b*", "1. c"]}], "markdown", [])
    assert capsys.readouterr().out.split("\n\n")[1].splitlines() == [
        "- 9 prompts; brackets are 95% intervals, bootstrapped over prompts",
        r"- \# a \*b\*",
        r"- 1\. c",
    ]


def test_a_wide_table_is_never_split_between_the_goal_rate_and_kl(capsys):
    print_results([RESULTS[0] | {"name": "x" * 115}], "text", [])
    assert capsys.readouterr().out.split()[:4] == ["method", "goal", "%", "kl"]


def test_the_brief_form_is_one_table_of_80_columns_then_the_winner_and_one_prompt(
    capsys, monkeypatch
):
    monkeypatch.setenv("COLUMNS", "80")
    others = {"coherence": 0.25, "perplexity": 31.0, "degenerate": 2.0, "seconds": 1234.5}
    intervals = {"goal_rate": [84.4, 100.0], "kl": [1, 2], "coherence": [0.2, 0.3]}
    results = [each | others | {"intervals": intervals} for each in RESULTS]
    results[1] |= {"name": "best-of-10 by reward", "goal_rate": 100.0, "consults_reward": "yes"}
    texts = [
        Generation(0, Prompt("It was"), f" [b]{n}\x1b " + "long " * 30, None) for n in range(3)
    ]
    print_results(results, "brief", texts)
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    assert lines[0].split() == ["method", "goal", "%", "kl", "coherence", "seconds"]
    assert (
        " ".join(lines[3].split()) == "best-of-10 by reward 100.0 [84.4, 100.0] ≤ 1.4 0.250 1234.5"
    )
    rest = " ".join(" ".join(lines[5:]).split())
    assert (
        "best-of-10 by reward, 100.0% for ≤ 1.4 nats, and without asking the reward, guided" in rest
    )
    assert r"“It was” guided [b]0\x1b long" in rest


def test_a_published_figure_stands_beside_ours():
    rows = table_rows([RESULTS[0] | {"published": {"goal_rate": 86.72}}, RESULTS[1]])
    assert list(rows[0])[1:3] == ["goal %", "goal % published"]
    assert [row["goal % published"] for row in rows] == ["86.72", ""]


def test_the_first_chart_is_goal_rate_against_kl():
    results = [each | {"series": each["name"]} for each in RESULTS]
    first = charts.trade_offs(results, charts.colours_of(results))[0].charts[0]
    assert first["title"] == "Goal rate against KL"
    assert [(each["x"], each["y"]) for each in first["data"]] == [([18.04], [90]), ([1.4], [80])]
    assert [each["marker"]["symbol"] for each in first["data"]] == [["circle"], ["triangle-left"]]


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("by /home/me/My Models/encoder and ~/b/c", "by encoder and c"),
        ("reward/classifier:/home/me/judge:positive", "reward/classifier:judge:positive"),
        ("reward//home/me/mine.py:f", "reward/mine.py:f"),
        ("by owner/name and other/name", "by owner/name and other/name"),
        ("http://localhost:8000/v1/models", "http://localhost:8000/v1/models"),
    ],
)
def test_what_is_shared_names_no_local_folder(text, shared):
    assert without_local_folders({"notes": [text], text: 1}) == {"notes": [shared], shared: 1}
