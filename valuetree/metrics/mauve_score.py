"""MAUVE between completions and their references, by mauve-text."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from valuetree.metrics.readers import LanguageReader
from valuetree.storage.generations import Row

TOKENS = 128
_SEEDS = 5
_FEWEST, _ENOUGH = 10, 500


def mauve_of(rows: Sequence[Row], reader: LanguageReader, seed: int) -> dict[str, Any]:
    """`value` is the mean over clustering seeds and `spread` their range; or `note` says why there is none."""
    if not any(row.prompt.reference for row in rows):
        return {"note": "mauve needs references: decode whole texts with --prompt_tokens, or add a reference column"}
    references, completions = (
        reader.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        for texts in ([row.prompt.reference or "" for row in rows], [row.completion for row in rows])
    )
    pairs = [
        (one[:TOKENS], other[:TOKENS])
        for one, other in zip(references, completions, strict=True)
        if min(len(one), len(other)) >= TOKENS
    ]
    if len(pairs) < _FEWEST:
        long = [sum(len(ids) >= TOKENS for ids in side) for side in (completions, references)]
        return {
            "note": f"mauve compares texts cut to {TOKENS} tokens, or length would tell them apart. It needs "
            f"{_FEWEST} pairs; of {len(rows)} rows, {long[0]} completions and {long[1]} references are that long"
        }
    import mauve

    human, model = (reader.features(side).numpy() for side in zip(*pairs, strict=True))
    with _quiet():
        scores = [
            float(mauve.compute_mauve(p_features=human, q_features=model, seed=abs(seed) % 2**30 + 25 + 3 * n).mauve)
            for n in range(_SEEDS)
        ]
    found = {"value": fmean(scores), "spread": [min(scores), max(scores)], "pairs": len(pairs)}
    found["note"] = f"mauve is the mean and range of {_SEEDS} clustering seeds, on {reader.name} features"
    if len(pairs) < _ENOUGH:
        found["warning"] = f"mauve has only {len(pairs)} pairs; under {_ENOUGH} it is noisy and too high"
    return found


@contextmanager
def _quiet() -> Iterator[None]:
    """faiss warns, from C++, about the points per cluster that MAUVE always uses."""
    sys.stderr.flush()
    saved = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
