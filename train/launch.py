"""From settings to a finished training: check the input, load the models, and run the loop."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from peft import PeftModel

from valuetree.core.checkpoints import checkpoints_in, open_checkpoint
from valuetree.core.codec import Codec
from valuetree.core.critics import load_critic
from valuetree.core.errors import ValuetreeError
from valuetree.core.models import absolute, adapter_config, load_lm, load_model, load_tokenizer, twin
from valuetree.core.processes import World
from valuetree.core.prompts import Prompt
from valuetree.rewards.reward import Scale
from valuetree.rewards.specs import Spec, load_reward
from valuetree.train.critic import CriticTrainer, Start
from valuetree.train.loop import train
from valuetree.train.ppo import PpoTrainer
from valuetree.train.settings import CriticSettings, FitSettings, PpoSettings


def launch(
    settings: FitSettings, prompts: Sequence[Prompt], reward: Spec, model: Any = None, tokenizer: Any = None
) -> None:
    """Train. `model` and `tokenizer`, if already in memory, stand in for `settings.model`."""
    world = World(settings.device)
    settings, run = world.place(settings), Path(settings.output_dir)
    with world.writing(run, run / ".lock"):
        if model is not None:
            world.on_main(
                lambda: _store(model, tokenizer, run / "base", keep=settings.resume and bool(checkpoints_in(run)))
            )
            settings = settings.model_copy(update={"model": str(run / "base")})
        if isinstance(settings, CriticSettings) and settings.checkpoint:
            _refit(settings, prompts, reward, world)
            return
        name = absolute(str(settings.model))
        config = adapter_config(name)
        base = absolute(config.base_model_name_or_path) if config else name
        policy = load_lm(name, settings)
        start = Start(policy, Codec(load_tokenizer(name, settings), policy), prompts, load_reward(reward, settings))
        trainer = (
            PpoTrainer(settings, start, world)
            if isinstance(settings, PpoSettings)
            else CriticTrainer(settings, start, world)
        )
        train(trainer, _as_stored(base, run), _as_stored(name, run))


def _refit(settings: CriticSettings, prompts: Sequence[Prompt], spec: Spec, world: World) -> None:
    checkpoint = open_checkpoint(str(settings.checkpoint))
    manifest, run = checkpoint.manifest, Path(settings.output_dir)
    base_name, critic_name = checkpoint.resolve(manifest.base_model), str(checkpoint.path / "critic")
    adapted = adapter_config(critic_name) is not None
    base = load_model(base_name, settings) if adapted else None
    policy, reward = load_lm(checkpoint.policy, settings, base), load_reward(spec, settings)
    same_reward = reward.name == manifest.reward  # A critic of another reward is no head start.
    start = Start(
        policy,
        Codec(load_tokenizer(str(checkpoint.path / "tokenizer"), settings), policy),
        prompts,
        reward,
        load_critic(critic_name, settings, base) if same_reward else None,
        Scale(manifest.reward_mean, manifest.reward_std) if same_reward else None,
        checkpoint.path / "policy" if (checkpoint.path / "policy").exists() else None,
    )
    trainer = CriticTrainer(settings.model_copy(update={"lora": adapted}), start, world)
    trainer.kl_coef = manifest.kl_coef  # Still the policy's, which `--kl_term` charges.
    train(trainer, _as_stored(base_name, run), _as_stored(checkpoint.resolve(manifest.reference_model), run))


def _store(model: Any, tokenizer: Any, folder: Path, keep: bool) -> None:
    """A model in memory may differ from whatever it was loaded from, so the run keeps its own copy."""
    if tokenizer is None:
        raise ValuetreeError("a model in memory needs its tokenizer too")
    if keep:
        return
    copy = twin(model)
    if isinstance(copy, PeftModel):
        for weight in copy.parameters():
            weight.data = weight.data.to("cpu", copy=True)  # Merging writes to them.
        copy = copy.merge_and_unload()
    copy.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _as_stored(model: str, run: Path) -> str:
    """A model inside the run directory is named relative to a checkpoint, so that the run can be moved."""
    path, run = Path(model), run.resolve()
    return f"../../{path.relative_to(run).as_posix()}" if path.is_relative_to(run) else model
