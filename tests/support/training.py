"""Trainers of tiny models, and what they stored."""


from safetensors.torch import load_file

from tests.support.tiny import PROMPTS, QUICK, language_model, tokenizer, vowels
from valuetree.data.prompts import from_memory
from valuetree.models.tokenization import Tokenization
from valuetree.rewards.specs import load_reward
from valuetree.runtime.processes import World
from valuetree.storage.checkpoints import open_checkpoint
from valuetree.train import ppo
from valuetree.train.settings import PpoSettings
from valuetree.train.trainer import Trainer, TrainingInputs


def weights(run):
    """Every trained tensor of a run's latest checkpoint, and the optimiser's."""
    return load_file(open_checkpoint(run).path / "trainer.safetensors")


def trainer(model=None, prompts=PROMPTS, world=None, reward=vowels, **changes):
    model = (model or language_model("gpt2")).requires_grad_(False)
    settings = PpoSettings(output_dir="unused", prompts=["unused"], **{**QUICK, **changes})
    made = Trainer(
        settings,
        TrainingInputs(model, Tokenization(tokenizer(), model), from_memory(prompts), load_reward(reward, settings)),
        world or World(),
    )
    made.calibrate()
    return made


def ppo_step(trainer, step):
    return ppo.update(trainer, step, ppo.rollout(trainer, step))
