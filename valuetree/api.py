"""The Python API. docs/python.md is its manual."""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from valuetree.config.settings import Generation, Source
from valuetree.data.prompts import from_memory
from valuetree.decode.methods.registry import METHOD_KEYS, build_method
from valuetree.errors import ValuetreeError
from valuetree.metrics.evaluator import Evaluator
from valuetree.metrics.settings import Scoring
from valuetree.rewards.specs import Spec
from valuetree.runtime.processes import World
from valuetree.runtime.settings import Loading
from valuetree.storage.checkpoints import is_run
from valuetree.storage.generations import GenerationColumns, read_generations, to_generations
from valuetree.train.settings import FitSettings, PpoSettings
from valuetree.workflows.bundle import ModelBundle
from valuetree.workflows.planning import plan_decoding
from valuetree.workflows.training import critic_settings, run_training

__all__ = ["Decoder", "ValuetreeError", "evaluate", "fit_critic", "train_ppo"]

Location = str | PathLike[str]
_IN_MEMORY = "(in memory)"


def _is_location(value: Any) -> bool:
    return isinstance(value, str | PathLike)


class Decoder:
    """A policy, ready to decode with any method.

    `model` is a run directory or checkpoint, a hub name or folder, or a model in memory with its `tokenizer`.
    `critic` and `amateur` are names or models too, and `reward` is a spec or a function. `runtime` takes
    `device`, `dtype`, `backend`, `revision`, `load_in_4bit` and `trust_remote_code`, for the models loaded here.

    Models in memory are never changed. They are read when first needed, so make a new decoder after training one.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        critic: Any = None,
        amateur: Any = None,
        reward: Spec | None = None,
        **runtime: Any,
    ) -> None:
        source = Loading.parse(runtime).model_dump()
        given = {"model": model, "critic": critic, "amateur": amateur, "reward": reward}
        named = {name: fspath(given.pop(name)) for name in list(given) if _is_location(given[name])}
        self._amateur = named.pop("amateur", None)
        if "model" in given:
            if tokenizer is None:
                raise ValuetreeError("a model in memory needs its tokenizer too: Decoder(model, tokenizer)")
            source["device"] = runtime.get("device", str(model.device))
        self._bundle = ModelBundle(Source.parse(source | named).run_or_model(), tokenizer=tokenizer, **given)
        self._bundle.read_checkpoints()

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
        plan = plan_decoding(self._bundle, inputs, build_method(method, own), generation)
        return plan.all_rows(World(alone=True), method)

    def generate(self, prompts: Iterable[Any], method: str = "sample", **settings: Any) -> list[str]:
        """Like `decode`, returning only the completions."""
        return [row["completion"] for row in self.decode(prompts, method, **settings)]


def train_ppo(
    model: Any, prompts: Any, reward: Spec, output_dir: Location, *, tokenizer: Any = None, **settings: Any
) -> Path:
    """Train a policy and its critic, and return the run directory. `settings` are the flags of `valuetree train`.

    `model` is a name, a folder, or a model in memory, which is copied into the run. `prompts` is a file, or a list.
    """
    settings["output_dir"] = output_dir
    return _fit(PpoSettings.parse, settings, tokenizer, model=model, prompts=prompts, reward=reward)


def fit_critic(
    model: Any,
    prompts: Any,
    reward: Spec | None = None,
    output_dir: Location | None = None,
    *,
    tokenizer: Any = None,
    **settings: Any,
) -> Path:
    """Fit a critic to a run's policy or to any model, as `valuetree fit-critic` does. Returns the new run directory."""
    key = "checkpoint" if _is_location(model) and is_run(Path(model)) else "model"
    settings |= {} if output_dir is None else {"output_dir": output_dir}
    return _fit(critic_settings, settings, tokenizer, prompts=prompts, reward=reward, **{key: model})


def _fit(parse: Callable[..., FitSettings], values: dict[str, Any], tokenizer: Any, **inputs: Any) -> Path:
    """Names go into the settings, and objects in memory beside them."""
    given = {"tokenizer": tokenizer}
    for key, value in inputs.items():
        if _is_location(value):
            values[key] = value
        elif value is not None:
            values[key], given[key] = _IN_MEMORY, from_memory(value) if key == "prompts" else value
    return run_training(parse(values), **given)


def evaluate(
    generations: Location | Iterable[Mapping[str, Any]], *, reward: Spec | None = None, **settings: Any
) -> dict[str, Any]:
    """Score a generations file, or rows with `prompt` and `completion`, as `valuetree evaluate --json` does."""
    Scoring.refuse_unknown(settings, {*Scoring.model_fields, *GenerationColumns.model_fields})
    scoring, columns = Scoring.pick(settings), GenerationColumns.pick(settings)
    if isinstance(generations, str | PathLike):
        read = read_generations(Path(generations), None, columns)
    else:
        read = to_generations("rows", [(f"row {number}", dict(row)) for number, row in enumerate(generations)], columns)
    return Evaluator(scoring).evaluate(read, reward, scoring.judge).summary
