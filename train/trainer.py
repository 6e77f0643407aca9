"""What the stages of a training share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from valuetree.data.prompts import Prompt
from valuetree.decode.backends.runner import Runner
from valuetree.decode.critics.local import LocalCritic
from valuetree.decode.methods.base import Method
from valuetree.decode.policies.base import Policy
from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.policies.proxy import ProxyPolicy
from valuetree.decode.proxies import Proxy
from valuetree.decode.queries import Strengths
from valuetree.decode.text.cut_off import warn_if_cut_off
from valuetree.decode.text.from_prompts import end_tokens, to_tasks
from valuetree.decode.text.task import Task
from valuetree.models.critics import CriticModel
from valuetree.models.structure import input_embeddings, window_of
from valuetree.models.tokenization import Tokenization
from valuetree.rewards.weighted_sum import Scale, WeightedSum
from valuetree.runtime.processes import World
from valuetree.runtime.signals import interruptible
from valuetree.storage.checkpoints import TRAINER_STATE, Checkpoint
from valuetree.storage.manifest import CriticRecord, GoalScale
from valuetree.train.critic import TrainableCritic
from valuetree.train.early_warnings import warn_of_goal_rate
from valuetree.train.goal_labels import goal_labels
from valuetree.train.optimization import Optimizer
from valuetree.train.placement import Placement
from valuetree.train.rollouts import Episode, describe, in_order, prompt_order, scored_episodes
from valuetree.train.sampler import sample_tasks
from valuetree.train.settings import FitSettings


@dataclass(frozen=True)
class TrainingInputs:
    """What a training starts from, loaded."""

    model: Any
    tokenization: Tokenization
    prompts: Sequence[Prompt]
    reward: WeightedSum
    held_out: Sequence[Prompt] = ()
    reference: Any = None
    """What the policy's KL is measured from, if the training goes on from a trained policy."""
    large: Runner | None = None
    large_digest: str | None = None
    """These two are of the model that `proxy_for` names."""
    critic: CriticModel | None = None
    """An earlier critic to go on from."""
    critic_record: CriticRecord | None = None
    scale: Scale | None = None
    """That critic's scale, if it still holds. Otherwise the training calibrates one."""
    policy_folder: Path | None = None
    """A copy of the policy, if that came from a checkpoint."""
    kl_coef: float = 0.0
    """The price of a nat under which that policy was trained, which `--kl_term` still charges."""
    base_model: str = ""
    reference_model: str = ""
    critic_base_model: str | None = None
    """These three are as the manifest has them."""


class Trainer:
    """The prompts, the reward, the critic and the optimiser, on which every stage works.

    All randomness is a function of the seed and the step.
    """

    def __init__(self, settings: FitSettings, inputs: TrainingInputs, world: World) -> None:
        self.settings = settings
        self.inputs = inputs
        self.world = world
        readers = [each.model for each in (inputs.critic, inputs.large) if each]
        window = min(filter(None, (window_of(each.config) for each in readers)), default=None)
        prompts = [*inputs.prompts, *inputs.held_out]
        length = settings.max_new_tokens
        tasks = to_tasks(prompts, inputs.tokenization, length, settings.chat, window)
        self.tasks = tasks[: len(inputs.prompts)]
        self.held_out = tasks[len(inputs.prompts) :]
        self.banned = end_tokens(self.tasks) if settings.ban_eos else []
        self.scale = inputs.scale or Scale.fit(inputs.reward)
        longest_prompt = max(len(task.ids) for task in tasks)
        self.placement = Placement(inputs.model, settings, world, longest_prompt)
        self.optimizer = Optimizer(settings, world, self.placement.passes)
        self.critic = TrainableCritic(self.placement, self.scale.mix, settings.seed, inputs.critic)
        self.critic.add_to(self.optimizer, settings)

    def calibrate(self, policy: Runner, method: Method) -> None:
        """Fix the reward's scale and the heads' statistics, once, under the initial policy."""
        tasks = self._tasks(0, self.settings.calibration_episodes)
        self.begin_step(1)
        episodes = self.play(tasks, policy, method, "step 0", label="calibrating")
        scores = [episode.score for episode in episodes]
        self.scale = self.inputs.scale or Scale.fit(self.inputs.reward, scores)
        self.critic.standardise(episodes)
        if self.settings.critic_target == "goal":
            goal_labels(self, episodes)  # A reward that gives none is refused now, not after PPO.
        is_subtracted = self.inputs.reward.parts[0].weight < 0
        warn_of_goal_rate(scores, self.settings.goal_threshold, is_subtracted)
        if not self.settings.ban_eos:
            endings = zip(tasks, (episode.reason for episode in episodes), strict=True)
            warn_if_cut_off(endings, " in calibration, so the reward scores unfinished answers")

    def restore(self, checkpoint: Checkpoint) -> None:
        """Take up the weights, the optimiser's state and the scale of a checkpoint."""
        self.optimizer.restore(load_file(checkpoint.path / TRAINER_STATE))
        self.scale = Scale(checkpoint.manifest.reward_parts)
        self.critic.standardise_token_head()

    def begin_step(self, step: int) -> None:
        """Tell the reward how far the training is."""
        self.inputs.reward.set_step(step - 1, self.settings.last_step)

    def sample(
        self,
        step: int,
        policy: Runner,
        method: Method,
        keep_logprobs: bool = False,
        goal: GoalScale | None = None,
    ) -> list[Episode]:
        """A step's episodes: several siblings for each of its share of the prompts."""
        siblings = self.settings.samples_per_prompt
        count = self.settings.episodes_per_step // siblings
        tasks = self._tasks((step - 1) * count, count)
        self.begin_step(step)
        return self.play(tasks, policy, method, f"step {step}", siblings, keep_logprobs, goal)

    def _tasks(self, first: int, count: int) -> list[Task]:
        order = prompt_order(len(self.tasks), self.settings.seed, first, count)
        return [self.tasks[index] for index in order]

    def play(
        self,
        tasks: Sequence[Task],
        policy: Runner,
        method: Method,
        stream: str,
        samples: int = 1,
        keep_logprobs: bool = False,
        goal: GoalScale | None = None,
        label: str | None = None,
    ) -> list[Episode]:
        """Scored episodes, from the named random stream. Each process samples some and gets all."""
        critic = LocalCritic(self.critic.runner(), goal) if "critic" in method.needs() else None
        sampled_policy = self._sampled_policy(policy)

        def shard() -> list[Episode]:
            with interruptible():
                sampled = sample_tasks(
                    self.world.shard(list(enumerate(tasks))),
                    method,
                    sampled_policy,
                    critic,
                    samples=samples,
                    seed=f"{self.settings.seed}/{stream}",
                    banned=[*self.banned, *self._unreadable],
                    batch_size=4 * self.settings.batch_size,  # Sampling keeps no activations.
                    keep_logprobs=keep_logprobs,
                    keep_choices=bool(goal or self.inputs.large),
                    label=label,
                )
                return scored_episodes(sampled, samples, self.inputs.reward)

        return in_order(self.world.each(shard))

    def _sampled_policy(self, runner: Runner) -> Policy:
        """With `proxy_for`, episodes come from the larger model, steered by the policy."""
        if self.inputs.large is None:
            return LocalPolicy(runner)
        proxy = Proxy(LocalPolicy(runner, "proxy"), self._proxy_reference)
        strengths = Strengths(self.settings.steering_strength)
        return ProxyPolicy(LocalPolicy(self.inputs.large), (proxy,), (strengths,))

    @cached_property
    def _proxy_reference(self) -> LocalPolicy:
        reference = self.placement.frozen_runner(self.inputs.reference or self.inputs.model)
        return LocalPolicy(reference, "proxy reference")

    @cached_property
    def _unreadable(self) -> range:
        """The ids with which a larger model pads its vocabulary past the policy's."""
        models = (
            self.inputs.model,
            self.inputs.large.model if self.inputs.large else self.inputs.model,
        )
        return range(*(len(input_embeddings(model)) for model in models))

    def scores(self, episodes: Sequence[Episode]) -> Tensor:
        """[episodes, parts], normalised."""
        return torch.tensor([self.scale.normalise(episode.score.parts) for episode in episodes])

    def describe(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """The episodes' figures that need no model."""
        return describe(episodes, self.inputs.reward.names, self.settings.goal_threshold)

    def writer(self, write_policy: Callable[[Path], None]) -> Callable[[Path], None]:
        """A function that fills a checkpoint's folder with the models and the state to resume from.

        Every process must ask for it, since shards are gathered. Only the main one may call it.
        """
        write_critic = self.critic.writer()
        state = self.optimizer.state()
        tokenizer = self.inputs.tokenization.tokenizer
        # Such an adapter may have added tokens, and stock peft sizes embeddings by a tokenizer.
        holds_more_than_lora = bool(getattr(self.inputs.model, "frozen_tensors", None))

        def write(folder: Path) -> None:
            tokenizer.save_pretrained(folder / "tokenizer")
            write_critic(folder / "critic")
            write_policy(folder / "policy")
            for role in ("policy", "critic"):
                if holds_more_than_lora and (folder / role).exists():
                    tokenizer.save_pretrained(folder / role)
            save_file(state, folder / TRAINER_STATE)

        return write
