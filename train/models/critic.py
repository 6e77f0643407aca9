"""The critic while it learns."""

from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random

import torch
from torch import Tensor, nn

from valuetree.decode.critics.local import LocalCritic
from valuetree.models.critics import CriticModel, linear_head, save_with_heads
from valuetree.models.heads import TokenHead, ValueHead
from valuetree.models.structure import input_embeddings
from valuetree.runtime.transfers import upload
from valuetree.storage.manifest import GoalScale
from valuetree.train.models.network import Network
from valuetree.train.models.sharding import unsharded
from valuetree.train.rollouts import Episode


class TrainableCritic:
    """A transformer, a value head for each part of the reward, and the all-token head.

    `mix` weights the parts. The heads go on from an `earlier` critic's, if there is one. Every
    process must call each method.
    """

    def __init__(self, network: Network, mix: Sequence[float], earlier: CriticModel | None) -> None:
        self.network = network
        self.mix = torch.tensor(mix)
        width = network.placement.width
        seed = Random(f"{network.placement.settings.seed}/token head").getrandbits(63)
        self.heads = [ValueHead(width) for _ in mix]
        self.token_head = TokenHead(width, self.embeddings(), len(mix), seed)
        nn.ModuleList([*self.heads, self.token_head]).to(network.device)
        if earlier is None:
            return
        parts = earlier.head.weight if earlier.parts is None else earlier.parts
        for head, weight in zip(self.heads, parts, strict=True):
            head.start.copy_(weight)
        if earlier.token_head:
            self.token_head.load_state_dict(earlier.token_head.state_dict())

    def read(self, batch: Sequence[Episode]) -> tuple[Tensor, Tensor]:
        """States [N, width] and values [N, parts]: before each token, and after the last."""
        hidden = self.network.states(batch, finished=True)
        return hidden, torch.stack([head(hidden) for head in self.heads], 1)

    def values(self, episodes: Sequence[Episode]) -> Tensor:
        """[episodes, tokens + 1, parts]: before each token, and after the last."""
        return self.network.table(episodes, lambda batch: self.read(batch)[1], finished=True)

    def embeddings(self) -> Tensor:
        """What the all-token head reads."""
        return unsharded(input_embeddings(self.network.model).detach())

    @torch.no_grad()
    def standardise(self, episodes: Sequence[Episode]) -> None:
        """Fix the mean and deviation by which the heads read a state, from these episodes'."""
        placement = self.network.placement
        moments = torch.zeros(3, placement.width, dtype=torch.float64)
        for batch in self.network.passes(episodes):
            hidden = self.network.states(batch, finished=True).cpu().double()
            moments += torch.stack([(hidden**power).sum(0) for power in range(3)])
        count, total, squares = torch.stack(placement.world.gather(moments)).sum(0)
        mean = total / count
        variance = (squares / count - mean**2).clamp(min=0)
        for head in self.heads:
            head.standardise_by(mean, variance)
        self.standardise_token_head()

    def standardise_token_head(self) -> None:
        """Give it the value heads' statistics, unless it has already learnt on others."""
        if not self.token_head.up.any():
            self.token_head.mean.copy_(self.heads[0].mean)
            self.token_head.std.copy_(self.heads[0].std)

    def for_steering(self, goal: GoalScale | None) -> LocalCritic:
        """The critic as it is now, for a method to ask."""
        runner = self.network.runner()
        parts = self._folded_heads()
        mix = upload(self.mix, parts.device)
        head = linear_head(mix[None] @ parts, parts.new_zeros(1), parts.device)
        runner.critic = CriticModel(runner.model, head, parts, mix, self.token_head)
        return LocalCritic(runner, goal)

    def writer(self) -> Callable[[Path], None]:
        """A function that saves the critic in a folder."""
        model = self.network.whole()
        parts = self._folded_heads()
        return lambda folder: save_with_heads(model, parts, self.mix, self.token_head, folder)

    def _folded_heads(self) -> Tensor:
        return torch.stack([head.folded() for head in self.heads]).detach()
