"""`Decoder`: decoding from Python. docs/python.md is its manual."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from torch.nn import Module
from transformers import LogitsProcessor

from valuetree.config.arguments import naming_arguments
from valuetree.config.resolve import check_mix, resolve
from valuetree.config.settings import GenerationSettings, ModelSettings
from valuetree.data.containers import listed
from valuetree.data.prompts import as_chats, from_memory
from valuetree.decode.critics.along_text import token_values
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.guided import Guided
from valuetree.decode.methods.registry import method_class
from valuetree.decode.text.task import Task
from valuetree.errors import ValuetreeError
from valuetree.integrations.logits_processor import GuidedLogitsProcessor
from valuetree.load import Models
from valuetree.networks import Networks
from valuetree.plan import Plan, guided_rule, plan_decoding
from valuetree.rewards.specs import Spec
from valuetree.runtime.processes import World
from valuetree.runtime.settings import Loading
from valuetree.side_by_side import show

MethodSpec = str | type[Method] | Method
_ONLY_ON_REQUEST = {"trees": 0, "kl": False}
_SERVER_SETTINGS = ("server", "concurrency", "server_timeout", "server_retries")


def method_values(method: MethodSpec | None) -> dict[str, Any]:
    """A method as a config would give it: its name or class, and what an instance has set."""
    if not isinstance(method, Method):
        return {"method": method}
    return {
        "method": type(method),
        **{key: getattr(method, key) for key in method.model_fields_set},
    }


def _in_pieces(plan: Plan) -> Iterator[str]:
    with closing(plan.stream()) as pieces:
        while True:
            with naming_arguments():  # Not around the yield, where the caller's own code runs.
                piece = next(pieces, None)
            if piece is None:
                return
            yield piece


class Decoder:
    """A policy, ready to decode with any method. Threads may share it.

    `model` is a run directory or checkpoint, a hub name or folder, or a model in memory with its
    `tokenizer`. `critic` and `amateur` are names or models too. `proxy` is "prompt:INSTRUCTION", a
    run or an adapter, or a dict of several by name. `reward` is a spec or a function.
    `runtime` takes `device`, `dtype`, `backend`,
    `cuda_graphs`, `revision`, `load_in_4bit` and `trust_remote_code`.

    With `server=URL`, `model` is a name on that server, and `tokenizer` may be a name too.
    `runtime` then takes `concurrency`, `server_timeout` and `server_retries` as well.

    Models in memory are never changed. They are read when first needed, so make a new decoder
    after training one.
    """

    @naming_arguments()
    def __init__(
        self,
        model: Any = None,
        tokenizer: Any = None,
        *,
        critic: Any = None,
        amateur: Any = None,
        proxy: str | PathLike[str] | Mapping[str, str | PathLike[str]] | None = None,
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
        for role in sorted(given.keys() - {"reward"}):
            if given[role] is not None and not isinstance(given[role], Module):
                kind = type(given[role]).__name__
                raise ValuetreeError(f"{role} takes a name, a folder or a model, not a {kind}")
        if "model" in given:
            if tokenizer is None:
                raise ValuetreeError(
                    "a model in memory needs its tokenizer too: Decoder(model, tokenizer)"
                )
            runtime = {"device": str(model.device)} | runtime
        models = ModelSettings.parse(runtime | named | {"proxy": proxy}).run_or_model()
        self._models = Models(models, tokenizer=tokenizer, **given)
        self._networks = Networks(self._models)
        if models.model and not models.server and not Path(models.model).is_dir():
            _ = self._models.tokenizer  # A mistyped run would pass for a hub model with no critic.
        self._models.hold_checkpoints()

    @naming_arguments()
    def decode(
        self, prompts: Iterable[Any], method: MethodSpec | None = None, **settings: Any
    ) -> list[dict[str, Any]]:
        """Rows as in a generations file, in the order of the prompts and then of the samples.

        A prompt is a string, a list of chat messages, or a dict with `prompt` and columns for the
        reward. `settings` are the flags of `valuetree decode`, such as `dial` and `samples`.
        The default method is `guided` with a proxy and a critic, and otherwise `sample`.
        """
        label = method if isinstance(method, str) else "decoding"
        return self._plan(prompts, method, settings).all_rows(World(alone=True), label)

    def generate(
        self, prompts: Iterable[Any], method: MethodSpec | None = None, **settings: Any
    ) -> list[str]:
        """Like `decode`, returning only the completions."""
        return [row["completion"] for row in self.decode(prompts, method, **settings)]

    @naming_arguments()
    def stream(
        self, prompt: Any, method: MethodSpec | None = None, **settings: Any
    ) -> Iterator[str]:
        """One completion, in pieces as the method decides them. Joined, they equal `generate`'s."""
        plan = self._plan([prompt], method, settings)
        if plan.decoding.generation.samples > 1:
            raise ValuetreeError("a stream is one sample: drop samples, or change the seed")
        return _in_pieces(plan)

    @naming_arguments()
    def show(self, prompt: Any, method: MethodSpec | None = None, **settings: Any) -> None:
        """Print a plain completion beside a steered one, in a terminal or a notebook.

        Each steered token is tinted by how far steering moved it, and the heading has the KL.
        """
        show(self._plan([prompt], method, settings | {"kl": True}))

    @naming_arguments()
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
        models = self._models
        generation = resolve(settings, {"method": "sample"}, models.runs).generation
        with self._networks.lock:
            critic = self._networks.critic_in_its_tokens()
            tokenization = models.critic_tokenization()
        check_mix(generation.mix, len(critic.weights))
        texts = []
        for prompt, ending in zip(as_chats(starts, generation), endings, strict=True):
            ids = tokenization.encode(prompt, 0)
            if models.critic_tokenizer and not isinstance(ending, str):
                raise ValuetreeError("the critic has a tokenizer of its own: give texts, not ids")
            if isinstance(ending, str):
                ending = tokenization.continuation(prompt, ids, ending)
            tokens = list(map(int, ending))
            tokenization.check(prompt.where, [*ids, *tokens], 0, None)
            texts.append((Task(ids, len(tokens)), tokens))
        return list(token_values(critic, generation.mix, texts))

    @naming_arguments()
    def logits_processor(self, **settings: Any) -> LogitsProcessor:
        """`guided`, and any proxy, for transformers' `generate` and `pipeline`.

        `settings` takes those of `guided`, `dial`, `mix`, `proxy_strength` and `ban_eos`.
        """
        Guided.refuse_unknown(
            settings, {*Guided.options(), "mix", "proxy_strength", "dial", "ban_eos"}
        )
        with self._networks.lock:
            small = self._networks.small_models()
            rule = guided_rule(self._networks, settings)
            tokenizer = self._models.tokenizer
        # Scripts pad with any of these, whatever the tokenizer was saved with.
        pads = {tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id}
        start = next(iter(tokenizer("").input_ids), None)
        return GuidedLogitsProcessor(small, rule, pads, start)

    def _plan(
        self, prompts: Iterable[Any], method: MethodSpec | None, settings: dict[str, Any]
    ) -> Plan:
        config = method_values(method)
        fields = method_class(config["method"]).options() if method else {}
        config |= {key: off for key, off in _ONLY_ON_REQUEST.items() if key not in fields}
        if self._amateur and method == "contrastive-decoding":
            config["amateur"] = self._amateur
        decoding = resolve(settings, config, self._models.runs)
        return plan_decoding(self._networks, decoding, from_memory(prompts))
