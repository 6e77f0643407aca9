"""Fitting a critic to a policy's episodes. PPO adds the policy's half to this."""

import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from valuetree.core.codec import Codec
from valuetree.core.critics import Critic, save_critic
from valuetree.core.degeneracy import loops
from valuetree.core.errors import ValuetreeError
from valuetree.core.kernels import PackedWeight, speed_up
from valuetree.core.models import unwrapped
from valuetree.core.processes import World
from valuetree.core.prompts import Prompt
from valuetree.decode.engine import Job
from valuetree.decode.models import Models
from valuetree.decode.network import Network, verified
from valuetree.decode.sample import Sample as Sampling
from valuetree.decode.tree import Task
from valuetree.rewards.reward import Reward, Scale
from valuetree.train import objectives
from valuetree.train.networks import ValueHead, trainable_copy
from valuetree.train.rollouts import Episode, column, deal, hidden_states, microbatches, prompt_order, sample_episodes
from valuetree.train.settings import FitSettings

Backward = Callable[[Sequence[Episode], Sequence[Episode], int], dict[str, float]]
"""Adds a microbatch's part of its minibatch's gradient, in this epoch, and returns its part of the figures."""


@dataclass(frozen=True)
class Start:
    """What a training starts from."""

    model: Any
    codec: Codec
    prompts: Sequence[Prompt]
    reward: Reward
    critic: Critic | None = None
    scale: Scale | None = None
    policy_folder: Path | None = None
    """Where the frozen policy is stored, if in a checkpoint of ours."""


class CriticTrainer:
    """Every process samples a share of a step's episodes, and then holds all of them.

    So advantages, minibatches and losses are those of a single process. Only the forward and backward
    passes are shared out, and their gradients summed. All randomness is a function of (seed, step).
    """

    kl_coef, gamma = 0.0, 1.0

    def __init__(self, settings: FitSettings, start: Start, world: World) -> None:
        self.settings, self.start, self.world = settings, start, world
        length, codec = settings.max_new_tokens, start.codec
        self.tasks = [Task(codec.encode(prompt, length), length, codec.stop, prompt) for prompt in start.prompts]
        self.banned = sorted(codec.stop) if settings.ban_eos else []
        self.scale = start.scale or Scale()
        self.sampling = Sampling(temperature=settings.temperature, top_p=getattr(settings, "top_p", 1.0))
        self.frozen_policy: Network | None = verified(start.model)
        self.device = self.frozen_policy.device
        self.packed: dict[int, PackedWeight] = {}
        self.critic = self.learner(start.critic.model if start.critic else start.model, "critic")
        self.head = ValueHead(self.frozen_policy.width).to(self.device)
        if start.critic:
            self.head.start.copy_(start.critic.head.weight[0])
        self.optimizer = torch.optim.AdamW([{"params": []}], betas=(0.9, 0.99), weight_decay=0)
        self.trained: dict[str, nn.Module] = {}
        self.add_to_optimizer("critic", self.critic, settings.critic_learning_rate)
        self.add_to_optimizer("head", self.head, settings.head_learning_rate)

    def learner(self, model: Any, role: str) -> Any:
        with torch.random.fork_rng([]):  # peft draws on the CPU, so every process gets the same adapter.
            torch.default_generator.manual_seed(Random(f"{self.settings.seed}/{role}").getrandbits(63))
            learner = trainable_copy(model, self.settings)
        if self.settings.lora:
            speed_up(learner, self.packed, few_rows=False)
        elif role == "critic":
            unwrapped(learner).requires_grad_(False).base_model.requires_grad_(True)
        return learner

    def add_to_optimizer(self, name: str, module: nn.Module, learning_rate: float) -> None:
        self.trained[name] = module
        self.optimizer.add_param_group({"params": trainable(module), "lr": learning_rate, "peak_lr": learning_rate})

    def autocast(self) -> Any:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.settings.dtype == "bfloat16")

    def sampler(self) -> Models:
        assert self.frozen_policy is not None
        return Models(self.frozen_policy, banned=self.banned)

    def sample(self, step: int, first: int, count: int) -> list[Episode]:
        """This process's share of `count` episodes."""
        order = prompt_order(len(self.tasks), self.settings.seed, first, count)
        jobs = self.world.share([Job(number, self.tasks[index], [0]) for number, index in enumerate(order)])
        seed, width = (
            f"{self.settings.seed}/step {step}",
            4 * self.settings.batch_size,
        )  # Sampling keeps no activations.
        return sample_episodes(self.sampler(), self.sampling, jobs, seed, width, self.start.codec, self.start.reward)

    @torch.no_grad()
    def calibrate(self) -> None:
        """Fix the reward's scale and the head's statistics, once, under the initial policy."""

        def measure() -> tuple[list[float], Tensor]:
            episodes = self.sample(0, 0, self.settings.calibration_episodes)
            moments = torch.zeros(3, len(self.head.weight), dtype=torch.float64)
            for batch in microbatches(episodes, self.settings.batch_size, self.device):
                with self.autocast():
                    hidden = hidden_states(self.critic, batch, finished=True).cpu().double()
                moments += torch.stack([(hidden**power).sum(0) for power in range(3)])
            return [episode.score.value for episode in episodes], moments

        scores, moments = zip(*self.world.each(measure), strict=True)
        self.scale = self.start.scale or Scale.fit([value for share in scores for value in share])
        count, total, squares = torch.stack(moments).sum(0)
        self.head.standardise_by(total / count, (squares / count - (total / count) ** 2).clamp(min=0))

    def collect(self, step: int) -> list[Episode]:
        """All of a step's episodes, in every process."""
        count = self.settings.episodes_per_step
        shares = self.world.each(lambda: self.read(self.sample(step, (step - 1) * count, count)))
        return sorted((episode for share in shares for episode in share), key=lambda episode: episode.number)

    def read(self, episodes: list[Episode]) -> list[Episode]:
        """Add what the networks say of the episodes before the update. Monte Carlo targets need none of it."""
        return episodes

    def set_targets(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            episode.targets = [self.scale(episode.score.value)] * (len(episode.tokens) + 1)

    def update(self, step: int, episodes: Sequence[Episode]) -> dict[str, float]:
        remaining = 1 - (step - 1) / self.settings.steps if self.settings.lr_schedule == "linear" else 1
        for group in self.optimizer.param_groups[1:]:
            group["lr"] = group["peak_lr"] * remaining
        losses = self.learn(step, episodes)
        return {**self.describe(episodes), **losses}

    def learn(self, step: int, episodes: Sequence[Episode]) -> dict[str, float]:
        """Update the critic, and leave on each episode the values that it gave just before learning from it."""
        self.set_targets(episodes)
        seen: dict[int, list[float]] = {}

        def backward(batch: Sequence[Episode], minibatch: Sequence[Episode], epoch: int) -> dict[str, float]:
            with self.autocast():
                hidden = hidden_states(self.critic, batch, finished=True)
            values, count = self.head(hidden), sum(len(episode.targets) for episode in minibatch)
            loss = objectives.value_loss(values, column(batch, "targets", self.device)).sum() / count
            loss.backward()
            if epoch == 0:
                deal(values.detach(), batch, "values", extra=1)
                seen.update({episode.number: episode.values for episode in batch})
            return {"loss/value": loss.item()}

        losses = self.run_epochs(step, episodes, backward, [*trainable(self.critic), *trainable(self.head)])
        values = {number: own for share in self.world.gather(seen) for number, own in share.items()}
        for episode in episodes:
            episode.values = values[episode.number]
        return losses

    def run_epochs(
        self, step: int, episodes: Sequence[Episode], backward: Backward, weights: list[nn.Parameter]
    ) -> dict[str, float]:
        """One update of `weights` a minibatch. Returns the means of what `backward` reports."""
        settings, rng = self.settings, Random(f"{self.settings.seed}/minibatches/{step}")
        sums: Counter[str] = Counter()
        for epoch in range(settings.epochs):
            shuffled = rng.sample(episodes, len(episodes))
            for minibatch in (shuffled[index :: settings.updates] for index in range(settings.updates)):
                for batch in microbatches(self.world.share(minibatch), settings.batch_size, self.device):
                    sums.update(backward(batch, minibatch, epoch))
                self.descend(step, weights)
        totals: Counter[str] = Counter()
        for share in self.world.gather(sums):
            totals.update(share)
        return {name: total / (settings.epochs * settings.updates) for name, total in totals.items()}

    def descend(self, step: int, weights: list[nn.Parameter]) -> None:
        for weight in weights:
            if weight.grad is None:  # This process had no episode in the minibatch.
                weight.grad = torch.zeros_like(weight)
        self.world.add_up([weight.grad for weight in weights if weight.grad is not None])
        if not nn.utils.clip_grad_norm_(weights, self.settings.max_grad_norm).isfinite():
            raise ValuetreeError(
                f"gradients overflowed at step {step}: lower the learning rates; checkpoints are intact"
            )
        self.optimizer.step()  # It passes over the other network's weights, which have no gradient.
        self.optimizer.zero_grad()

    def describe(self, episodes: Sequence[Episode]) -> dict[str, float]:
        row = {
            "reward": fmean(episode.score.value for episode in episodes),
            "length": fmean(len(episode.tokens) for episode in episodes),
            "empty_or_looping": 100 * fmean(not each.completion.strip() or loops(each.completion) for each in episodes),
            "explained_variance": objectives.explained_variance(
                column(episodes, "values"), column(episodes, "targets")
            ),
        }
        if episodes[0].score.goal is not None:
            row["goal_rate"] = 100 * fmean(bool(episode.score.goal) for episode in episodes)
        return row

    def export(self, folder: Path) -> None:
        """Write the models in the forms that stock transformers and peft load."""
        self.start.codec.tokenizer.save_pretrained(folder / "tokenizer")
        save_critic(self.critic, self.head.folded()[None], folder / "critic")
        if self.start.policy_folder:
            shutil.copytree(self.start.policy_folder, folder / "policy")

    def state(self) -> dict[str, Tensor]:
        """What an exact resume needs."""
        state = {f"head.{name}": buffer for name, buffer in self.head.named_buffers()}
        for name, weight in self._named_weights().items():
            state[name] = weight.detach()
            state |= {f"{name}/{key}": value for key, value in self.optimizer.state[weight].items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, buffer in self.head.named_buffers():
            buffer.copy_(state[f"head.{name}"])
        for name, weight in self._named_weights().items():
            weight.data.copy_(state[name])
            moments = {key: state[f"{name}/{key}"].to(self.device, copy=True) for key in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[weight] = {**moments, "step": state[f"{name}/step"].clone()}

    def _named_weights(self) -> dict[str, Tensor]:
        return {
            f"{role}.{name}": weight
            for role, module in self.trained.items()
            for name, weight in module.named_parameters()
            if weight.requires_grad
        }


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if weight.requires_grad]
