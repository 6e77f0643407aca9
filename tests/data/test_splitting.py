"""No held-out row is related to a training row."""

import json

import pytest

from valuetree.data.judgements import JudgementSelection, read_judgements
from valuetree.data.splitting import split_by_prompt
from valuetree.errors import ValuetreeError

RELATED = {
    "prompt": lambda n: [
        {"prompt": prompt, "chosen": " a", "rejected": f" {len(prompt)}"}
        for prompt in (f"topic {n}", f"Topic  {n}")
    ],
    "inferred prompt": lambda n: [
        {"chosen": f"topic {n}? {start} a", "rejected": f"topic {n}? {start} b"}
        for start in ("It is", "Sure. So")
    ],
    "dialogue": lambda n: [
        {"chosen": f"{start}\n\nAssistant: a", "rejected": f"{start}\n\nAssistant: b"}
        for start in (f"Human: topic {n}", f"Human: topic {n}\n\nAssistant: c\n\nHuman: more")
    ],
    "text": lambda n: [
        {"chosen": f"a {n}", "rejected": f"b {n}"},
        {"chosen": f"b {n}", "rejected": f"c {n}"},
    ],
}


def rows_of(tmp_path, form, topics):
    path = tmp_path / "rows.json"
    path.write_text(json.dumps([row for n in range(topics) for row in RELATED[form](n)]))
    return read_judgements(str(path), JudgementSelection())


@pytest.mark.parametrize("form", RELATED)
def test_related_rows_stay_together(tmp_path, form):
    rows = rows_of(tmp_path, form, 30)
    split = split_by_prompt(rows, 0.2, 0)
    training, held_out = ({rows.index(row) // 2 for row in side} for side in split[:2])
    assert training.isdisjoint(held_out)
    assert (len(split.training), len(split.held_out), len(set(split.groups))) == (48, 12, 6)
    assert split == split_by_prompt(rows, 0.2, 0) != split_by_prompt(rows, 0.2, 1)


@pytest.mark.parametrize("fraction", [0.01, 0.99])
def test_neither_side_is_empty(tmp_path, fraction):
    split = split_by_prompt(rows_of(tmp_path, "prompt", 2), fraction, 0)
    assert len(split.training) == len(split.held_out) == 2


def test_one_prompt_cannot_be_split(tmp_path):
    with pytest.raises(ValuetreeError, match="none can be held out"):
        split_by_prompt(rows_of(tmp_path, "prompt", 1), 0.2, 0)
