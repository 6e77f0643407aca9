"""The stages of a training, and which of them each command's settings call for."""

from valuetree.runtime.processes import World
from valuetree.train.inputs import TrainingInputs
from valuetree.train.models.actor_critic import ActorCritic
from valuetree.train.rollouts import Environment
from valuetree.train.settings import FitSettings, PpoSettings
from valuetree.train.stages.base import Stage
from valuetree.train.stages.critic import CriticStage
from valuetree.train.stages.goal import GoalStage
from valuetree.train.stages.ppo import PpoStage
from valuetree.train.stages.proxy import ProxyStage


def stages_of(settings: FitSettings, inputs: TrainingInputs, world: World) -> list[Stage]:
    """The policy's steps, if it is to learn, and then any critic steps."""
    environment = Environment(settings, inputs, world)
    models = ActorCritic(inputs, environment)
    policy_stage = ProxyStage if settings.proxy_for else PpoStage
    critic_stage = GoalStage if settings.critic_target == "goal" else CriticStage
    steps = range(1, settings.last_step + 1)
    split = settings.steps if isinstance(settings, PpoSettings) else 0
    planned = [(policy_stage, steps[:split]), (critic_stage, steps[split:])]
    return [stage(environment, models, own) for stage, own in planned if own]
