"""The Python API. docs/python.md is its manual."""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from valuetree.core.checkpoints import is_run
from valuetree.core.errors import ValuetreeError
from valuetree.core.prompts import from_memory
from valuetree.core.settings import Runtime
from valuetree.decode.registry import METHOD_KEYS, build_method
from valuetree.lineup import Lineup
from valuetree.settings import Generation, Scoring, Source
from valuetree.train.settings import FitSettings, PpoSettings
from valuetree.training import critic_settings, run_training

__all__ = ["Decoder", "ValuetreeError", "evaluate", "fit_critic", "train_ppo"]

Location = str | PathLike[str]
RewardSpec = str | Callable[..., Any]
_IN_MEMORY = "(in memory)"


def _is_location(value: Any) -> bool:
    return isinstance(value, str | PathLike)


class Decoder:
    """A policy, ready to decode with any method.

    `model` is a run directory or checkpoint, a hub name or folder, or a model in memory with its `tokenizer`.
    `critic` and `amateur` are names or models too, and `reward` is a spec or a function. `runtime` takes
    `device`, `dtype` and `trust_remote_code`, for the models loaded here.

    Models in memory are never changed. They are read when first needed, so make a new decoder after training one.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        critic: Any = None,
        amateur: Any = None,
        reward: RewardSpec | None = None,
        **runtime: Any,
    ) -> None:
        source = Runtime.parse(runtime).model_dump()
        given = {"model": model, "critic": critic, "amateur": amateur, "reward": reward}
        named = {name: fspath(given.pop(name)) for name in list(given) if _is_location(given[name])}
        self._amateur = named.pop("amateur", None)
        if "model" in given:
            if tokenizer is None:
                raise ValuetreeError("a model in memory needs its tokenizer too: Decoder(model, tokenizer)")
            source["device"] = runtime.get("device", str(model.device))
        elif is_run(Path(named["model"])):
            named["checkpoint"] = named.pop("model")
        self._lineup = Lineup(Source.parse(source | named), tokenizer=tokenizer, **given)

    def decode(self, prompts: Iterable[Any], method: str = "sample", **settings: Any) -> list[dict[str, Any]]:
        """Rows as in a generations file, in the order of the prompts and then of the samples.

        A prompt is a string, a list of chat messages, or a dict with `prompt` and columns for the reward.
        `settings` are the flags of `valuetree decode`: the method's own, `samples`, `max_new_tokens`, `seed`...
        """
        Generation.refuse_unknown(settings, {*Generation.model_fields, *METHOD_KEYS})
        own = {key: value for key, value in settings.items() if key in METHOD_KEYS}
        if self._amateur and method == "contrastive-decoding":
            own.setdefault("amateur", self._amateur)
        generation = Generation.pick({"trees": 0, **settings})
        inputs = from_memory([prompts] if isinstance(prompts, str) else prompts)
        plan = self._lineup.plan(inputs, build_method(method, own), generation)
        wanted = [(index, range(generation.samples)) for index in range(len(inputs))]
        return sorted(self._lineup.rows(plan, wanted, method), key=lambda row: (row["index"], row["sample"]))

    def generate(self, prompts: Iterable[Any], method: str = "sample", **settings: Any) -> list[str]:
        """Like `decode`, returning only the completions."""
        return [row["completion"] for row in self.decode(prompts, method, **settings)]


def train_ppo(
    model: Any, prompts: Any, reward: RewardSpec, output_dir: Location, *, tokenizer: Any = None, **settings: Any
) -> Path:
    """Train a policy and its critic, and return the run directory. `settings` are the flags of `valuetree train`.

    `model` is a name, a folder, or a model in memory, which is copied into the run. `prompts` is a file, or a list.
    """
    return _fit(PpoSettings.parse, "model", model, prompts, reward, tokenizer, {"output_dir": output_dir, **settings})


def fit_critic(
    model: Any,
    prompts: Any,
    reward: RewardSpec | None = None,
    output_dir: Location | None = None,
    *,
    tokenizer: Any = None,
    **settings: Any,
) -> Path:
    """Fit a critic to a run's policy or to any model, as `valuetree fit-critic` does. Returns the new run directory."""
    key = "checkpoint" if _is_location(model) and is_run(Path(model)) else "model"
    settings |= {} if output_dir is None else {"output_dir": output_dir}
    return _fit(critic_settings, key, model, prompts, reward, tokenizer, settings)


def _fit(
    parse: Callable[[Mapping[str, Any]], FitSettings],
    key: str,
    model: Any,
    prompts: Any,
    reward: Any,
    tokenizer: Any,
    values: dict[str, Any],
) -> Path:
    values = {
        **values,
        key: model if _is_location(model) else _IN_MEMORY,
        "prompts": prompts if _is_location(prompts) else _IN_MEMORY,
    }
    if reward is not None:
        values["reward"] = reward if isinstance(reward, str) else _IN_MEMORY
    inputs = None if _is_location(prompts) else from_memory(prompts)
    return run_training(
        parse(values), inputs, reward if callable(reward) else None, None if _is_location(model) else model, tokenizer
    )


def evaluate(
    generations: Location | Iterable[Mapping[str, Any]], *, reward: RewardSpec | None = None, **settings: Any
) -> dict[str, Any]:
    """Score a generations file, or rows with `prompt` and `completion`, as `valuetree evaluate --json` does."""
    from valuetree.core.generations import read_generations, to_generations
    from valuetree.metrics.evaluator import Evaluator

    scoring = Scoring.parse(settings)
    if isinstance(generations, str | PathLike):
        read = read_generations(Path(generations))
    else:
        read = to_generations("rows", [(f"row {number}", dict(row)) for number, row in enumerate(generations)])
    return Evaluator(scoring).evaluate(read, reward, scoring.judge).summary
