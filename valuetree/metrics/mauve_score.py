"""MAUVE between completions and their references, by mauve-text."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

from valuetree.metrics.readers import LanguageReader
from valuetree.metrics.scorecard import Measure, Scorecard

TOKENS = 128
_SEEDS = 5
_FEWEST = 10
_ENOUGH = 500


def mauve_of(card: Scorecard, reader: LanguageReader) -> Measure:
    """The mean `value` and the `spread` over clustering seeds, or a `note` on why there is none."""
    rows = card.rows
    if not any(row.prompt.reference for row in rows):
        return {
            "note": "mauve needs references: decode whole texts with --prompt_tokens, "
            "or add a reference column"
        }
    references = _starts([row.prompt.reference or "" for row in rows], reader)
    completions = _starts([row.completion for row in rows], reader)
    pairs = [pair for pair in zip(references, completions, strict=True) if all(pair)]
    if len(pairs) < _FEWEST:
        return {
            "note": f"mauve compares texts cut to {TOKENS} tokens, or length would tell them "
            f"apart. It needs {_FEWEST} pairs; of {len(rows)} rows, {sum(map(bool, completions))} "
            f"completions and {sum(map(bool, references))} references are that long"
        }
    import mauve

    human, model = (reader.features(side).numpy() for side in zip(*pairs, strict=True))
    seeds = [abs(card.seed) % 2**30 + 25 + 3 * n for n in range(_SEEDS)]
    with _quiet():
        runs = [mauve.compute_mauve(p_features=human, q_features=model, seed=n) for n in seeds]
    scores = [float(run.mauve) for run in runs]
    found: Measure = {
        "value": fmean(scores),
        "spread": [min(scores), max(scores)],
        "pairs": len(pairs),
        "note": f"mauve is the mean and range of {_SEEDS} clustering seeds, "
        f"on {reader.name} features",
    }
    if len(pairs) < _ENOUGH:
        found["warning"] = (
            f"mauve has only {len(pairs)} pairs; under {_ENOUGH} it is noisy and too high"
        )
    return found


def _starts(texts: list[str], reader: LanguageReader) -> list[list[int]]:
    """Each text's first tokens, or none if it is too short."""
    encoded = reader.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
    return [ids[:TOKENS] if len(ids) >= TOKENS else [] for ids in encoded]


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
