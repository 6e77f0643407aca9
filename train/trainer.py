"""The models of a training, and how to sample from them, read with them and save them."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor

from valuetree.data.prompts import Prompt
from valuetree.decode.answers import Models
from valuetree.decode.backends.tree.runner import TreeRunner, verified
from valuetree.decode.decoder import Driver, end_tokens, to_tasks
from valuetree.decode.engine import Job
from valuetree.decode.methods.sample import Sample as Sampling
from valuetree.models.adapters import save_adapter
from valuetree.models.cpu import PackedWeight, speed_up
from valuetree.models.critics import Critic, save_critic
from valuetree.models.heads import TokenHead, ValueHead
from valuetree.models.structure import backbone, project, twin, unwrapped
from valuetree.models.tokenization import Tokenization
from valuetree.rewards.reward import Score
from valuetree.rewards.weighted_sum import Scale, WeightedSum
from valuetree.runtime.batching import logit_slices
from valuetree.runtime.processes import World
from valuetree.runtime.signals import interruptible
from valuetree.storage.checkpoints import Checkpoint
from valuetree.train.networks import trainable_copy
from valuetree.train.optimization import Optimizer
from valuetree.train.rollouts import Episode, hidden_states, microbatches, prompt_order, sample_episodes, unflatten
from valuetree.train.settings import FitSettings, PpoSettings

_TOKEN_HEAD_RATE = 5  # Times the value heads' learning rate: its inputs have unit length, and theirs unit variance.


@dataclass(frozen=True)
class Start:
    """What a training starts from."""

    model: Any
    tokenization: Tokenization
    prompts: Sequence[Prompt]
    reward: WeightedSum
    base_model: str = ""
    reference_model: str = ""
    kl_coef: float = 0.0
    """With the two names above, for the manifest. A frozen policy's is still what `--kl_term` charges."""
    critic: Critic | None = None
    scale: Scale | None = None
    policy_folder: Path | None = None
    """Where the frozen policy is stored, if in a checkpoint of ours."""


class Trainer:
    """What PPO and critic fitting both work on. All randomness is a function of the seed and the step."""

    def __init__(self, settings: FitSettings, start: Start, world: World) -> None:
        self.settings, self.start, self.world = settings, start, world
        self.tasks = to_tasks(start.prompts, start.tokenization, settings.max_new_tokens, settings.chat)
        self.banned = end_tokens(self.tasks) if settings.ban_eos else []
        self.scale = start.scale or Scale.fit(start.reward)
        runner = verified(start.model)
        self.device = runner.device
        self.optimizer = Optimizer(settings, world, self.device)
        self._packed: dict[int, PackedWeight] = {}
        self.critic = self._learner(start.critic.model if start.critic else start.model, "critic")
        self.optimizer.add("critic", self.critic, settings.critic_learning_rate)
        self._add_heads(runner.width)
        self.policy: Any = None
        self.frozen_policy: TreeRunner | None = runner
        if isinstance(settings, PpoSettings):
            self.policy, self.frozen_policy = self._learner(start.model, "policy"), None
            self.optimizer.add("policy", self.policy, settings.learning_rate)
            self.reference = twin(start.model)
            speed_up(self.reference, self._packed, few_rows=False)

    def _learner(self, model: Any, role: str) -> Any:
        with torch.random.fork_rng([]):  # peft draws on the CPU, so every process gets the same adapter.
            torch.default_generator.manual_seed(Random(f"{self.settings.seed}/{role}").getrandbits(63))
            learner = trainable_copy(model, self.settings)
        if self.settings.lora:
            speed_up(learner, self._packed, few_rows=False)
        elif role == "critic":
            unwrapped(learner).requires_grad_(False).base_model.requires_grad_(True)
        return learner

    def _add_heads(self, width: int) -> None:
        """A value head for each part of the reward, and the all-token head. They go on from an earlier critic's."""
        parts, earlier, rate = len(self.start.reward.parts), self.start.critic, self.settings.head_learning_rate
        self.mix = torch.tensor(self.scale.mix)
        self.heads = [ValueHead(width).to(self.device) for _ in range(parts)]
        for index, head in enumerate(self.heads):
            self.optimizer.add(f"head{index or ''}", head, rate)
            if earlier:
                head.start.copy_((earlier.head.weight if earlier.parts is None else earlier.parts)[index])
        embeddings = backbone(self.critic).get_input_embeddings().weight
        seed = Random(f"{self.settings.seed}/token head").getrandbits(63)
        self.token_head = TokenHead(width, embeddings, parts, seed).to(self.device)
        if earlier and earlier.token_head:
            self.token_head.load_state_dict(earlier.token_head.state_dict())
        self.optimizer.add("token_head", self.token_head, _TOKEN_HEAD_RATE * rate)

    def freeze_policy(self) -> None:
        self.frozen_policy = self.frozen_policy or TreeRunner(self.policy)

    def scores(self, episodes: Sequence[Episode]) -> Tensor:
        """[episodes, parts], normalised."""
        return torch.tensor([self.scale.normalise(episode.score.parts) for episode in episodes])

    def part_values(self, hidden: Tensor) -> Tensor:
        """[states, parts]"""
        return torch.stack([head(hidden) for head in self.heads], 1)

    def autocast(self) -> Any:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.settings.dtype == "bfloat16")

    def microbatches(self, episodes: Sequence[Episode]) -> Iterator[Sequence[Episode]]:
        return microbatches(episodes, self.settings.batch_size, self.device)

    def sample(self, step: int) -> list[Episode]:
        """This process's shard of a step's episodes, scored. Step 0 is the calibration."""
        settings = self.settings
        siblings = settings.samples_per_prompt if step else 1
        count = (settings.episodes_per_step if step else settings.calibration_episodes) // siblings
        order = prompt_order(len(self.tasks), settings.seed, max(step - 1, 0) * count, count)
        jobs = self.world.shard([Job(number, self.tasks[index], range(siblings)) for number, index in enumerate(order)])
        # A policy that learns is snapshotted as it is now, and the snapshot is dropped after the rollouts.
        models = Models(
            self.frozen_policy or TreeRunner(self.policy), banned=self.banned, keep_logprobs=not self.frozen_policy
        )
        top_k = settings.critic_top_k if self.frozen_policy else 0
        sampling = Sampling(temperature=settings.temperature, top_k=top_k, top_p=getattr(settings, "top_p", 1.0))
        # Sampling keeps no activations, so its batches can be larger.
        driver = Driver(models, sampling, f"{settings.seed}/step {step}", 4 * settings.batch_size)
        self.start.reward.set_step(max(step - 1, 0), settings.last_step)
        with interruptible():
            return sample_episodes(driver, jobs, self.start.tokenization, self.start.reward)

    def critic_states(self, batch: Sequence[Episode]) -> Tensor:
        """[tokens + episodes, width]: before each token, and after the last."""
        with self.autocast():
            return hidden_states(self.critic, batch, finished=True)

    def logits(self, model: Any, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary], in fp32, as the rollouts were sampled."""
        with self.autocast():
            logits = project(model, hidden)
        logits = logits if self.settings.temperature == 1 else logits / self.settings.temperature
        # Finite, so that 0 times it is 0 in the entropy. Its gradient is 0 anyway, and autograd would copy the rest.
        logits.detach().index_fill_(1, torch.tensor(self.banned, dtype=torch.long, device=self.device), -1e9)
        return logits

    def policy_states(self, model: Any, batch: Sequence[Episode]) -> tuple[Tensor, Tensor]:
        """The state [tokens, width] before each token, and the tokens."""
        tokens = torch.tensor([token for episode in batch for token in episode.tokens], device=self.device)
        with self.autocast():
            return hidden_states(model, batch, finished=False), tokens

    @torch.no_grad()
    def logprobs(self, model: Any, episodes: Sequence[Episode]) -> dict[int, Tensor]:
        """Of each episode's tokens, by episode number."""
        rows: dict[int, Tensor] = {}
        for batch in self.microbatches(episodes):
            hidden, tokens = self.policy_states(model, batch)
            parts = logit_slices(len(tokens), self.device)
            found = [self.logits(model, hidden[part]).log_softmax(1).gather(1, tokens[part, None]) for part in parts]
            rows |= unflatten(torch.cat(found)[:, 0], batch)
        return rows

    @torch.no_grad()
    def values(self, episodes: Sequence[Episode]) -> dict[int, Tensor]:
        """[tokens + 1, parts] by episode number: before each token, and after the last."""
        rows: dict[int, Tensor] = {}
        for batch in self.microbatches(episodes):
            rows |= unflatten(self.part_values(self.critic_states(batch)), batch, finished=True)
        return rows

    @torch.no_grad()
    def calibrate(self) -> None:
        """Fix the reward's scale and the head's statistics, once, under the initial policy."""

        def measure() -> tuple[list[Score], Tensor]:
            episodes = self.sample(0)
            moments = torch.zeros(3, len(self.heads[0].weight), dtype=torch.float64)
            for batch in self.microbatches(episodes):
                hidden = self.critic_states(batch).cpu().double()
                moments += torch.stack([(hidden**power).sum(0) for power in range(3)])
            return [episode.score for episode in episodes], moments

        scores, moments = zip(*self.world.each(measure), strict=True)
        self.scale = self.start.scale or Scale.fit(self.start.reward, [score for shard in scores for score in shard])
        count, total, squares = torch.stack(moments).sum(0)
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

    def export(self, folder: Path) -> None:
        """Write the models in the forms that stock transformers and peft load, and the state to resume from."""
        self.start.tokenization.tokenizer.save_pretrained(folder / "tokenizer")
        parts = torch.stack([head.folded() for head in self.heads])
        save_critic(self.critic, parts, self.mix, self.token_head, folder / "critic")
        if isinstance(self.policy, PeftModel):
            save_adapter(self.policy, folder / "policy", task_type="CAUSAL_LM")
        elif self.policy is not None:
            self.policy.save_pretrained(folder / "policy")
        elif self.start.policy_folder:
            shutil.copytree(self.start.policy_folder, folder / "policy")
        if getattr(self.start.model, "frozen_tensors", None):  # Stock peft sizes the embeddings by this tokenizer.
            for role in ("policy", "critic"):
                if (folder / role).exists():
                    self.start.tokenization.tokenizer.save_pretrained(folder / role)
        save_file(self.optimizer.state(), folder / "trainer.safetensors")
