"""A method of one's own."""

import csv
import re
import runpy

import pytest
import yaml

import valuetree
from tests.support import tiny
from tests.support.paths import ROOT

LOOKAHEAD = f"{ROOT}/examples/lookahead.py:Lookahead"


def test_a_method_in_a_file_gets_flags_a_row_and_a_check(run, assets, cli, tmp_path):
    decode = [
        "decode",
        "--checkpoint",
        run,
        "--prompts",
        assets.prompts,
        "--output",
        tmp_path / "out.jsonl",
    ]
    (tmp_path / "mine.py").write_text((ROOT / "examples/lookahead.py").read_text())
    cli(*decode, "--method", f"{tmp_path}/mine.py:Lookahead", "--width", 1)
    decoder, own = (
        valuetree.Decoder(run),
        runpy.run_path(f"{ROOT}/examples/lookahead.py")["Lookahead"],
    )
    assert tiny.rows(tmp_path / "out.jsonl") == decoder.decode(tiny.PROMPTS, "greedy")
    assert (
        decoder.decode(["a"], own, width=3)
        == decoder.decode(["a"], own(width=3))
        == decoder.decode(["a"], LOOKAHEAD, width=3)
    )
    (tmp_path / "mine.py").write_text(
        (ROOT / "examples/lookahead.py").read_text().replace("max(", "min(")
    )
    assert "different method" in cli.fails(
        *decode, "--method", f"{tmp_path}/mine.py:Lookahead", "--width", 1
    )

    rows = [{"method": LOOKAHEAD, "depth": [0, 1]}, {"method": "mcts"}]
    (tmp_path / "my.yaml").write_text(
        yaml.safe_dump({"compare": {"methods": rows, "metrics": ["reward"]}})
    )
    compare = [
        "compare",
        "--config",
        tmp_path / "my.yaml",
        *decode[1:5],
        "--output_dir",
        tmp_path / "results",
    ]
    table = cli(*compare, "--width", 2, "--format", "csv").out
    assert [row["method"] for row in csv.DictReader(table.splitlines())] == [
        "Lookahead depth=0",
        "Lookahead depth=1",
        "mcts",
    ]
    assert "keeps the rules" in cli("check-method", LOOKAHEAD, "--depth", 1).out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('{"critic"}', "set()", 'must hold "critic"'),
        ("values.index(max(values))", "__import__('random').randrange(2)", "search.rng"),
        ("while not node.done", "if not node.done", "finished node"),
        ("while not node.done", "while True", "check node.done"),
        ("search.decide(node)", "search.decide(children[0])", "search.decide"),
        ("yield from search.values", "yield search.values", "bare `yield`"),
        ("width: int", "name: int", "rename it"),
        ("(valuetree.Method)", "", "must be a valuetree.Method"),
    ],
)
def test_the_check_names_a_broken_rule(cli, tmp_path, old, new, message):
    (tmp_path / "mine.py").write_text(
        (ROOT / "examples/lookahead.py").read_text().replace(old, new)
    )
    assert message in cli.fails("check-method", f"{tmp_path}/mine.py:Lookahead")


def test_the_manual_shows_the_examples():
    for page, example in (("tutorial", "house_style"), ("your-own-method", "lookahead")):
        snippet = re.search(
            r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL
        )[1]
        assert snippet in (ROOT / f"examples/{example}.py").read_text()
