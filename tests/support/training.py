"""Trainers of tiny models, and what they stored."""

from safetensors.torch import load_file

from tests.support.tiny import PROMPTS, QUICK, language_model, tokenizer, vowels
from valuetree.data.prompts import from_memory
from valuetree.models.tokenization import Tokenization
from valuetree.rewards.specs import load_reward
from valuetree.runtime.processes import World
from valuetree.storage.checkpoints import open_checkpoint
from valuetree.train.optimization import trainable
from valuetree.train.ppo import PpoStage
from valuetree.train.settings import PpoSettings
from valuetree.train.trainer import Trainer, TrainingInputs


def weights(run):
    """Every trained tensor of a run's latest checkpoint, and the optimiser's."""
    return load_file(open_checkpoint(run).path / "trainer.safetensors")


def trainer(model=None, prompts=PROMPTS, world=None, reward=vowels, **changes):
    model = (model or language_model("gpt2")).requires_grad_(False)
    settings = PpoSettings.parse({"output_dir": "unused", "prompts": "unused"} | QUICK | changes)
    tokenization = Tokenization(tokenizer(), model)
    reward = load_reward(reward, settings.loading)
    inputs = TrainingInputs(model, tokenization, from_memory(prompts), reward)
    return Trainer(settings, inputs, world or World())


def ppo(*arguments, **changes):
    """A calibrated stage of PPO. It takes what `trainer` takes."""
    shared = trainer(*arguments, **changes)
    stage = PpoStage(shared, shared.settings)
    stage.calibrate()
    return stage


def take_step(stage, step):
    return stage.update(step, stage.rollout(step))


def trained_weights(stage):
    modules = stage.trainer.optimizer.modules.values()
    return [weight for module in modules for weight in trainable(module)]


def snapshot(stage):
    """A copy of all that this process would save."""
    tensors = stage.trainer.optimizer.tensors()
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def score_by(stage, function):
    """Swap the function of a stage's reward."""
    stage.trainer.inputs.reward.parts[0].reward.function = function
