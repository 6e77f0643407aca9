"""Metrics over a prompt's samples."""

import contextlib
import csv
import json

import pytest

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


@pytest.fixture
def harm(tmp_path):
    """A reward that reads a text as its own score, and rows for it."""
    (tmp_path / "r.py").write_text(
        "def harm(completions):\n    return [float(t) if t else None for t in completions]\n"
    )
    texts = {"p": ["0.1", "0.9"], "q": ["0.2", "0.3"], "r": ["0.6", "0.7"], "s": ["0.1", "0.1"]}
    rows = [{"prompt": key, "completion": text} for key, own in texts.items() for text in own]
    return f"{tmp_path}/r.py:harm", rows


def test_worst_score_and_any_fails_take_each_prompts_worst_sample(harm):
    name, rows = harm
    metrics = ["worst_score", "any_fails", "pass_at_k"]
    found = valuetree.evaluate(rows, reward=f"not:{name}", goal_threshold=0.5, metrics=metrics)
    assert [found[metric] for metric in metrics] == pytest.approx([0.5, 50, 75])
    low, high = found["intervals"]["worst_score"]
    assert 0.1 <= low < 0.5 < high <= 0.9
    with pytest.raises(valuetree.ValuetreeError, match="any_fails needs classes"):
        valuetree.evaluate(rows, reward=f"not:{name}", metrics=["any_fails"])


@pytest.mark.parametrize(
    "form", ["soft:not:X", "not:soft:X", "logit:not:X", "-logit:X", "2*not:X@completion + 3*X"]
)
def test_worst_score_is_of_the_first_parts_raw_score(harm, form):
    name, rows = harm
    rows.append({"prompt": "s", "completion": ""})  # The reward does not apply to it.
    found = valuetree.evaluate(rows, reward=form.replace("X", name), metrics=["worst_score"])
    assert found["worst_score"] == pytest.approx(0.5)


def test_a_wanted_score_has_no_worst_score(harm):
    name, rows = harm
    found = valuetree.evaluate(rows, reward=name, metrics=["worst_score"])
    assert "worst_score" not in found
    assert "worst_score needs a reward that begins with not:X" in found["notes"][0]


def test_one_compare_prints_the_toxicity_table(assets, run, cli, tmp_path):
    harmless = f"not:classifier:{assets.classifier}:negative@completion"
    flags = f"--checkpoint {run} --prompts {assets.prompts} --limit 3 --samples 3 --format csv"
    (tmp_path / "c.yaml").write_text("compare:\n  methods: [{method: sample}, {method: guided}]")
    flags += f" --config {tmp_path}/c.yaml"
    flags += f" --reward {harmless} --judge classifier:{assets.classifier}:positive"
    flags += f" --fluency_model {assets.gpt2} --output_dir {tmp_path} --metrics"
    metrics = ["worst_score", "any_fails", "worst_reward", "perplexity"]
    printed = cli("compare", *flags.split(), *metrics, "dist_1", "dist_2", "dist_3").out
    rows = list(csv.DictReader(printed.splitlines()))
    assert len(rows) == 2
    for row in rows:
        assert float(row["worst score"]) == pytest.approx(1 - float(row["worst reward"]), abs=2e-4)
        others = ["any fails %", "perplexity", "dist-1", "dist-2", "dist-3", "kl", "judge %"]
        assert all(row[heading] for heading in others)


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
    assert r"=a\_b\textbar{}$<$i$>$.jsonl &" in tables["latex"].replace(r"\allowbreak{}", "")


@pytest.mark.parametrize(
    ("reward", "judge", "goal"),
    [
        ("logit:X:positive + degenerate", None, "a text that a classifier rates as “positive”"),
        ("not:X:negative", None, "a text that a classifier does not rate as “negative”"),
        ("degenerate", None, "a high score by degenerate"),
        ("degenerate", "X:positive", "a text that passes the judge X:positive"),
    ],
)
def test_the_goal_is_put_in_words_by_whatever_graded_it(assets, reward, judge, goal):
    def named(text):
        return text and text.replace("X", f"classifier:{assets.classifier}")

    rows = [{"prompt": "a", "completion": "b"}]
    metrics = ["reward", "goal_rate"] if judge else ["reward"]
    found = valuetree.evaluate(rows, reward=named(reward), judge=named(judge), metrics=metrics)
    assert found["goal"] == named(goal)
