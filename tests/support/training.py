"""Stages that train tiny models, and what they stored."""

from safetensors.torch import load_file

from tests.support.tiny import PROMPTS, QUICK, language_model, tokenizer, vowels
from valuetree.data.prompts import from_memory
from valuetree.models.tokenization import Tokenization
from valuetree.rewards.specs import load_reward
from valuetree.runtime.processes import World
from valuetree.storage.checkpoints import open_checkpoint
from valuetree.train.calibration import calibrate
from valuetree.train.inputs import TrainingInputs
from valuetree.train.models.optimizer import trainable
from valuetree.train.settings import PpoSettings
from valuetree.train.stages import stages_of


def weights(run):
    """Every trained tensor of a run's latest checkpoint, and the optimiser's."""
    return load_file(open_checkpoint(run).path / "trainer.safetensors")


def stages(model=None, prompts=PROMPTS, world=None, reward=vowels, large=None, **changes):
    """A training's stages, calibrated."""
    model = (model or language_model("gpt2")).requires_grad_(False)
    settings = PpoSettings.parse({"output_dir": "unused", "prompts": "unused"} | QUICK | changes)
    tokenization = Tokenization(tokenizer(), model)
    reward = load_reward(reward, settings.loading)
    second = settings.second_reward and load_reward(settings.second_reward, settings.loading)
    inputs = TrainingInputs(
        model, tokenization, from_memory(prompts), reward, second_reward=second, large=large
    )
    found = stages_of(settings, inputs, world or World())
    calibrate(found[0])
    return found


def ppo(*arguments, **changes):
    """The first of `stages`."""
    return stages(*arguments, **changes)[0]


def take_step(stage, step):
    return stage.update(step, stage.rollout(step))


def log_ratios(stage, episodes):
    return stage.models.policy.logprobs(episodes) - stage.models.reference.logprobs(episodes)


def trained_weights(stage):
    modules = stage.models.optimizer.modules.values()
    return [weight for module in modules for weight in trainable(module)]


def snapshot(stage):
    """A copy of all that this process would save."""
    tensors = stage.models.optimizer.tensors()
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def score_by(stage, function):
    """Swap the function of a stage's reward."""
    stage.environment.reward.parts[0].reward.function = function


def untimed(row):
    """A step's figures, without those that change from one run to the next."""
    return {name: figure for name, figure in row.items() if not name.startswith("seconds")}
