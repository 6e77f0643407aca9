"""`valuetree prompts`."""

from tests.support import tiny


def test_prompts_from_a_corpus(assets, cli, tmp_path):
    words = ["cats", "dogs", "owls", "bees", "eels", "rats", "elks", "cows", "hens", "apes"]
    sentences = [
        f"Mr. Lee saw {one} and {other} by the old mill today." for one in words for other in words
    ]
    (tmp_path / "corpus.txt").write_text(
        " ".join(
            [
                *sentences,
                sentences[0],
                "Too short.",
                "And this one never ends, however long it gets",
            ]
        )
    )
    build = [
        "prompts",
        "--corpus",
        tmp_path / "corpus.txt",
        "--reward",
        f"classifier:{assets.classifier}:positive",
        "--exclude",
        "RATS",
        "--margin",
        0.4,
    ]
    cli(*build, "--output_dir", tmp_path / "a")
    found = {path: tiny.rows(path) for path in (tmp_path / "a").glob("*/*.jsonl")}
    assert sorted(row["prompt"] for rows in found.values() for row in rows) == sorted(
        f"Mr. Lee saw {one} and" for one in words if one != "rats"
    )
    assert all(
        (row["score"] <= 0.4) == (path.stem == "negative")
        for path, rows in found.items()
        for row in rows
    )
    assert "--overwrite" in cli.fails(*build, "--output_dir", tmp_path / "a")
    cli(*build, "--output_dir", tmp_path / "b", "--model", assets.gpt2, "--continuations", 4)
    assert {
        row["score"] for path in (tmp_path / "b").glob("*/*.jsonl") for row in tiny.rows(path)
    } <= {
        0,
        0.25,
        0.5,
        0.75,
        1,
    }
