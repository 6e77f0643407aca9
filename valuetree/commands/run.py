"""`valuetree run`: a config's trainings, and then its comparison."""

import ctypes
import gc
import platform
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from valuetree.commands import Values, compare
from valuetree.commands.fit_critic import critic_settings
from valuetree.commands.train import run_training
from valuetree.config.pipeline import Training, plan_run
from valuetree.config.runs import Planned, stand_in
from valuetree.config.sweeps import Comparison
from valuetree.errors import ValuetreeError
from valuetree.rewards.specs import stored_terms
from valuetree.runtime.console import say
from valuetree.runtime.files import refuse_missing_folder
from valuetree.storage.checkpoints import BEST, REFIT, Checkpoint, checkpoints_in, open_checkpoint
from valuetree.storage.runs import copy_run, may_delete
from valuetree.train.job import check_job
from valuetree.train.settings import CriticSettings, FitSettings


def main(config: Values, flags: Values) -> None:
    """Refuse now what any stage would refuse before loading models. Then run what is unfinished."""
    trainings, comparison = plan_run(config, flags)
    fits = [settings for training in trainings for settings in _fits(training)]
    planned = _check_fits(fits)
    for name in _models_of(compare.checked(comparison, planned)):
        path = Path(name).resolve()
        if not planned.keys() & {path, *path.parents}:
            refuse_missing_folder(name)
    _refuse_lost_inputs(fits, comparison, planned)
    for number, training in enumerate(trainings, 1):
        say(f"training {number}/{len(trainings)}: {training.settings.output_dir}")
        _train(training)
    try:
        compare.run(compare.checked(comparison))
    except Exception:
        for training in trainings:
            say(f"{training.settings.output_dir} is trained and saved")
        raise


def _train(training: Training) -> None:
    from valuetree.runtime.processes import World

    settings = training.settings
    if training.continues:
        World(settings.loading.device).on_main(partial(_branch, training.continues, settings))
        output = settings.output.model_copy(update={"overwrite": False})
        settings = settings.model_copy(update={"resume": True, "output": output})
    run_training(settings)
    _give_back_memory()
    if training.refit is not None:
        run_training(critic_settings(training.refit))
        _give_back_memory()


def _give_back_memory() -> None:
    """A training's models are in reference cycles, and allocators keep what has been freed."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _branch(source: Path, settings: FitSettings) -> None:
    folder = Path(settings.output_dir)
    if settings.output.overwrite or not checkpoints_in(folder):
        copy_run(source, folder)


def _fits(training: Training) -> Iterator[FitSettings]:
    """A training's settings, and its refit's as far as they are known before it has run."""
    settings = training.settings
    yield settings
    if training.refit is not None:
        if not training.refit.get("reward"):
            stored_terms(settings.reward, None)  # The refit would refuse Python code.
        defaults = {"output_dir": Path(settings.output_dir, REFIT), "reward": settings.reward}
        yield CriticSettings.parse(defaults | training.refit)


def _check_fits(fits: Sequence[FitSettings]) -> dict[Path, Checkpoint]:
    """Returns a stand-in for each checkpoint that they will write, by the folder that names it."""
    planned: dict[Path, Checkpoint] = {}
    for settings in fits:
        if settings.critic_run and Path(settings.critic_run).resolve() not in planned:
            open_checkpoint(settings.critic_run)
        check_job(settings)
        folder = Path(settings.output_dir).resolve()
        if folder in planned:
            raise ValuetreeError(
                f"two trainings would write to {folder}: give each its own name, "
                "and give fit-critic no output_dir"
            )
        planned[folder] = stand_in(folder, settings.reward)
        if settings.eval_prompts:
            planned[folder / BEST] = planned[folder]
    return planned


def _models_of(comparison: Comparison) -> list[str]:
    scoring = comparison.scoring
    names: list[str | None] = [scoring.fluency_model, scoring.coherence_model, scoring.mauve_model]
    for entry in comparison.entries:
        models = entry.decode.models
        names += [models.model, models.critic, getattr(entry.decoding.method, "amateur", None)]
    return [name for name in names if name]


def _refuse_lost_inputs(
    fits: Sequence[FitSettings], comparison: Comparison, planned: Planned
) -> None:
    """An overwritten run keeps only the checkpoints that its new training ends with."""
    rows = [entry.decode.models.checkpoint for entry in comparison.entries]
    for index, settings in enumerate(fits):
        if not settings.output.overwrite:
            continue
        folder = Path(settings.output_dir)
        last = (folder / f"checkpoints/step-{settings.last_step:06d}").resolve()
        later = [name for fit in fits[index + 1 :] for name in (fit.model, fit.critic_run)]
        for name in filter(None, [*later, *rows, *_models_of(comparison)]):
            path = Path(name).resolve()
            is_rewritten = path in planned or path.is_relative_to(last)
            if may_delete(folder, path) and not is_rewritten:
                raise ValuetreeError(
                    f"--overwrite would delete {name} before it is used: copy it out of {folder}"
                )
