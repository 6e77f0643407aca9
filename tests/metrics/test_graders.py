"""A column has one grader, and a stored score is never stale."""

import json

import pytest
import yaml

from tests.support import tiny

REWARDS = """
import os
def vowels(completions): return [sum(map(text.count, "aeiou")) for text in completions]
def seven(completions): return [7] * len(completions)
def asked(completions): return [float(os.environ["ANSWER"])] * len(completions)
def has_a(completions): return ["a" in text for text in completions]
"""
OWN = {"name": "own", "method": "best-of-n", "guide": "reward", "reward": "r.py:seven"}
PLAIN = {"name": "plain", "method": "sample"}


@pytest.fixture
def compare(run, assets, cli, tmp_path, monkeypatch):
    """Compares rows under shared settings, and gives the results by name."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.py").write_text(REWARDS)

    def call(*rows, call=cli, **shared):
        config = {"checkpoint": str(run), "prompts": assets.prompts, "output_dir": "out"}
        config |= {"metrics": ["reward"], "methods": list(rows), **shared}
        (tmp_path / "c.yaml").write_text(yaml.safe_dump({"compare": config}))
        said = call("compare", "--config", "c.yaml")
        if call is not cli:
            return said
        results = json.loads((tmp_path / "out/results.json").read_text())["results"]
        return {result["name"]: result for result in results}

    return call


def texts(name):
    return [row["completion"] for row in tiny.rows(f"out/generations/{name}.jsonl")]


def test_the_tables_reward_grades_a_row_that_has_its_own(compare):
    results = compare(OWN, reward="r.py:vowels")
    assert results["own"]["reward"] == pytest.approx(sum(tiny.vowels(texts("own"))) / 7)


def test_with_no_shared_reward_the_runs_grades_every_row(compare, cli):
    results = compare(OWN, PLAIN, metrics=["reward", "goal_rate"])
    assert 0 < results["own"]["reward"] < 1
    assert results["own"]["scored_by"] == results["plain"]["scored_by"]


def test_rows_on_other_prompts_are_another_task_with_its_own_grader(compare, tmp_path):
    (tmp_path / "other.txt").write_text("something else")
    results = compare(PLAIN, OWN | {"prompts": "other.txt"})
    assert (results["plain"]["reward"] < 1, results["own"]["reward"]) == (True, 7)


def test_evaluate_grades_files_on_the_same_prompts_by_one_stored_reward(compare, cli):
    results = compare(PLAIN, OWN | {"reward": "degenerate"})
    files = [f"out/generations/{name}.jsonl" for name in results]
    found = cli.json("evaluate", *files, "--metrics", "reward")
    assert [each["reward"] for each in found] == [each["reward"] for each in results.values()]


def test_a_python_reward_is_asked_again_each_time(compare, monkeypatch):
    for answer in (1, 2):
        monkeypatch.setenv("ANSWER", str(answer))
        assert compare(PLAIN, reward="r.py:asked")["plain"]["reward"] == answer


def test_a_python_function_may_be_the_judge(compare, cli):
    results = compare(PLAIN, judge="r.py:has_a", samples=4)
    passed = ["a" in text for text in texts("plain")]
    assert 0 < results["plain"]["judge_rate"] == pytest.approx(100 * sum(passed) / 28)
    assert "returned 7" in compare(PLAIN, judge="r.py:seven", samples=4, call=cli.fails)


def test_a_judge_that_cannot_grade_a_column_is_refused_before_decoding(compare, cli, tmp_path):
    assert "has no classes" in compare(PLAIN, judge="degenerate", call=cli.fails)
    rows = PLAIN | {"judge": "r.py:has_a"}, OWN | {"judge": "r.py:seven"}
    assert "different judges" in compare(*rows, call=cli.fails)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("published", [{"goal": 1}, {"goal_rate": "high"}, 52])
def test_published_figures_must_be_numbers_under_metrics_names(compare, cli, published):
    assert "published" in compare(PLAIN | {"published": published}, call=cli.fails)
