"""A stage: consecutive steps of a training that sample and learn in one way."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from valuetree.decode.backends.runner import Runner
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.guided import Guided
from valuetree.decode.methods.sample import Sample
from valuetree.storage.manifest import CriticRecord, Manifest
from valuetree.train.optimization import Schedule
from valuetree.train.policy import TrainingPolicy
from valuetree.train.rollouts import Episode, Rollout
from valuetree.train.trainer import Trainer

R = TypeVar("R", bound=Rollout)


class Sampling(NamedTuple):
    """How a stage draws its episodes."""

    temperature: float
    top_k: int = 0
    top_p: float = 1.0
    strength: float = 0.0
    """Above 0, the critic steers them."""

    def plain(self) -> Method:
        """The method without the critic's steering."""
        return Sample(temperature=self.temperature, top_k=self.top_k, top_p=self.top_p)

    def method(self) -> Method:
        """The method with it."""
        if not self.strength:
            return self.plain()
        branching = self.top_k or Guided().branching
        return Guided(
            strength=self.strength,
            branching=branching,
            temperature=self.temperature,
            top_p=self.top_p,
        )


class Stage(ABC, Generic[R]):
    """Steps with their own sampling, update and learning-rate schedule.

    The loop calls `rollout` and then `update` for each of `steps`. Stages number their steps on
    from one another.
    """

    trains_policy = False
    """Whether its steps change the policy. Only such steps compete to be RUN/best."""
    relative_time = 1.0
    """How long one of its steps takes, as a share of a PPO step."""

    def __init__(
        self, trainer: Trainer, policy: TrainingPolicy, steps: range, sampling: Sampling
    ) -> None:
        self.trainer = trainer
        self.policy = policy
        self.steps = steps
        self.sampling = sampling
        self.schedule = Schedule(steps[0], steps[-1])

    @abstractmethod
    def rollout(self, step: int) -> R:
        """Sample and score a step's episodes. No weight may change."""

    @abstractmethod
    def update(self, step: int, rollout: R) -> dict[str, Any]:
        """Learn from them, and return the step's figures."""

    @abstractmethod
    def critic_record(self) -> CriticRecord:
        """What the critic predicts after a step of this stage."""

    def runner(self) -> Runner:
        """The policy to sample from. Every process must call this."""
        return self.policy.runner()

    def values(self, episodes: Sequence[Episode]) -> Tensor:
        """[episodes, tokens + 1, parts]: the critic's, on the reward's normalised scale."""
        return self.trainer.critic.values(episodes)

    def calibrate(self) -> None:
        """Begin a training. The critic knows nothing yet, so it does not steer."""
        self.trainer.calibrate(self.runner(), self.sampling.plain())

    def resume(self, manifest: Manifest) -> None:
        """Take up the schedule where a checkpoint left it, if that was within this stage."""
        if manifest.schedule and manifest.step in self.steps:
            self.schedule = Schedule(*manifest.schedule).moved(manifest.step, self.steps[-1])

    def rate(self, step: int) -> float:
        """The learning rates at this step, as a share of their peaks."""
        return self.schedule.at(step) if self.trainer.settings.lr_schedule == "linear" else 1.0

    def _record(self, includes_kl: bool, kl_coef: float, gamma: float) -> CriticRecord:
        settings = self.trainer.settings
        defaults = {"proxy_strength": settings.steering_strength} if settings.proxy_for else {}
        return CriticRecord(
            parts=list(self.trainer.scale.parts),
            includes_kl=includes_kl,
            kl_coef=kl_coef,
            gamma=gamma,
            sampling=self.sampling._asdict(),
            max_new_tokens=settings.max_new_tokens,
            ban_eos=settings.ban_eos,
            chat=settings.chat,
            defaults=defaults | (settings.decode_defaults or {}),
        )
