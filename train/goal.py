"""A critic that predicts the chance of the goal, if the text goes on unsteered.

Its episodes are steered up to a random position and plain after it, and it learns only from that
position on (as in FUDGE, and Q#, arXiv 2502.20548). A critic fitted to wholly steered episodes
would expect to be rescued, and `guided` would ease off at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import override

from valuetree.decode.context import Search
from valuetree.decode.methods.guided import Guided
from valuetree.decode.queries import CANDIDATES, CONFIDENCE
from valuetree.decode.requests import Steps
from valuetree.decode.tree import Node
from valuetree.storage.manifest import CriticRecord
from valuetree.train import losses
from valuetree.train.fit_critic import CriticStage, Objective
from valuetree.train.goal_labels import goal_labels, goal_scale
from valuetree.train.rollouts import Episode, Rollout

_PLAIN_SHARE = 0.25
_STRENGTH = 5.0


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


@dataclass(frozen=True)
class GoalObjective(Objective):
    """The first head gives a logit, and is fitted to its labels by cross-entropy."""

    @override
    def losses(self, values: Tensor, targets: Tensor) -> Tensor:
        goal = F.binary_cross_entropy_with_logits(values[:, :1], targets[:, :1], reduction="none")
        return torch.cat([goal, losses.value_loss(values[:, 1:], targets[:, 1:])], 1)

    @override
    def judged(self, values: Tensor, mix: Tensor) -> tuple[Tensor, Tensor]:
        return values[..., 0].sigmoid(), self.targets[..., 0]


class GoalStage(CriticStage):
    """Critic steps with `critic_target` goal."""

    top_k_by_default = CANDIDATES

    @override
    def rollout(self, step: int) -> Rollout:
        method = SteeredThenPlain(
            strength=self.sampling.strength,
            branching=self.sampling.top_k,
            temperature=self.sampling.temperature,
        )
        goal = goal_scale(self.trainer)
        return Rollout(self.trainer.sample(step, self.runner(), method, goal=goal))

    @override
    def objective(self, rollout: Rollout) -> Objective:
        episodes = rollout.episodes
        targets = super().objective(rollout).targets.clone()
        targets[..., 0] = torch.tensor(goal_labels(self.trainer, episodes))[:, None]
        steered = torch.tensor([len(episode.choices) for episode in episodes])
        return GoalObjective(targets, torch.arange(targets.shape[1]) >= steered[:, None])

    @override
    def values(self, episodes: Sequence[Episode]) -> Tensor:
        values = super().values(episodes)
        values[..., 0] = goal_scale(self.trainer).value(values[..., 0])
        return values

    @override
    def critic_record(self) -> CriticRecord:
        record = super().critic_record()
        first, *others = self.trainer.scale.mix
        suited: dict[str, Any] = {
            "strength": _STRENGTH,
            "confidence": CONFIDENCE,
            "branching": self.sampling.top_k,
            # `strength` does not multiply the other parts, so their weights must stand beside it.
            "mix": [first, *(round(_STRENGTH * weight / first, 3) for weight in others)],
        }
        changes = {"target": "goal", "goal": goal_scale(self.trainer)}
        return record.model_copy(update=changes | {"defaults": suited | record.defaults})
