"""A critic that predicts the chance of the goal, if the text goes on unsteered.

Its episodes are steered up to a random position and plain after it, and it learns only from that
position on (as in FUDGE, and Q#, arXiv 2502.20548). A critic fitted to wholly steered episodes
would expect to be rescued, and `guided` would ease off at once.
"""

from collections.abc import Sequence
from math import copysign, tanh
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from valuetree.decode.context import Search
from valuetree.decode.draw_rule import CANDIDATES, CONFIDENCE
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.guided import Guided
from valuetree.decode.requests import Steps
from valuetree.decode.tree import Node
from valuetree.errors import ValuetreeError
from valuetree.rewards.reward import Score
from valuetree.rewards.weighted_sum import WeightedSum
from valuetree.storage.manifest import CriticRecord, GoalScale
from valuetree.train.rollouts import Episode
from valuetree.train.stages.critic import CriticStage

_PLAIN_SHARE = 0.25
_STRENGTH = 5.0
_SURE = 8.0  # The logit that a chance of 1 stands for. Near 0.5, the labels have the same slope.


class SteeredThenPlain(Guided):
    """`guided` up to a random position, and then top-k sampling with no proxy and no critic."""

    @override
    def decode(self, node: Node, search: Search) -> Steps[Node]:
        steered = search.rng.randint(1, node.prefix.task.max_new_tokens)
        if search.rng.random() < _PLAIN_SHARE:
            steered = 0
        if steered:
            node = yield from search.extend(node, self.rule(), steered)
        if not node.done:  # These draws are not noted, so an episode's choices end here.
            plain = self.rule()._replace(strength=None, without_proxy=True)
            [node] = yield from search.grow([node], plain)
        return node


class GoalStage(CriticStage):
    """Critic steps with `critic_target` goal."""

    top_k_by_default = CANDIDATES
    keeps_choices = True

    @property
    def goal(self) -> GoalScale:
        """The way back from a label to the first part's normalised score."""
        part = self.environment.scale.parts[0]
        sign = copysign(1, part.weight)
        threshold = self.settings.goal_threshold
        if threshold is not None:  # A label does not say by how much, so take one deviation.
            return GoalScale(slope=2, offset=(threshold - part.mean) / part.std - 1)
        if _is_logit(self.environment.reward):  # On the logit, ever more praise would pay.
            offset = (-_SURE - sign * part.mean) / part.std
            return GoalScale(slope=2 * _SURE / part.std, offset=offset)
        failure = 0 if sign > 0 else 1
        return GoalScale(slope=1 / part.std, offset=sign * (failure - part.mean) / part.std)

    @override
    def method(self) -> Method:
        temperature, top_k, _, strength = self.sampling
        return SteeredThenPlain(strength=strength, branching=top_k, temperature=temperature)

    @override
    def objective(self, episodes: Sequence[Episode]) -> tuple[Tensor, Tensor]:
        targets, learnt = super().objective(episodes)
        reward = self.environment.reward
        labels = [goal_label(each.score, reward, self.settings.goal_threshold) for each in episodes]
        labels = list(map(_lesser, labels, (each.second_score for each in episodes)))
        targets[..., 0] = torch.tensor(labels)[:, None]
        steered = torch.tensor([len(episode.choices) for episode in episodes])
        return targets, learnt & (torch.arange(learnt.shape[1]) >= steered[:, None])

    @override
    def critic_record(self) -> CriticRecord:
        record = super().critic_record()
        first, *others = self.environment.scale.mix
        suited: dict[str, Any] = {
            "strength": _STRENGTH,
            "confidence": CONFIDENCE,
            "branching": self.sampling.top_k,
            # `strength` does not multiply the other parts, so their weights must stand beside it.
            "mix": [first, *(round(_STRENGTH * weight / first, 3) for weight in others)],
        }
        return record.model_copy(update={"defaults": suited | record.defaults})


def goal_label(score: Score, reward: WeightedSum, threshold: float | None) -> float:
    """From 0 to 1: by the threshold if there is one, else sigmoid(logit / 2) or the probability."""
    is_subtracted = reward.weights[0] < 0
    if is_subtracted and threshold is not None:
        raise ValuetreeError(
            "--goal_threshold asks for more of the first part, which the reward subtracts: "
            "for --critic_target goal, make it a part that is added"
        )
    raw = score.parts[0]
    if raw is None or threshold is not None:
        return float(raw is not None and bool(score.meets(threshold)))
    chance = (1 + tanh(raw / 4)) / 2 if _is_logit(reward) else raw
    if not 0 <= chance <= 1:
        raise ValuetreeError(
            f"--critic_target goal needs a probability, and {reward.names[0]} "
            f"gave {raw:.3g}: say what meets the goal with --goal_threshold"
        )
    return 1 - chance if is_subtracted else chance


def _lesser(label: float, second: float | None) -> float:
    """Steering that one model alone labels eases off as soon as it has fooled that model."""
    if second is None:
        return label
    if not 0 <= second <= 1:
        raise ValuetreeError(f"--second_reward must give a probability, and gave {second:.3g}")
    return min(label, second)


def _is_logit(reward: WeightedSum) -> bool:
    return list(reward.parts[0].term.prefixes[:1]) == ["logit"]
