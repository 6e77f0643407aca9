"""The critic while it learns."""

from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random

import torch
from torch import Tensor, nn

from valuetree.decode.backends.runner import Runner
from valuetree.models.critics import CriticModel, linear_head, save_with_heads
from valuetree.models.heads import TokenHead, ValueHead
from valuetree.models.structure import backbone
from valuetree.train.optimization import Optimizer
from valuetree.train.placement import Placement
from valuetree.train.rollouts import Episode, to_table, unflatten
from valuetree.train.settings import FitSettings
from valuetree.train.sharding import unsharded

# Times the value heads' learning rate: its inputs have unit length, and theirs unit variance.
_TOKEN_HEAD_RATE = 5


class TrainableCritic(nn.Module):
    """A transformer, a value head for each part of the reward, and the all-token head.

    `mix` weights the parts. All of it goes on from an `earlier` critic, if there is one.
    """

    def __init__(
        self, placement: Placement, mix: Sequence[float], seed: int, earlier: CriticModel | None
    ) -> None:
        super().__init__()
        self.placement = placement
        self.mix = torch.tensor(mix)
        self.model = placement.new_critic(earlier)
        self.width = placement.width(self.model)
        self.heads = [ValueHead(self.width).to(placement.device) for _ in mix]
        self._registered_heads = nn.ModuleList(self.heads)
        head_seed = Random(f"{seed}/token head").getrandbits(63)
        self.token_head = TokenHead(self.width, self.embeddings(), len(mix), head_seed)
        self.token_head.to(placement.device)
        if earlier:
            self._go_on_from(earlier)

    def _go_on_from(self, earlier: CriticModel) -> None:
        parts = earlier.head.weight if earlier.parts is None else earlier.parts
        for head, weight in zip(self.heads, parts, strict=True):
            head.start.copy_(weight)
        if earlier.token_head:
            self.token_head.load_state_dict(earlier.token_head.state_dict())

    def add_to(self, optimizer: Optimizer, settings: FitSettings) -> None:
        """Have the optimiser train each piece, under the name that it has in checkpoints."""
        rate = settings.head_learning_rate
        optimizer.add("critic", self.model, settings.critic_learning_rate)
        for index, head in enumerate(self.heads):
            optimizer.add(f"head{index or ''}", head, rate, save_buffers=True)
        optimizer.add("token_head", self.token_head, _TOKEN_HEAD_RATE * rate, save_buffers=True)

    def forward(self, batch: Sequence[Episode]) -> tuple[Tensor, Tensor]:
        """States [N, width] and values [N, parts]: before each token, and after the last."""
        hidden = self.placement.states(self.model, batch, finished=True)
        return hidden, torch.stack([head(hidden) for head in self.heads], 1)

    def embeddings(self) -> Tensor:
        """What the all-token head reads. Every process must call this."""
        return unsharded(backbone(self.model).get_input_embeddings().weight.detach())

    @torch.no_grad()
    def values(self, episodes: Sequence[Episode]) -> Tensor:
        """[episodes, tokens + 1, parts]: before each token, and after the last."""
        rows: dict[int, Tensor] = {}
        for batch in self.placement.passes(self.model, episodes):
            _, values = self(batch)
            rows |= unflatten(values, batch, finished=True)
        return to_table(self.placement.world.gather(rows))

    @torch.no_grad()
    def standardise(self, episodes: Sequence[Episode]) -> None:
        """Fix the mean and deviation by which the heads read a state, from these episodes'."""
        moments = torch.zeros(3, self.width, dtype=torch.float64)
        for batch in self.placement.passes(self.model, episodes):
            hidden = self.placement.states(self.model, batch, finished=True).cpu().double()
            moments += torch.stack([(hidden**power).sum(0) for power in range(3)])
        count, total, squares = torch.stack(self.placement.world.gather(moments)).sum(0)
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

    def runner(self) -> Runner:
        """The critic as it is now, for a method to steer with. Every process must call this."""
        device = self.placement.device
        runner = self.placement.runner(self.model)
        parts = self._folded_heads()
        mix = self.mix.to(device)
        head = linear_head(mix[None] @ parts, torch.zeros(1), device)
        return runner.variant(CriticModel(runner.model, head, parts, mix, self.token_head))

    def writer(self) -> Callable[[Path], None]:
        """A function that saves the critic in a folder. Every process must ask for it."""
        model = self.placement.whole(self.model)
        parts = self._folded_heads()
        return lambda folder: save_with_heads(model, parts, self.mix, self.token_head, folder)

    def _folded_heads(self) -> Tensor:
        return torch.stack([head.folded() for head in self.heads]).detach()
