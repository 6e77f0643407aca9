"""The terms that are shown for a token explain its chance."""

import numpy as np
import pytest

from valuetree.report.explain import as_shown, explain

PRIORS = np.array([0.4, 0.2, 0.1])
TERMS = {"proxy": np.array([5.0, 5.5, 8.0]), "goal": np.array([-2.0, -1.0, -2.5])}


def recorded(temperature):
    def softmax(logits):
        weights = np.exp(logits / temperature)
        return weights / weights.sum()

    columns = {
        "prior": PRIORS,
        "unsteered": softmax(np.log(PRIORS)),
        "chance": softmax(np.log(PRIORS) + sum(TERMS.values())),
    }
    children = [
        {"token": n, "text": text, "advantage": -0.1, "children": []}
        | {name: column[n] for name, column in columns.items()}
        | {"terms": {name: term[n] for name, term in TERMS.items()}}
        for n, text in enumerate("abc")
    ]
    return {"value": 0.0, "children": children}


@pytest.mark.parametrize("temperature", [1, 0.7])
def test_a_tokens_terms_add_up_to_the_change_in_its_chance(temperature):
    [tree] = as_shown([recorded(temperature)], {"temperature": temperature})
    for child in tree["children"]:
        gain = np.exp(sum(child["terms"].values()) / temperature)
        assert child["unsteered"] * gain == pytest.approx(child["chance"], rel=0.01)
    for name, term in TERMS.items():
        shown = [child["terms"][name] for child in tree["children"]]
        assert np.diff(shown) == pytest.approx(np.diff(term), abs=0.002)


def test_the_terminal_shows_each_term_by_its_name(capsys):
    explain("It was", [2], [recorded(1)], {"temperature": 1})
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[1] == ["token", "unsteered", "proxy", "goal", "chance"]
    # 0.1 exp(5.5) is 48% of the three weights, and 48 / 14 is exp(1.64 - 0.41).
    assert lines[3] == ['"c"', "14%", "+1.64", "-0.41", "48%", "chosen"]
