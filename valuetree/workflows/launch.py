"""From settings to a finished training: check the input, load the models, and run the loop."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from valuetree.config.settings import ModelSettings
from valuetree.data.prompts import Prompt
from valuetree.errors import ValuetreeError
from valuetree.models.adapters import merged
from valuetree.models.loading import adapter_config
from valuetree.rewards.specs import Spec, load_reward
from valuetree.rewards.weighted_sum import WeightedSum
from valuetree.runtime.console import say
from valuetree.runtime.files import read_json
from valuetree.runtime.processes import World
from valuetree.session import Session, stored_scale
from valuetree.storage.checkpoints import COPY_MARK, checkpoints_in, open_checkpoint
from valuetree.train.loop import train
from valuetree.train.settings import FitSettings
from valuetree.train.trainer import Trainer, TrainingInputs


def launch(
    settings: FitSettings,
    prompts: Sequence[Prompt],
    held_out: Sequence[Prompt],
    reward: Spec,
    model: Any = None,
    tokenizer: Any = None,
) -> None:
    """Train. `model` and `tokenizer`, if already in memory, stand in for `settings.model`."""
    world = World(settings.device)
    run = Path(settings.output_dir)
    settings = world.place(settings, _stored_dtype(run) if settings.resume else None)
    if settings.dtype == "float16":
        raise ValuetreeError("training in float16 overflows: set accelerate's mixed_precision to bf16, or pass --dtype")
    say(f"training on {settings.device} in {settings.dtype}" + f", sharded over {world.size} processes" * world.fsdp)
    with world.writing(run, run / ".lock"):
        if model is not None:
            folder = world.on_main(lambda: _store(model, tokenizer, run, settings.resume))
            settings = settings.model_copy(update={"model": str(folder)})
        # Under FSDP the whole model stays on the host, and each process moves only its shard.
        session = Session(ModelSettings.pick(settings.model_dump() | ({"device": "cpu"} if world.fsdp else {})))
        if session.critic_checkpoint:
            adapted = adapter_config(str(session.critic_checkpoint.path / "critic")) is not None
            if not session.checkpoint and adapted != settings.lora:
                raise ValuetreeError(f"--critic was trained with --lora {str(adapted).lower()}: use the same here")
            settings = settings.model_copy(update={"lora": adapted})
        if session.in_4bit:
            if world.fsdp or not settings.lora:
                raise ValuetreeError("--load_in_4bit trains LoRA on whole models: drop it, or FSDP and --lora false")
            settings = settings.model_copy(update={"load_in_4bit": True})
        start = _start(session, prompts, load_reward(reward, settings), run)
        train(Trainer(settings, replace(start, held_out=held_out), world))


def _stored_dtype(run: Path) -> str | None:
    return read_json(run / "run.json")["identity"].get("dtype") if checkpoints_in(run) else None


def _start(session: Session, prompts: Sequence[Prompt], reward: WeightedSum, run: Path) -> TrainingInputs:
    base, reference = (_as_stored(name, run) for name in (session.base_name, session.reference_name))
    start = TrainingInputs(session.policy, session.tokenization, prompts, reward, base, reference)
    if session.checkpoint:
        start = replace(
            start, kl_coef=session.checkpoint.manifest.kl_coef, policy_folder=session.checkpoint.stored_policy
        )
    earlier = session.critic_checkpoint
    scale = stored_scale(earlier, reward)
    if earlier and scale:
        critic_base = None if earlier.critic_base == session.base_name else _as_stored(earlier.critic_base, run)
        return replace(start, critic=session.critic, scale=scale, critic_base_model=critic_base)
    if earlier and session.source.critic:
        raise ValuetreeError(
            f"--critic was fitted to another reward, or another version of it: {earlier.manifest.reward}"
        )
    return start  # Another reward's critic is no help.


def _store(model: Any, tokenizer: Any, run: Path, resume: bool) -> Path:
    """A model in memory may differ from whatever it was loaded from, so the run keeps its own copy."""
    if tokenizer is None:
        raise ValuetreeError("a model in memory needs its tokenizer too")
    if resume and checkpoints_in(run):
        checkpoint = open_checkpoint(run)
        return Path(checkpoint.resolve(checkpoint.manifest.reference_model))
    # A run that is being replaced keeps its own copy until the new one is safe.
    folder = next(path for n in count(1) if not (path := run / ("base" if n == 1 else f"base-{n}")).exists())
    merged(model).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / COPY_MARK).touch()
    return folder


def _as_stored(model: str, run: Path) -> str:
    """A model inside the run directory is named relative to a checkpoint, so that the run can be moved."""
    path, run = Path(model), run.resolve()
    return f"../../{path.relative_to(run).as_posix()}" if path.is_relative_to(run) else model
