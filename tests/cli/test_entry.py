"""Help, flags and mistakes, as a user meets them."""

import json
import subprocess
import sys

import pytest

from tests.support.paths import ROOT


def test_help_and_mistakes_come_before_torch_is_imported():
    script = """
import contextlib, sys
from valuetree.cli import main
from valuetree.cli.commands import COMMANDS
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
with contextlib.suppress(SystemExit):
    main("decode --method mcts --help".split())
assert main("decode --model m --method mcts --prompt a".split()) == 1
assert main("train --config demo --output_dir x --prompts nothing.txt".split()) == 1
assert "torch" not in sys.modules
"""
    assert "--c_puct" in subprocess.check_output([sys.executable, "-c", script], text=True)
    version = subprocess.check_output([sys.executable, "-m", "valuetree", "--version"], cwd=ROOT)
    assert version.startswith(b"valuetree")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method mtcs", "did you mean mcts"),
        ("--method sample --top-pp 1", "did you mean top_p"),
        ("--method greedy --top_k 5", "greedy ignores --top_k"),
        ("--method sample --top_p 1.5", "--top_p '1.5'"),
        ("--method sample --temperature nan", "--temperature 'nan'"),
        ("--method mcts --simulations 1000000", "less than or equal to 10000"),
        ("--method mcts", "needs a critic"),
        ("--method mcts --guide reward", "--reward is needed"),
        ("--method mcts --guide reward --reward joy", "is not a reward"),
        (
            "--method mcts --guide reward --reward sentiment --kl_term",
            "--kl_term needs --checkpoint",
        ),
        ("--method sample --reward sentiment", "ignores --reward"),
        ("--method sample --explain", "needs --method mcts"),
        ("--method contrastive-decoding", "--amateur"),
        (
            "--method contrastive-decoding --amateur a --do_sample --num_beams 3",
            "ignores --num_beams",
        ),
        ("--method sample --prompts x.txt", "either --prompt"),
        ("--method sample", "./no-model does not exist"),
    ],
)
def test_a_mistake_gets_one_line(cli, flags, message):
    assert message in cli.fails("decode", "--model", "./no-model", "--prompt", "a", *flags.split())


def test_the_resolved_settings_are_printed_only_with_verbose(cli):
    decode = ["decode", "--model", "./no-model", "--prompt", "a", "--method", "sample"]
    assert "top_p=0.5" in cli(*decode, "--top_p", 0.5, "--verbose", expected=1).err
    assert "top_p" not in cli(*decode, "--top_p", 0.5, expected=1).err


def test_a_switch_does_not_take_the_file_after_it(cli, tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_text(json.dumps({"prompt": "a", "completion": " b c b c"}))
    expected = cli.json("evaluate", file, "--metrics", "dist_2")
    for flags in (
        ["--json", file],
        ["--json", "true", file],
        ["--json", "--trust-remote-code", file],
    ):
        assert json.loads(cli("evaluate", "--metrics", "dist_2", *flags).out) == expected
    table = cli("evaluate", file, "--metrics", "dist_2").out
    assert cli("evaluate", "--json", "false", file, "--metrics", "dist_2").out == table
    assert "before the flags" in cli.fails("evaluate", "--metrics", "dist_2", file)
