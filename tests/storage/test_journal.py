"""A generations file while it is being written."""

import pytest

import valuetree
from valuetree.storage.generations import beside
from valuetree.storage.journal import Journal


def rows_with(kls):
    facts = {"kl_is_bound": True, "kl_candidates": 50}
    return [
        {"index": n, "sample": 0, "prompt": f"p{n}", "completion": "a", "token_ids": [1]}
        | ({} if kl is None else {"kl": kl, **facts})
        for n, kl in enumerate(kls)
    ]


def write(path, rows, identity=None):
    identity = identity or {"seed": 0}
    journal = Journal(path)
    attempt, _ = journal.open(identity, len(rows), overwrite=True)
    for row in reversed(rows):
        journal.append(attempt, 0, row, {"seconds": 1})
    journal.finish({"identity": identity}, len(rows))


def test_kl_goes_beside_the_file_and_is_always_reported(tmp_path):
    def reward(completions, **columns):
        assert not any(name.startswith("kl") for name in columns)
        return [0] * len(completions)

    path = tmp_path / "a.jsonl"
    write(path, rows_with([1.0, 2.0, 6.0]))
    assert "kl" not in path.read_text()
    for given in (path, rows_with([1.0, 2.0, 6.0])):
        found = valuetree.evaluate(given, reward=reward, metrics=["reward"])
        assert (found["kl"], found["kl_is_bound"], found["kl_candidates"]) == (3, True, 50)
        assert found["intervals"]["kl"] == [1, 6]
    path.write_text(path.read_text().partition("\n")[2])
    assert valuetree.evaluate(path, metrics=["kl"])["kl"] == 4
    write(path, rows_with([1.0, None]))
    assert not beside(path, "kl").exists()
    assert not {"kl", "kl_is_bound"} & valuetree.evaluate(path, metrics=["kl"]).keys()


def test_a_key_that_was_not_stored_was_at_its_default(tmp_path):
    path = tmp_path / "a.jsonl"
    write(path, rows_with([None]))
    assert Journal(path).open({"seed": 0, "top_p": 1, "stop": None}, 1, False, {"top_p": 1}) is None
    for change in ({"top_p": 0.5}, {"top_p": 1, "stop": ["a"]}):
        with pytest.raises(valuetree.ValuetreeError, match=f"different {list(change)[-1]}"):
            Journal(path).open({"seed": 0} | change, 1, False, {"top_p": 1})
