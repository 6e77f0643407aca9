"""A reward model's accuracy, and the baselines beside it."""

import pytest

from valuetree.data.judgements import Judgement, Text
from valuetree.data.prompts import Prompt
from valuetree.data.splitting import Split
from valuetree.metrics.accuracy import Accuracy, label_accuracy, pair_accuracy


def row(*texts, label=None):
    return Judgement([Text(Prompt(""), text) for text in texts], label)


def test_pairs_count_a_tie_as_half():
    rows = [row("a", "bb"), row("a", "bb"), row("a", "bb"), row("a", "b")]
    found = pair_accuracy(Split([], rows, []), [1, 0, 0, 1, 2, 2, 5, 4])
    assert found.hits == [1, 0, 0.5, 1]
    assert (found.baselines, found.by_length) == ({"the longer one wins": 0.125}, 0.875)


def test_the_length_that_parts_labels_comes_from_the_training_rows():
    training = [row("a", label="good"), row("aa", label="good"), row("aaaa", label="bad")]
    held_out = [row("a" * size, label="good") for size in (1, 3, 4)] + [row("aaaaa", label="bad")]
    found = label_accuracy(Split(training, held_out, []), [1, -1, 1, -1], {"good"})
    assert found.hits == [1, 0, 1, 1]
    assert found.baselines == {"the commonest label": 0.75, "length alone": 0.5}


@pytest.mark.parametrize(
    ("right", "chance", "by_length", "expected"),
    [
        (59, 0.5, 0.5, "not clearly above"),
        (61, 0.5, 0.5, None),
        (92, 0.9, 0.5, "not clearly above"),
        (80, 0.5, 0.8, "length alone"),
    ],
)
def test_a_model_must_beat_luck_and_length(right, chance, by_length, expected):
    warning = Accuracy([1] * right + [0] * (100 - right), {}, chance, by_length).warning
    assert expected in warning if expected else warning is None
