"""The stages that each command's settings call for."""

from valuetree.train.fit_critic import CriticStage
from valuetree.train.goal import GoalStage
from valuetree.train.policy import FrozenPolicy
from valuetree.train.ppo import PpoStage
from valuetree.train.proxy import ProxyStage
from valuetree.train.settings import CriticSettings, PpoSettings
from valuetree.train.stage import Stage
from valuetree.train.trainer import Trainer

_CRITIC_STAGES = {"reward": CriticStage, "goal": GoalStage}


def ppo_stages(trainer: Trainer, settings: PpoSettings) -> list[Stage]:
    """Those of `valuetree train`: the policy's steps, and then any critic steps."""
    first = ProxyStage(trainer, settings) if settings.proxy_for else PpoStage(trainer, settings)
    if not settings.critic_steps:
        return [first]
    steps = range(settings.steps + 1, settings.last_step + 1)
    critic_stage = _CRITIC_STAGES[settings.critic_target]
    return [first, critic_stage(trainer, first.policy, steps, settings.kl_coef)]


def critic_stages(trainer: Trainer, settings: CriticSettings) -> list[Stage]:
    """Those of `valuetree fit-critic`."""
    steps = range(1, settings.steps + 1)
    policy = FrozenPolicy(trainer)
    critic_stage = _CRITIC_STAGES[settings.critic_target]
    return [critic_stage(trainer, policy, steps, trainer.inputs.kl_coef, settings.top_p)]
