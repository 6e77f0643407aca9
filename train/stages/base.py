"""A stage: consecutive steps of a training that sample and learn in one way."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from valuetree.decode.engine.jobs import Roles
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.sample import Sample
from valuetree.decode.policies.base import Policy
from valuetree.storage.manifest import CriticRecord, GoalScale
from valuetree.train.models.actor_critic import ActorCritic
from valuetree.train.models.optimizer import Schedule
from valuetree.train.rollouts import Environment, Episode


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


class Stage(ABC):
    """Steps with their own sampling, update and learning-rate schedule.

    The loop calls `rollout` and then `update` for each of `steps`. Stages number their steps on
    from one another. Every process must call each method.
    """

    trains_policy = False
    """Whether its steps change the policy. Only such steps compete to be RUN/best."""
    keeps_choices = False
    """Whether its update needs to know how each steered token was drawn."""

    def __init__(self, environment: Environment, models: ActorCritic, steps: range) -> None:
        self.environment = environment
        self.models = models
        self.settings = environment.settings
        self.steps = steps
        self.schedule = Schedule(steps[0], steps[-1])

    @property
    def sampling(self) -> Sampling:
        """How its episodes are drawn."""
        return Sampling(self.settings.temperature)

    @property
    def goal(self) -> GoalScale | None:
        """Given if the critic's first head predicts the chance of the goal."""
        return None

    def method(self) -> Method:
        """What draws its episodes."""
        return self.sampling.plain()

    def actor(self) -> Policy:
        """What they are drawn from."""
        return self.models.actor()

    def rollout(self, step: int) -> list[Episode]:
        """Sample and score several siblings for each of the step's prompts."""
        environment = self.environment
        siblings = self.settings.samples_per_prompt
        tasks = environment.tasks_of(step, self.settings.episodes_per_step // siblings)
        method = self.method()
        critic = self.models.critic.for_steering(self.goal) if "critic" in method.needs() else None
        roles = Roles(self.actor(), critic)
        environment.reward.set_step(step - 1, self.settings.last_step)
        second = self.models.inputs.second_reward if self.goal else None
        return environment.play(
            tasks, method, roles, f"step {step}", siblings, self.keeps_choices, second_reward=second
        )

    @abstractmethod
    def update(self, step: int, episodes: Sequence[Episode]) -> dict[str, Any]:
        """Learn from the step's episodes, and return the models' figures."""

    def values(self, episodes: Sequence[Episode]) -> Tensor:
        """[episodes, tokens + 1, parts]: the critic's, on the reward's normalised scale."""
        values = self.models.critic.values(episodes)
        if self.goal:
            values[..., 0] = self.goal.value(values[..., 0])
        return values

    def critic_record(self) -> CriticRecord:
        """What the critic predicts after one of these steps: here, the score, undiscounted.

        The price of a nat is the policy's, for `--kl_term` to charge.
        """
        settings = self.settings
        defaults = {"proxy_strength": settings.steering_strength} if settings.proxy_for else {}
        return CriticRecord(
            parts=list(self.environment.scale.parts),
            target="goal" if self.goal else "reward",
            goal=self.goal,
            includes_kl=False,
            kl_coef=getattr(settings, "kl_coef", self.models.inputs.kl_coef),
            gamma=1.0,
            sampling=self.sampling._asdict(),
            max_new_tokens=settings.max_new_tokens,
            ban_eos=settings.ban_eos,
            chat=settings.chat,
            defaults=defaults | (settings.decode_defaults or {}),
        )
