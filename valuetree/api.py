"""The Python API. docs/python.md is its manual."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from transformers import LogitsProcessor

from valuetree.commands.fit_critic import critic_settings
from valuetree.commands.train import run_training
from valuetree.config.settings import GenerationSettings, ModelSettings, refuse_taken_names
from valuetree.data.prompts import from_memory
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.guided import Guided
from valuetree.decode.methods.registry import build_method, checked_class, method_class, method_keys
from valuetree.errors import ValuetreeError
from valuetree.metrics.evaluator import Evaluator
from valuetree.metrics.settings import Scoring
from valuetree.rewards.specs import Spec
from valuetree.runtime.processes import World
from valuetree.runtime.settings import Loading
from valuetree.session import Session
from valuetree.storage.checkpoints import is_run
from valuetree.storage.generations import GenerationColumns, read_generations, to_generations
from valuetree.train.settings import FitSettings, PpoSettings
from valuetree.workflows.method_check import check
from valuetree.workflows.planning import Plan, plan_decoding
from valuetree.workflows.valuing import logits_processor, values_of

__all__ = ["Decoder", "check_method", "evaluate", "fit_critic", "train_ppo"]

Location = str | PathLike[str]
MethodSpec = str | type[Method] | Method
_IN_MEMORY = "(in memory)"


def _is_location(value: Any) -> bool:
    return isinstance(value, str | PathLike)


def _listed(items: Iterable[Any]) -> list[Any]:
    return [items] if isinstance(items, str) else list(items)


def _method(method: MethodSpec, settings: dict[str, Any], others: Iterable[str] = ()) -> Method:
    """`others` are the settings beside the method's that a misspelt one may have meant."""
    if isinstance(method, Method):
        return _method(type(method), method.model_dump(exclude_unset=True) | settings, others)
    kind = method_class(method) if isinstance(method, str) else checked_class(method)
    refuse_taken_names(kind)
    GenerationSettings.refuse_unknown(settings, {*others, *method_keys(), *kind.model_fields})
    return build_method(method, settings) if isinstance(method, str) else kind.parse(settings)


def check_method(method: MethodSpec, **settings: Any) -> None:
    """Run a method of your own on stand-ins for the models. It raises `ValuetreeError` if a rule is broken."""
    check(_method(method, settings))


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
        self._bundle = Session(ModelSettings.parse(source | named).run_or_model(), tokenizer=tokenizer, **given)
        self._bundle.read_checkpoints()

    def decode(self, prompts: Iterable[Any], method: MethodSpec = "sample", **settings: Any) -> list[dict[str, Any]]:
        """Rows as in a generations file, in the order of the prompts and then of the samples.

        A prompt is a string, a list of chat messages, or a dict with `prompt` and columns for the reward.
        `settings` are the flags of `valuetree decode`: the method's own, `samples`, `max_new_tokens`, `seed`...
        """
        label = method if isinstance(method, str) else "decoding"
        return self._plan(prompts, method, settings).all_rows(World(alone=True), label)

    def generate(self, prompts: Iterable[Any], method: MethodSpec = "sample", **settings: Any) -> list[str]:
        """Like `decode`, returning only the completions."""
        return [row["completion"] for row in self.decode(prompts, method, **settings)]

    def stream(self, prompt: Any, method: MethodSpec = "sample", **settings: Any) -> Iterator[str]:
        """One prompt's completion, in pieces, as the method decides them. Joined, they are what `generate` gives."""
        plan = self._plan([prompt], method, settings)
        if plan.generation.samples > 1:
            raise ValuetreeError("a stream is one sample: drop samples, or change the seed")
        return plan.driver.stream(plan.tasks[0])

    def values(self, prompts: Iterable[Any], completions: Iterable[Any], **settings: Any) -> list[list[float]]:
        """For each text, the critic's value of the prompt and then after each token of the completion.

        A completion is text or token ids. `settings` takes `mix` and the chat settings.
        """
        GenerationSettings.refuse_unknown(settings, {"mix", "chat", "system", "chat_template_kwargs"})
        return values_of(self._bundle, from_memory(_listed(prompts)), _listed(completions), GenerationSettings.parse(settings))

    def logits_processor(self, *, mix: Any = None, **settings: Any) -> LogitsProcessor:
        """`guided`, with its `strength` and `branching`, for transformers' `generate` and `pipeline`."""
        return logits_processor(self._bundle, Guided.parse(settings), GenerationSettings.parse({"mix": mix}).mix)

    def _plan(self, prompts: Iterable[Any], method: MethodSpec, settings: dict[str, Any]) -> Plan:
        if self._amateur and method == "contrastive-decoding":
            settings = {"amateur": self._amateur} | settings
        own = {key: value for key, value in settings.items() if key not in GenerationSettings.model_fields}
        built = _method(method, own, GenerationSettings.model_fields)
        return plan_decoding(
            self._bundle, from_memory(_listed(prompts)), built, GenerationSettings.pick({"trees": 0} | settings)
        )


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
    given, inputs["eval_prompts"] = {"tokenizer": tokenizer}, values.pop("eval_prompts", None)
    for key, value in inputs.items():
        if _is_location(value):
            values[key] = value
        elif value is not None:
            values[key], given[key] = _IN_MEMORY, from_memory(value) if key.endswith("prompts") else value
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
