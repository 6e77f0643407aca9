"""Metrics over a prompt's samples."""

import contextlib
import csv
import json

import valuetree
from tests.support import tiny


def test_pass_at_k_worst_reward_and_a_threshold():
    rows = [
        {"prompt": prompt, "completion": text}
        for prompt, text in zip("ppqq", ("aa", "", "a", "a"), strict=True)
    ]
    metrics = ["goal_rate", "pass_at_k", "worst_reward"]
    found = valuetree.evaluate(rows, reward=tiny.vowels, goal_threshold=2, metrics=metrics)
    assert [found[metric] for metric in metrics] == [25, 50, 0.5]


def test_a_reward_that_sees_the_answer_makes_best_of_n_an_oracle(assets, cli, tmp_path):
    (tmp_path / "r.py").write_text(
        "def right(completions, gold):\n    return list(map(str.count, completions, gold))\n"
    )
    (tmp_path / "q.jsonl").write_text(json.dumps({"question": "a", "gold": "e"}))
    reward, output = ["--reward", f"{tmp_path}/r.py:right"], tmp_path / "=a_b|<i>.jsonl"
    decode = [
        "--model",
        assets.gpt2,
        "--prompts",
        tmp_path / "q.jsonl",
        "--method",
        "best-of-n",
        "--guide",
        "reward",
    ]
    cli("decode", *decode, *reward, "--output", output)
    with contextlib.chdir(tmp_path):
        tables = {
            form: cli("evaluate", output.name, *reward, "--metrics", "reward", "--format", form).out
            for form in ("csv", "markdown", "latex")
        }
    [row] = csv.DictReader(tables["csv"].splitlines())
    assert (row["method"], row["asks the reward"], float(row["reward"]) > 0) == (
        "'=a_b|<i>.jsonl",
        "oracle",
        True,
    )
    assert r"| =a\_b\|\<i>.jsonl |" in tables["markdown"]
    assert r"=a\_b\textbar{}$<$i$>$.jsonl &" in tables["latex"]
