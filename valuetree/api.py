"""The Python API. docs/python.md is its manual."""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from valuetree.commands.fit_critic import critic_settings
from valuetree.commands.train import run_training
from valuetree.config.arguments import naming_arguments
from valuetree.data.prompts import from_memory
from valuetree.decode.methods.check import check_rules
from valuetree.decode.methods.registry import build_method
from valuetree.decoder import Decoder, MethodSpec, method_values
from valuetree.metrics.evaluator import Evaluator
from valuetree.metrics.settings import Scoring
from valuetree.rewards.specs import Spec
from valuetree.runtime.settings import PromptSelection
from valuetree.storage.checkpoints import is_run
from valuetree.storage.generations import GenerationColumns, as_generations
from valuetree.train.settings import FitSettings, PpoSettings

__all__ = ["Decoder", "check_method", "evaluate", "fit_critic", "train_ppo"]

Location = str | PathLike[str]
_IN_MEMORY = "(in memory)"


@naming_arguments()
def check_method(method: MethodSpec, **settings: Any) -> None:
    """Run a method of your own on stand-ins for the models, and raise if it breaks a rule."""
    values = method_values(method) | settings
    check_rules(build_method(values.pop("method"), values))


@naming_arguments()
def train_ppo(
    model: Any,
    prompts: Any,
    reward: Spec,
    output_dir: Location,
    *,
    tokenizer: Any = None,
    **settings: Any,
) -> Path:
    """Train a policy and its critic, and return the run directory.

    `model` is a name, a folder, or a model in memory, which is copied into the run. `prompts` is a
    file, a list or a table. `settings` are the flags of `valuetree train`.
    """
    settings["output_dir"] = output_dir
    return _fit(PpoSettings.parse, settings, tokenizer, model=model, prompts=prompts, reward=reward)


@naming_arguments()
def fit_critic(
    model: Any,
    prompts: Any,
    reward: Spec | None = None,
    output_dir: Location | None = None,
    *,
    tokenizer: Any = None,
    **settings: Any,
) -> Path:
    """Fit a critic to a run's policy or to any model, and return the new run directory."""
    names_a_run = isinstance(model, str | PathLike) and is_run(Path(model))
    start = {"checkpoint" if names_a_run else "model": model}
    if output_dir is not None:
        settings["output_dir"] = output_dir
    return _fit(critic_settings, settings, tokenizer, prompts=prompts, reward=reward, **start)


def _fit(
    parse: Callable[..., FitSettings], values: dict[str, Any], tokenizer: Any, **inputs: Any
) -> Path:
    """Names go into the settings, and objects in memory beside them."""
    inputs["eval_prompts"] = values.pop("eval_prompts", None)
    given = {"tokenizer": tokenizer}
    selections = {
        "prompts": PromptSelection.pick(values),
        "eval_prompts": PromptSelection(column=values.get("column")),
    }
    for key, value in inputs.items():
        if isinstance(value, str | PathLike):
            values[key] = value
        elif value is not None:
            values[key] = _IN_MEMORY
            given[key] = from_memory(value, selections[key]) if key in selections else value
    return run_training(parse(values), **given)


@naming_arguments()
def evaluate(
    generations: Location | Iterable[Mapping[str, Any]],
    *,
    reward: Spec | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Score a file, or rows with `prompt` and `completion`, as `valuetree evaluate --json` does."""
    Scoring.refuse_unknown(settings, {*Scoring.options(), *GenerationColumns.options()})
    scoring = Scoring.pick(settings)
    read = as_generations(generations, GenerationColumns.pick(settings))
    return Evaluator(scoring).evaluate(read, reward, scoring.judge).summary
