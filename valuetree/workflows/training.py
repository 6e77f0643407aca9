"""`valuetree train` and `valuetree fit-critic`. Whatever can be refused is, before torch is imported."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from valuetree.data.prompts import Prompt, as_chats, read_prompts
from valuetree.errors import ValuetreeError, out_of_memory
from valuetree.rewards.specs import Spec, parse_spec, stored_reward
from valuetree.storage.checkpoints import REFIT, checkpoints_in, is_run, open_checkpoint, refuse_to_clobber
from valuetree.train.settings import CriticSettings, FitSettings


def critic_settings(values: Mapping[str, Any]) -> CriticSettings:
    """What is not given comes from the checkpoint, and the result goes inside its run."""
    defaults: dict[str, Any] = {}
    if values.get("checkpoint"):
        if values.get("model"):
            raise ValuetreeError("give either --checkpoint DIR or --model ID")
        checkpoint = open_checkpoint(values["checkpoint"])
        manifest = checkpoint.manifest
        defaults = {
            "output_dir": checkpoint.run / REFIT,
            "ban_eos": manifest.ban_eos,
            "max_new_tokens": manifest.max_new_tokens,
            "goal_threshold": None if values.get("reward") not in (None, manifest.reward) else manifest.goal_threshold,
            **manifest.turn.model_dump(),
        }
        if manifest.exported:
            del defaults["output_dir"]
        if not values.get("reward"):
            defaults["reward"] = stored_reward(manifest.reward)
        if Path(values.get("output_dir", checkpoint.run / REFIT)).resolve() == checkpoint.run.resolve():
            raise ValuetreeError(
                "the new critic needs an --output_dir of its own, apart from the run that it starts from"
            )
    return CriticSettings.parse({**defaults, **values})


def training_inputs(
    settings: FitSettings,
    prompts: Sequence[Prompt] | None = None,
    reward: Spec | None = None,
    held_out: Sequence[Prompt] = (),
) -> tuple[Sequence[Prompt], Sequence[Prompt], Spec]:
    """The prompts, the held-out prompts and the reward, once all that can be checked without a model has been."""
    run, source = Path(settings.output_dir), settings.model or getattr(settings, "checkpoint", None)
    if not source:
        raise ValuetreeError("--model is required, or a preset such as --config demo")
    if reward is None:
        reward = settings.reward or stored_reward(None)
        parse_spec(reward)
    refuse_to_clobber(run, settings.resume, settings.overwrite)
    critic, doomed = getattr(settings, "critic", None), [*checkpoints_in(run), run / REFIT]
    for name in [source, *([str(open_checkpoint(critic).path)] if critic and is_run(Path(critic)) else ())]:
        if any(Path(name).resolve().is_relative_to(own.resolve()) for own in doomed):
            raise ValuetreeError(f"the run starts from {name}, which it would delete: choose another --output_dir")
    prompts = prompts or [prompt for name in settings.prompts for prompt in read_prompts(name, settings)]
    if settings.eval_prompts and not held_out:  # --limit and --offset choose the training's rows alone.
        held_out = read_prompts(settings.eval_prompts, settings.model_copy(update={"limit": None, "offset": 0}))
    elif not held_out and settings.eval_steps != FitSettings.model_fields["eval_steps"].default:
        raise ValuetreeError("--eval_steps needs --eval_prompts")
    return as_chats(prompts, settings), as_chats(held_out, settings), reward


def run_training(
    settings: FitSettings,
    prompts: Sequence[Prompt] | None = None,
    reward: Spec | None = None,
    model: Any = None,
    tokenizer: Any = None,
    eval_prompts: Sequence[Prompt] = (),
    announce: Callable[[FitSettings], None] | None = None,
) -> Path:
    """Prompts, a reward or a model in memory stand in for the settings of the same name."""
    inputs = training_inputs(settings, prompts, reward, eval_prompts)
    if getattr(settings, "critic", None):
        open_checkpoint(settings.model_dump()["critic"])
    if announce:
        announce(settings)

    from valuetree.workflows.launch import launch

    with out_of_memory("lower --batch_size, --max_new_tokens or --lora_r, or use --gradient_checkpointing"):
        launch(settings, *inputs, model, tokenizer)
    return Path(settings.output_dir)
