"""Which words are flags, and which are values."""

import pytest

from valuetree.cli.parser import build_parser
from valuetree.errors import ValuetreeError


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--stop", "---"], {"stop": ["---"]}),
        (["--stop", "###", "---", "-->", "--top-k", "3"], {"stop": ["###", "---", "-->"]}),
        (["--stop", "--", "--seed", "1"], {"stop": ["--"], "seed": "1"}),
        (["--block_end", "--"], {"block_end": "--"}),
        (["--reward", "-helpful.py:f"], {"reward": "-helpful.py:f"}),
        (["--stop=--", "--stop=--end"], {"stop": ["--", "--end"]}),
        (["--stop", "--THE-END--"], {"stop": ["--THE-END--"]}),
        (["--stop", r"---\n"], {"stop": ["---\n"]}),
        (["--block-end", "-----"], {"block_end": "-----"}),
        (["--answer", r"-?\d+"], {"answer": r"-?\d+"}),
        (["--reward", "-degenerate"], {"reward": "-degenerate"}),
        (["--reward", "-0.5*degenerate"], {"reward": "-0.5*degenerate"}),
        (["--strength", "-1e-3"], {"strength": "-1e-3"}),
        (["--prompt", "--well-known words"], {"prompt": "--well-known words"}),
        (["--prompt=a-b --c-d"], {"prompt": "a-b --c-d"}),
    ],
)
def test_a_value_may_start_with_a_dash(words, expected):
    flags, unknown = build_parser().read(["decode", *words])
    assert not unknown
    assert flags.items() >= expected.items()


def test_a_missing_value_does_not_take_the_next_flag():
    with pytest.raises(ValuetreeError, match="--NAME=VALUE"):
        build_parser().read(["decode", "--stop", "--seed", "1"])


def test_two_dashes_still_end_the_flags():
    flags, _ = build_parser().read(["evaluate", "--metrics", "length", "--", "--my-file"])
    assert (flags["metrics"], flags["files"]) == (["length"], ["--my-file"])


@pytest.mark.parametrize("flag", ["--critic", "--config", "--top_k", "--method"])
def test_a_flag_that_takes_one_value_is_refused_twice(flag):
    with pytest.raises(ValuetreeError, match=f"{flag} is given twice"):
        build_parser().read(["decode", flag, "1", flag.replace("_", "-"), "2"])


def test_a_flag_that_takes_a_list_keeps_all_of_its_values():
    flags, _ = build_parser().read(["train", "--prompts", "a", "b", "--prompts", "c"])
    assert flags["prompts"] == ["a", "b", "c"]
