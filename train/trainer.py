"""The models of a training, and how to sample from them, read with them and save them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor

from valuetree.data.prompts import Prompt
from valuetree.decode.backends.runner import Runner
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.guided import Guided
from valuetree.decode.methods.sample import Sample as Sampling
from valuetree.decode.prefix import Task
from valuetree.decode.tasks import end_tokens, to_tasks
from valuetree.models.adapters import save_adapter
from valuetree.models.critics import CriticModel, linear_head, save_with_heads
from valuetree.models.heads import TokenHead, ValueHead
from valuetree.models.structure import backbone, project, window_of
from valuetree.models.tokenization import Tokenization
from valuetree.rewards.weighted_sum import Scale, WeightedSum
from valuetree.runtime.batching import logit_slices
from valuetree.runtime.devices import device_of
from valuetree.runtime.processes import World
from valuetree.runtime.signals import interruptible
from valuetree.storage.checkpoints import Checkpoint, copy_model
from valuetree.train.networks import Networks
from valuetree.train.optimization import Optimizer
from valuetree.train.rollouts import (
    Episode,
    describe,
    in_order,
    prompt_order,
    scored_episodes,
    to_table,
    unflatten,
)
from valuetree.train.sampler import sample_tasks
from valuetree.train.settings import FitSettings, PpoSettings
from valuetree.train.sharding import unsharded

_TOKEN_HEAD_RATE = 5  # Times the value heads' learning rate: its inputs have unit length, and theirs unit variance.


@dataclass(frozen=True)
class TrainingInputs:
    """What a training starts from."""

    model: Any
    tokenization: Tokenization
    prompts: Sequence[Prompt]
    reward: WeightedSum
    base_model: str = ""
    reference_model: str = ""
    kl_coef: float = 0.0
    """With the two names above, for the manifest. A frozen policy's is still what `--kl_term` charges."""
    critic: CriticModel | None = None
    scale: Scale | None = None
    policy_folder: Path | None = None
    """Where the frozen policy is stored, if in a checkpoint of ours."""
    held_out: Sequence[Prompt] = ()
    critic_base_model: str | None = None
    """For the manifest, where it is not the policy's."""


class Trainer:
    """What PPO and critic fitting both work on. All randomness is a function of the seed and the step."""

    def __init__(self, settings: FitSettings, start: TrainingInputs, world: World) -> None:
        self.settings, self.start, self.world, self.device = settings, start, world, device_of(settings)
        window = window_of(start.critic.model.config) if start.critic else None
        tasks = to_tasks(
            [*start.prompts, *start.held_out], start.tokenization, settings.max_new_tokens, settings, window
        )
        self.tasks, self.held_out = tasks[: len(start.prompts)], tasks[len(start.prompts) :]
        self.banned = end_tokens(self.tasks) if settings.ban_eos else []
        self.scale = start.scale or Scale.fit(start.reward)
        self.networks = Networks(start.model, settings, world, max(len(task.ids) for task in tasks))
        self.optimizer = Optimizer(settings, world, self.networks.passes)
        self.critic = self.networks.learner(start.critic.model if start.critic else start.model, "critic", start.critic)
        self.optimizer.add("critic", self.critic, settings.critic_learning_rate)
        self._add_heads(self.networks.width(self.critic))
        self.policy: Any = None
        self.frozen_policy: Runner | None = None
        if isinstance(settings, PpoSettings):
            self.policy, self.reference = (
                self.networks.learner(start.model, "policy"),
                self.networks.frozen(start.model),
            )
            self.optimizer.add("policy", self.policy, settings.learning_rate)
        else:
            self.frozen_policy = self.networks.runner(start.model)

    def _add_heads(self, width: int) -> None:
        """A value head for each part of the reward, and the all-token head. They go on from an earlier critic's."""
        parts, earlier, rate = len(self.start.reward.parts), self.start.critic, self.settings.head_learning_rate
        self.mix = torch.tensor(self.scale.mix)
        self.heads = [ValueHead(width).to(self.device) for _ in range(parts)]
        for index, head in enumerate(self.heads):
            self.optimizer.add(f"head{index or ''}", head, rate)
            if earlier:
                head.start.copy_((earlier.head.weight if earlier.parts is None else earlier.parts)[index])
        seed = Random(f"{self.settings.seed}/token head").getrandbits(63)
        self.token_head = TokenHead(width, self.critic_embeddings(), parts, seed).to(self.device)
        if earlier and earlier.token_head:
            self.token_head.load_state_dict(earlier.token_head.state_dict())
        self.optimizer.add("token_head", self.token_head, _TOKEN_HEAD_RATE * rate)

    def freeze_policy(self) -> None:
        self.frozen_policy = self.frozen_policy or self.networks.runner(self.policy)

    def critic_embeddings(self) -> Tensor:
        """What the all-token head reads. Every process must call this."""
        return unsharded(backbone(self.critic).get_input_embeddings().weight.detach())

    def scores(self, episodes: Sequence[Episode]) -> Tensor:
        """[episodes, parts], normalised."""
        return torch.tensor([self.scale.normalise(episode.score.parts) for episode in episodes])

    def describe(self, episodes: Sequence[Episode]) -> dict[str, float]:
        return describe(episodes, self.start.reward.names, self.settings.goal_threshold)

    def part_values(self, hidden: Tensor) -> Tensor:
        """[states, parts]"""
        return torch.stack([head(hidden) for head in self.heads], 1)

    def sample(self, step: int) -> list[Episode]:
        """A step's episodes, scored. Each process samples a shard, and then holds all. Step 0 is the calibration."""
        settings = self.settings
        siblings = settings.samples_per_prompt if step else 1
        count = (settings.episodes_per_step if step else settings.calibration_episodes) // siblings
        order = prompt_order(len(self.tasks), settings.seed, max(step - 1, 0) * count, count)
        tasks = [self.tasks[index] for index in order]
        top_k = settings.critic_top_k if self.frozen_policy else 0
        method: Method = Sampling(temperature=settings.temperature, top_k=top_k, top_p=getattr(settings, "top_p", 1.0))
        if step and self.frozen_policy and settings.critic_strength:
            method = Guided(strength=settings.critic_strength, **{"branching": top_k} if top_k else {})
        self.start.reward.set_step(max(step - 1, 0), settings.last_step)
        return self.play(tasks, method, f"{settings.seed}/step {step}", siblings)

    def play(self, tasks: Sequence[Task], method: Method, seed: str, samples: int = 1) -> list[Episode]:
        # A policy that learns is snapshotted as it is now, and the snapshot is dropped after the rollouts.
        policy = self.frozen_policy or self.networks.runner(self.policy)
        critic = self._critic_runner() if "critic" in method.needs() else None

        def shard() -> list[Episode]:
            with interruptible():
                sampled = sample_tasks(
                    self.world.shard(list(enumerate(tasks))),
                    method,
                    policy,
                    critic,
                    samples=samples,
                    seed=seed,
                    banned=self.banned,
                    batch_size=4 * self.settings.batch_size,  # Sampling keeps no activations.
                    keep_logprobs=not self.frozen_policy,
                )
                return scored_episodes(sampled, samples, self.start.reward)

        return in_order(self.world.each(shard))

    def _critic_runner(self) -> Runner:
        runner, parts = self.networks.runner(self.critic), torch.stack([head.folded() for head in self.heads]).detach()
        mix = self.mix.to(self.device)
        head = linear_head(mix[None] @ parts, torch.zeros(1), self.device)
        return runner.variant(CriticModel(runner.model, head, parts, mix, self.token_head))

    def critic_states(self, batch: Sequence[Episode]) -> Tensor:
        """[tokens + episodes, width]: before each token, and after the last."""
        return self.networks.states(self.critic, batch, finished=True)

    def logits(self, model: Any, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary], in fp32, as the rollouts were sampled."""
        with self.networks.autocast():
            logits = project(model, hidden)
        logits = logits if self.settings.temperature == 1 else logits / self.settings.temperature
        # Finite, so that 0 times it is 0 in the entropy. Its gradient is 0 anyway, and autograd would copy the rest.
        logits.data.index_fill_(1, torch.tensor(self.banned, dtype=torch.long, device=self.device), -1e9)
        return logits

    def policy_states(self, model: Any, batch: Sequence[Episode]) -> tuple[Tensor, Tensor]:
        """The state [tokens, width] before each token, and the tokens."""
        tokens = torch.tensor([token for episode in batch for token in episode.tokens], device=self.device)
        return self.networks.states(model, batch, finished=False), tokens

    @torch.no_grad()
    def logprobs(self, model: Any, episodes: Sequence[Episode]) -> Tensor:
        """[episodes, tokens]: of each episode's tokens."""
        rows: dict[int, Tensor] = {}
        for batch in self.networks.passes(model, episodes):
            hidden, tokens = self.policy_states(model, batch)
            parts = logit_slices(len(tokens), self.device)
            found = [self.logits(model, hidden[part]).log_softmax(1).gather(1, tokens[part, None]) for part in parts]
            rows |= unflatten(torch.cat(found)[:, 0], batch)
        return to_table(self.world.gather(rows))

    @torch.no_grad()
    def values(self, episodes: Sequence[Episode]) -> Tensor:
        """[episodes, tokens + 1, parts]: before each token, and after the last."""
        rows: dict[int, Tensor] = {}
        for batch in self.networks.passes(self.critic, episodes):
            rows |= unflatten(self.part_values(self.critic_states(batch)), batch, finished=True)
        return to_table(self.world.gather(rows))

    @torch.no_grad()
    def calibrate(self) -> None:
        """Fix the reward's scale and the head's statistics, once, under the initial policy."""
        episodes, moments = self.sample(0), torch.zeros(3, self.networks.width(self.critic), dtype=torch.float64)
        for batch in self.networks.passes(self.critic, episodes):
            hidden = self.critic_states(batch).cpu().double()
            moments += torch.stack([(hidden**power).sum(0) for power in range(3)])
        self.scale = self.start.scale or Scale.fit(self.start.reward, [episode.score for episode in episodes])
        count, total, squares = torch.stack(self.world.gather(moments)).sum(0)
        for head in self.heads:
            head.standardise_by(total / count, (squares / count - (total / count) ** 2).clamp(min=0))
        self._standardise_token_head()

    def restore(self, checkpoint: Checkpoint) -> None:
        self.optimizer.restore(load_file(checkpoint.path / "trainer.safetensors"))
        self.scale = Scale(checkpoint.manifest.reward_parts)
        self._standardise_token_head()

    def _standardise_token_head(self) -> None:
        if not self.token_head.up.any():  # One that has learnt keeps the statistics that it learnt on.
            self.token_head.mean.copy_(self.heads[0].mean)
            self.token_head.std.copy_(self.heads[0].std)

    def exporter(self) -> Callable[[Path], None]:
        """A function that writes the models, as stock transformers and peft load them, and the state to resume from.

        Every process must ask for it, since shards are gathered. Only the main process may call it.
        """
        policy, critic, state = (
            self.networks.whole(self.policy),
            self.networks.whole(self.critic),
            self.optimizer.state(),
        )

        def export(folder: Path) -> None:
            tokenizer = self.start.tokenization.tokenizer
            tokenizer.save_pretrained(folder / "tokenizer")
            parts = torch.stack([head.folded() for head in self.heads])
            save_with_heads(critic, parts, self.mix, self.token_head, folder / "critic")
            if isinstance(policy, PeftModel):
                save_adapter(policy, folder / "policy", task_type="CAUSAL_LM")
            elif policy is not None:
                policy.save_pretrained(folder / "policy")
            elif self.start.policy_folder:
                copy_model(self.start.policy_folder, folder / "policy")
            for role in ("policy", "critic") if getattr(self.start.model, "frozen_tensors", None) else ():
                if (folder / role).exists():  # Stock peft sizes the embeddings by this tokenizer.
                    tokenizer.save_pretrained(folder / role)
            save_file(state, folder / "trainer.safetensors")

        return export
