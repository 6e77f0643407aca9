"""A reward, as the engine asks it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from valuetree.decode.text.from_prompts import reward_input
from valuetree.decode.tree import Prefix
from valuetree.rewards.reward import Score
from valuetree.rewards.weighted_sum import Scale, WeightedSum

_NO_SCORE = -10.0
"""In deviations, for each unit of weight: below real scores, yet fit to be averaged."""


@dataclass(frozen=True, eq=False)
class RewardScorer:
    """It scores each prefix once, however its score is used."""

    reward: WeightedSum
    scale: Scale | None = None
    mix: Sequence[float] | None = None

    def raw(self, prefixes: Sequence[Prefix]) -> list[float]:
        """The weighted sum of the parts as they are."""
        return [score.value for score in self._scores(prefixes)]

    def normalised(self, prefixes: Sequence[Prefix]) -> list[float]:
        """On the scale of a critic's values."""
        assert self.scale is not None, "a method that needs the scale is given one"
        floor = _NO_SCORE * sum(self.mix or self.scale.mix)
        return [floor if rank == -inf else rank for rank in self.ranks(prefixes)]

    def ranks(self, prefixes: Sequence[Prefix]) -> list[float]:
        """To order texts by. A reward of one part needs no scale for that."""
        scores = self._scores(prefixes)
        if self.scale is not None:
            return [self.scale.merit(score.parts, self.mix) for score in scores]
        return [score.value if score.applies else -inf for score in scores]

    def _scores(self, prefixes: Sequence[Prefix]) -> list[Score]:
        unscored = [prefix for prefix in dict.fromkeys(prefixes) if self not in prefix.answers]
        if unscored:
            texts = [reward_input(prefix.task, prefix.tokens()) for prefix in unscored]
            for prefix, score in zip(unscored, self.reward(texts), strict=True):
                prefix.answers[self] = score
        return [prefix.answers[self] for prefix in prefixes]
