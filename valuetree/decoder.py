"""`Decoder`: decoding from Python. docs/python.md is its manual."""

from collections.abc import Iterable, Iterator
from os import PathLike, fspath
from typing import Any

from transformers import LogitsProcessor

from valuetree import defaults
from valuetree.config.settings import GenerationSettings, ModelSettings
from valuetree.data.containers import listed
from valuetree.data.prompts import as_chats, from_memory
from valuetree.decode.logits_processor import GuidedLogitsProcessor
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.registry import build_method, checked_class, method_class, method_keys
from valuetree.decode.prefix import Task
from valuetree.decode.valuing import token_values
from valuetree.errors import ValuetreeError
from valuetree.loader import ModelLoader
from valuetree.plan import Plan, guidance_for, plan_decoding
from valuetree.rewards.specs import Spec
from valuetree.runtime.processes import World
from valuetree.runtime.settings import Loading
from valuetree.session import Session

MethodSpec = str | type[Method] | Method
_SERVER_SETTINGS = ("server", "concurrency", "server_timeout", "server_retries")


def class_of(method: MethodSpec) -> type[Method]:
    """The class of a method that is given by its name, its class or an instance."""
    if isinstance(method, str):
        return method_class(method)
    return checked_class(type(method) if isinstance(method, Method) else method)


def with_settings(method: MethodSpec, settings: dict[str, Any]) -> Method:
    """The method, with these of its own settings."""
    kind = class_of(method)
    known = {*GenerationSettings.model_fields, *method_keys(), *kind.model_fields}
    GenerationSettings.refuse_unknown(settings, known)
    if isinstance(method, Method):
        settings = method.model_dump(exclude_unset=True) | settings
    return build_method(method, settings) if isinstance(method, str) else kind.parse(settings)


class Decoder:
    """A policy, ready to decode with any method. Threads may share it.

    `model` is a run directory or checkpoint, a hub name or folder, or a model in memory with its
    `tokenizer`. `critic` and `amateur` are names or models too. `proxy` names a run or an adapter,
    and `reward` is a spec or a function. `runtime` takes `device`, `dtype`, `backend`, `revision`,
    `load_in_4bit` and `trust_remote_code`, for the models that are loaded here.

    With `server=URL`, `model` is a name on that server, and `tokenizer` may be a name too.
    `runtime` then takes `concurrency`, `server_timeout` and `server_retries` as well.

    Models in memory are never changed. They are read when first needed, so make a new decoder
    after training one.
    """

    def __init__(
        self,
        model: Any = None,
        tokenizer: Any = None,
        *,
        critic: Any = None,
        amateur: Any = None,
        proxy: str | PathLike[str] | None = None,
        reward: Spec | None = None,
        **runtime: Any,
    ) -> None:
        Loading.refuse_unknown(runtime, {*Loading.options(), *_SERVER_SETTINGS})
        given = {"model": model, "critic": critic, "amateur": amateur, "reward": reward}
        names = [name for name, value in given.items() if isinstance(value, str | PathLike)]
        named = {name: fspath(given.pop(name)) for name in names}
        self._amateur = named.pop("amateur", None)
        if runtime.get("server"):
            if given.pop("model", None) is not None:
                raise ValuetreeError("with server=, the model is its name on that server")
            if isinstance(tokenizer, str | PathLike):
                named["tokenizer"] = fspath(tokenizer)
                tokenizer = None
        elif model is None:
            raise ValuetreeError("a decoder needs a model, or server=URL")
        if "model" in given:
            if tokenizer is None:
                raise ValuetreeError(
                    "a model in memory needs its tokenizer too: Decoder(model, tokenizer)"
                )
            runtime = {"device": str(model.device)} | runtime
        models = ModelSettings.parse(runtime | named | {"proxy": proxy}).run_or_model()
        loader = ModelLoader(models, tokenizer=tokenizer, **given)
        loader.hold_checkpoints()
        self._session = Session(loader)

    def decode(
        self, prompts: Iterable[Any], method: MethodSpec = "sample", **settings: Any
    ) -> list[dict[str, Any]]:
        """Rows as in a generations file, in the order of the prompts and then of the samples.

        A prompt is a string, a list of chat messages, or a dict with `prompt` and columns for the
        reward. `settings` are the flags of `valuetree decode`, such as `samples` and `seed`.
        """
        label = method if isinstance(method, str) else "decoding"
        return self._plan(prompts, method, settings).all_rows(World(alone=True), label)

    def generate(
        self, prompts: Iterable[Any], method: MethodSpec = "sample", **settings: Any
    ) -> list[str]:
        """Like `decode`, returning only the completions."""
        return [row["completion"] for row in self.decode(prompts, method, **settings)]

    def stream(self, prompt: Any, method: MethodSpec = "sample", **settings: Any) -> Iterator[str]:
        """One completion, in pieces as the method decides them. Joined, they equal `generate`'s."""
        plan = self._plan([prompt], method, settings)
        if plan.generation.samples > 1:
            raise ValuetreeError("a stream is one sample: drop samples, or change the seed")
        return plan.stream()

    def values(
        self, prompts: Iterable[Any], completions: Iterable[Any], **settings: Any
    ) -> list[list[float]]:
        """For each text, the critic's value of the prompt, and then after each further token.

        A completion is text or token ids. `settings` takes `mix` and the chat settings.
        """
        known = {"mix", "chat", "system", "chat_template_kwargs"}
        GenerationSettings.refuse_unknown(settings, known)
        starts = from_memory(prompts)
        endings = listed(completions)
        if len(starts) != len(endings):
            raise ValuetreeError(
                f"there are {len(starts)} prompts and {len(endings)} completions: give one for each"
            )
        loader = self._session.loader
        with self._session.lock:
            critic = self._session.critic_in_its_tokens()
            generation = defaults.generation_defaults(GenerationSettings.parse(settings), loader)
            mix = defaults.mix_for(None, generation, loader, critic)
            tokenization = self._session.critic_tokenization()
        texts = []
        for prompt, ending in zip(as_chats(starts, generation), endings, strict=True):
            ids = tokenization.encode(prompt, 0)
            if loader.critic_tokenizer and not isinstance(ending, str):
                raise ValuetreeError("the critic has a tokenizer of its own: give texts, not ids")
            if isinstance(ending, str):
                ending = tokenization.continuation(prompt, ids, ending)
            tokens = list(map(int, ending))
            tokenization.check(prompt.where, [*ids, *tokens], 0, None)
            texts.append((Task(ids, len(tokens)), tokens))
        return list(token_values(critic, mix, texts))

    def logits_processor(
        self, *, mix: Any = None, proxy_strength: float | None = None, **settings: Any
    ) -> LogitsProcessor:
        """`guided`, and any proxy, for transformers' `generate` and `pipeline`."""
        loader = self._session.loader
        settings |= {"mix": mix, "proxy_strength": proxy_strength}
        with self._session.lock:
            steering = self._session.steering()
            guidance = guidance_for(self._session, settings)
            tokenizer = loader.tokenizer
        # Scripts pad with any of these, whatever the tokenizer was saved with.
        pads = {tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id}
        start = next(iter(tokenizer("").input_ids), None)
        return GuidedLogitsProcessor(steering, guidance, pads, start)

    def _plan(self, prompts: Iterable[Any], method: MethodSpec, settings: dict[str, Any]) -> Plan:
        if self._amateur and method == "contrastive-decoding":
            settings = {"amateur": self._amateur} | settings
        general = GenerationSettings.model_fields.keys() - class_of(method).model_fields.keys()
        own = {key: value for key, value in settings.items() if key not in general}
        asked = {key: value for key, value in settings.items() if key in general}
        built = with_settings(method, own)
        generation = GenerationSettings.parse({"trees": 0, "kl": False} | asked)
        return plan_decoding(self._session, from_memory(prompts), built, generation)
