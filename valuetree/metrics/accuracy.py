"""A reward model's accuracy on held-out rows, beside that of rules which know nothing."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import fmean

import numpy as np

from valuetree.data.judgements import Judgement
from valuetree.data.splitting import Split

_Z_95 = 1.96


@dataclass(frozen=True)
class Accuracy:
    """Accuracies are shares, from 0 to 1."""

    hits: list[float]
    """For each held-out row, 1 if the model is right, 0 if it is wrong, and a half for a tie."""
    baselines: dict[str, float]
    """By the names that they are shown under."""
    chance: float
    """What guessing gets."""
    by_length: float
    """What length alone gets, whichever way it points."""
    threshold: float = 0
    """The score that parts good texts from bad ones."""

    @property
    def warning(self) -> str | None:
        """Why the model should not be trusted, if there is a reason."""
        accuracy = fmean(self.hits)
        luck = _Z_95 * sqrt(self.chance * (1 - self.chance) / len(self.hits))
        if accuracy <= self.chance + luck:
            return (
                f"the model seems to have learnt nothing: on {len(self.hits)} held-out rows, "
                f"{accuracy:.1%} is not clearly above the {self.chance:.1%} of guessing. Check "
                "the rows, add more, or try more --epochs or another --model"
            )
        if accuracy <= self.by_length:
            return (
                f"length alone gets {self.by_length:.1%}, so the model may have learnt nothing "
                "else: add rows in which length does not give the answer away"
            )
        return None


def pair_accuracy(split: Split, scores: Sequence[float]) -> Accuracy:
    """`scores` are of each held-out row's chosen text and then its rejected one."""
    lengths = [len(text.whole) for row in split.held_out for text in row.texts]
    longer = fmean(_wins(lengths))
    baselines = {"the longer one wins": longer}
    midway = fmean(scores)  # Between the chosen texts' mean and the rejected ones'.
    return Accuracy(_wins(scores), baselines, 0.5, max(longer, 1 - longer), midway)


def _wins(values: Sequence[float]) -> list[float]:
    pairs = zip(values[::2], values[1::2], strict=True)
    return [0.5 if chosen == rejected else float(chosen > rejected) for chosen, rejected in pairs]


def label_accuracy(split: Split, scores: Sequence[float], wanted: Collection[str]) -> Accuracy:
    """A score of 0 or more predicts a wanted label."""
    lengths, truths = _lengths_and_truths(split.held_out, wanted)
    hits = (np.array(scores) >= 0) == truths
    commonest = float(max(truths.mean(), 1 - truths.mean()))
    threshold, longer_is_wanted = _best_threshold(*_lengths_and_truths(split.training, wanted))
    by_length = float((((lengths > threshold) == longer_is_wanted) == truths).mean())
    baselines = {"the commonest label": commonest, "length alone": by_length}
    return Accuracy(hits.astype(float).tolist(), baselines, commonest, by_length)


def _lengths_and_truths(
    rows: Sequence[Judgement], wanted: Collection[str]
) -> tuple[np.ndarray, np.ndarray]:
    lengths = [len(row.texts[0].completion) for row in rows]
    return np.array(lengths), np.array([row.label in wanted for row in rows])


def _best_threshold(lengths: np.ndarray, truths: np.ndarray) -> tuple[int, bool]:
    """The length that best parts the labels, and whether the wanted ones lie above it."""
    thresholds = np.unique(lengths)
    right = np.array([((lengths > threshold) == truths).mean() for threshold in thresholds])
    best = np.abs(right - 0.5).argmax()
    return int(thresholds[best]), bool(right[best] >= 0.5)
