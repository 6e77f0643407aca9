"""The LaTeX table, compiled."""

import shutil
import subprocess

import pytest

from valuetree.report.table import table_rows, written_forms

METRICS = ("goal_rate", "judge_rate", "kl", "reward", "perplexity", "coherence", "div", "length")
PART = "reward/logit:classifier:distilbert/distilbert-base-uncased-finetuned-sst-2-english:positive"
NAMES = ["PPO", "best-of-10 by reward", "W" * 40, "[a] & 100% of $b_{c} #1 ~^\\", "*", "m " * 30]


def joined(lines):
    return "\n".join(line.text for line in lines)


def result(name):
    figures = dict.fromkeys([*METRICS, PART], 100.0)
    return {
        "name": name,
        **figures,
        "intervals": {metric: [-100.0, 1000.0] for metric in figures},
        "prompts": 64,
        "kl_is_bound": True,
        "rows_per_token": {"policy": 10.0, "critic": 20.0, "proxy reference": 1.0},
        "notes": [f"reward is {PART * 3}", "name it with --reward"],
    }


def test_every_cell_and_note_is_written():
    results = [result("PPO")]
    lines = written_forms(results)["latex"]
    cells = [cell for line in lines if line.row == 0 for cell in line.text.split(" & ")[1:]]
    assert len(cells) == len(table_rows(results)[0]) - 1
    assert r"64 prompts; brackets are 95\% intervals" in joined(lines)
    assert "name it with -{}-reward" in joined(lines)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on the PATH")
@pytest.mark.parametrize("points", [10, 11, 12])
def test_it_compiles_in_an_article_with_no_overfull_box(points, tmp_path):
    cases = [NAMES[:1], NAMES, [f"guided strength={number}" for number in range(70)]]
    tables = [joined(written_forms(list(map(result, names)))["latex"]) for names in cases]
    start = rf"\documentclass[{points}pt]{{article}}\begin{{document}}"
    (tmp_path / "a.tex").write_text("\n".join([start, *tables, r"\end{document}"]))
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "a.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
    assert "Overfull" not in done.stdout
