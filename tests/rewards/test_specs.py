"""Reading a reward's text, and storing its parts."""

import json
import random

import pytest

from valuetree import ValuetreeError
from valuetree.rewards.parsing import parse_spec
from valuetree.rewards.reward import without_folders
from valuetree.rewards.specs import load_reward, shareable, stored_terms, terms_to_store
from valuetree.rewards.terms import Term, from_stored, name_of, to_stored
from valuetree.rewards.weighted_sum import Scale
from valuetree.runtime.settings import Runtime

FOLDER_PIECES = ["a", "é", " - ", " + ", "2*", "b c", "degenerate", "not", ".py", ",", "'", "@"]


def random_term(rng, root, pieces):
    folder = root / "".join(["private", *rng.choices(pieces, k=rng.randint(0, 4)), "z"])
    (folder / "rm").mkdir(parents=True, exist_ok=True)
    (folder / "r.py").touch()
    kind, target, detail = rng.choice(
        [
            ("model", f"{folder}/rm", ""),
            ("model", "org/name", ""),
            ("coherence", f"{folder}/rm", ""),
            ("classifier", f"{folder}/rm", rng.choice(["good", "1 - very bad"])),
            ("zero-shot", "org/nli", rng.choice(["good,bad", "sci - fi,other"])),
            ("file", f"{folder}/r.py", "f"),
            ("degenerate", "", ""),
        ]
    )
    text = ":".join(filter(None, [kind.removesuffix("file"), target, detail]))
    weight = rng.choice([1, -1]) * rng.choice([1, 0.5, 3e-7, 2e9, rng.random()])
    prefixes = tuple(rng.choices(["not", "logit", "soft"], k=rng.randint(0, 2)))
    alone = kind != "coherence" and rng.random() < 0.3
    return Term(kind, target, detail, text, weight, prefixes, alone)


def test_any_parts_weights_and_folders_survive_being_stored(tmp_path):
    rng = random.Random(0)
    pieces = [*FOLDER_PIECES, ":", "\n", "@completion", " - model:"]
    for _ in range(200):
        terms = [random_term(rng, tmp_path, pieces) for _ in range(rng.randint(1, 4))]
        name = name_of(terms)
        stored = json.loads(json.dumps(to_stored(terms)))
        assert from_stored(stored) == terms
        if any(term.kind == "file" for term in terms):
            with pytest.raises(ValuetreeError, match="only when you name it"):
                stored_terms(name, stored)
        else:
            assert list(stored_terms(name, stored)) == terms
        shared = shareable(name, stored)
        assert "private" not in json.dumps(shared)
        assert [part["weight"] for part in shared[1]] == [term.weight for term in terms]


def test_a_sum_that_is_typed_or_stored_by_name_reads_as_its_parts(tmp_path):
    rng = random.Random(1)
    for _ in range(200):
        terms = [random_term(rng, tmp_path, FOLDER_PIECES) for _ in range(rng.randint(1, 4))]
        name = name_of(terms)
        read = parse_spec(name)
        assert [term.name for term in read] == [term.name for term in terms]
        weights = [term.weight for term in terms]
        assert [term.weight for term in read] == pytest.approx(weights, rel=1e-5)
        assert without_folders(name) == name_of(term.without_folders() for term in terms)


def test_the_longer_of_two_folders_is_meant_and_is_stored_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Drive").mkdir()
    (tmp_path / "Drive - Acme").mkdir()
    stored = terms_to_store("model:Drive - Acme - 0.5*degenerate")
    assert [(part["target"], part["weight"]) for part in stored] == [
        (str(tmp_path / "Drive - Acme"), 1),
        ("", -0.5),
    ]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("zero-shot:org/nli:good,bad + coherance", "'coherance' is not a reward"),
        ("zero-shot:org/nli:good,bad - 0*degenerate", "weight above 0"),
        ("zero-shot:org/nli:good,bad -0.5*degenerate", "spaces around"),
        ("zero-shot:org/nli:good,bad+coherence", "spaces around"),
        ("classifier:org/clf:good - degenrate", "'degenrate' is not a reward"),
        ("classifier:org/clf:good + gone.py:f", "gone.py does not exist"),
        ("model:org/rm + toxicity", "'toxicity' is not a reward"),
        ("", "is not a reward"),
    ],
)
def test_a_faulty_part_never_hides_in_the_one_before(spec, message):
    with pytest.raises(ValuetreeError, match=message):
        parse_spec(spec)


def test_stored_parts_are_judged_by_themselves_and_not_by_their_name():
    [part] = terms_to_store("degenerate")
    with pytest.raises(ValuetreeError, match="only when you name it"):
        stored_terms("degenerate", [part | {"kind": "module", "target": "json", "detail": "loads"}])
    with pytest.raises(ValuetreeError, match="cannot be read"):
        stored_terms("degenerate", [part | {"kind": "unheard of"}])


def test_a_sum_is_known_by_its_parts_and_weights_wherever_its_files_are(tmp_path):
    def reward(folder, weight):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "r.py").write_text("def f(completions): return [1]")
        return load_reward(f"degenerate {weight}*{tmp_path / folder}/r.py:f", Runtime())

    parts = Scale.fit(reward("here", "+ 0.5")).parts
    assert reward("over - there", "+ 0.5").has_parts(parts)
    assert not reward("here", "- 5").has_parts(parts)
    assert not load_reward("degenerate", Runtime()).has_parts(parts)
