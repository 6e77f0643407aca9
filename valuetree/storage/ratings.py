"""How a policy did on held-out prompts, and which of several did best."""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel


class PartRating(BaseModel):
    """One part of the reward over the held-out texts, normalised and weighted as in training."""

    scored: float
    """The share of the texts to which it gave a score, and not None."""
    mean: float | None = None
    lowest: float | None = None


class Rating(NamedTuple):
    """One evaluation of a policy."""

    reward: float
    """The mean of the raw reward."""
    identity: str | None
    """A digest of the prompts and the reward. Ratings compare only where it is the same."""
    parts: list[PartRating]


def merits(ratings: Sequence[Rating]) -> list[tuple[float, float]]:
    """Sort keys for ratings of one identity: the mean score, and then how much was scored.

    A missing score counts as the lowest that its part gave in any of them, so that it never
    beats a real one.
    """
    table = [rating.parts for rating in ratings]
    floors = [
        min((part.lowest for part in column if part.lowest is not None), default=0.0)
        for column in zip(*table, strict=True)
    ]
    return [_merit(parts, floors) for parts in table]


def _merit(parts: Sequence[PartRating], floors: Sequence[float]) -> tuple[float, float]:
    total = sum(
        part.scored * (part.mean or 0.0) + (1 - part.scored) * floor
        for part, floor in zip(parts, floors, strict=True)
    )
    # Rounding keeps the arithmetic's own error from breaking a tie.
    return round(total, 9), sum(part.scored for part in parts)
