"""A training, checked as far as it can be without a model. Nothing here imports torch."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from valuetree.data.prompts import Prompt, as_chats, read_prompts
from valuetree.errors import ValuetreeError
from valuetree.rewards.parsing import FORMS, parse_spec
from valuetree.rewards.specs import Spec, stored_terms
from valuetree.storage.checkpoints import is_run, open_checkpoint
from valuetree.storage.runs import may_delete, refuse_to_clobber
from valuetree.train.settings import FitSettings


class TrainingJob(NamedTuple):
    """What a training's settings name, read."""

    prompts: Sequence[Prompt]
    held_out: Sequence[Prompt]
    reward: Spec


def check_job(
    settings: FitSettings,
    prompts: Sequence[Prompt] | None = None,
    reward: Spec | None = None,
    eval_prompts: Sequence[Prompt] = (),
) -> TrainingJob:
    """Refuse what can be refused. Objects in memory stand in for the settings of the same name."""
    if not settings.model and not settings.policy_run:
        raise ValuetreeError("--model is required, or a preset such as --config demo")
    if reward is None:
        reward = _named_reward(settings)
    if settings.second_reward:
        _refuse_other_than_a_probability(settings.second_reward)
    run = Path(settings.output_dir)
    refuse_to_clobber(run, settings.resume, settings.output.overwrite)
    for name in _sources(settings):
        if may_delete(run, name):
            raise ValuetreeError(
                f"the run starts from {name}, which it would delete: choose another --output_dir"
            )
    prompts = prompts or [
        prompt for name in settings.prompts for prompt in read_prompts(name, settings.selection)
    ]
    held_out = as_chats(eval_prompts or _read_held_out(settings), settings.chat)
    return TrainingJob(as_chats(prompts, settings.chat), held_out, reward)


def _refuse_other_than_a_probability(spec: str) -> None:
    """Its first scores come only after all of the policy's steps."""
    term, *others = parse_spec(spec)
    is_unbounded = term.kind in ("model", "coherence") or "logit" in term.prefixes[:1]
    if others or term.weight != 1 or is_unbounded or term.kind == "stock":
        raise ValuetreeError(
            f"--second_reward {spec} is not one probability: use ask:, a classifier or Python"
        )


def _sources(settings: FitSettings) -> list[str]:
    """The names of the models, checkpoints and prompts that a training reads."""
    runs = [
        str(open_checkpoint(name).path) if is_run(Path(name)) else name
        for name in (settings.policy_run, settings.critic_run)
        if name
    ]
    names = [settings.model, settings.proxy_for, *runs, *settings.prompts, settings.eval_prompts]
    return [name for name in names if name]


def _named_reward(settings: FitSettings) -> Spec:
    """A run's own reward is loaded by its stored parts, since its name may not parse as they do."""
    if not settings.reward:
        raise ValuetreeError(f"--reward is needed: {FORMS}")
    if settings.policy_run and is_run(Path(settings.policy_run)):
        manifest = open_checkpoint(settings.policy_run).manifest
        if settings.reward == manifest.reward:
            with suppress(ValuetreeError):  # Code runs only as the user has named it.
                return stored_terms(manifest.reward, manifest.reward_terms)
    return parse_spec(settings.reward)


def _read_held_out(settings: FitSettings) -> Sequence[Prompt]:
    if settings.eval_prompts:
        # --limit and --offset choose the training's rows alone.
        whole_file = settings.selection.model_copy(update={"limit": None, "offset": 0})
        return read_prompts(settings.eval_prompts, whole_file)
    if settings.eval_steps != FitSettings.model_fields["eval_steps"].default:
        raise ValuetreeError("--eval_steps needs --eval_prompts")
    return ()
