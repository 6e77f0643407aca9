"""The models of a decoding or a training, from runs, the hub, a server or memory."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from valuetree.config.proxies import INSTRUCTION
from valuetree.config.runs import open_runs
from valuetree.config.settings import ModelSettings
from valuetree.connection import Connection, connect
from valuetree.errors import ValuetreeError
from valuetree.models.adapters import load_lm
from valuetree.models.critics import CriticModel, critic_from, load_critic
from valuetree.models.loading import (
    absolute,
    adapter_config,
    base_of,
    four_bit,
    load_model,
    load_tokenizer,
    refuse_unsupported,
)
from valuetree.models.shared_tokens import OtherTokenizerError, spare_tokens
from valuetree.models.structure import input_embeddings
from valuetree.models.tokenization import Tokenization
from valuetree.rewards.specs import load_reward
from valuetree.rewards.weighted_sum import WeightedSum
from valuetree.runtime.console import warn
from valuetree.runtime.devices import resolved
from valuetree.storage.exports import copy_model


class Models:
    """Loads each model when it is first needed, and apart from the others.

    The names that end in `_model` are weights, as transformers holds them.
    """

    def __init__(
        self, settings: ModelSettings, bases: dict[Any, Any] | None = None, **given: Any
    ) -> None:
        """Those with one `bases` share frozen weights. `given` stand in for named models."""
        self.settings = resolved(settings)
        self._given = {name: value for name, value in given.items() if value is not None}
        for role, model in self._given.items():
            if hasattr(model, "active_peft_config"):
                refuse_unsupported(model.active_peft_config, f"the {role}")
        self.runs = open_runs(self.settings, in_memory=self._given.keys())
        run = self.runs.policy
        trained_so = bool(run and run.manifest.load_in_4bit)
        self.in_4bit = trained_so if settings.load_in_4bit is None else settings.load_in_4bit
        self.is_trained = bool(run and run.stored_policy) and not settings.untrained
        """Whether the policy differs from the reference."""
        self.spare_tokens: dict[str, dict[int, str]] = {}
        """By role, the policy's added tokens that its model does not know."""
        self._bases = {} if bases is None else bases
        self._policy_copy: TemporaryDirectory[str] | None = None

    def hold_checkpoints(self) -> None:
        """Take what will be needed from the runs now, since their training may prune them."""
        _ = self.connection  # It may need their tokenizers.
        with suppress(ValuetreeError):  # A method that needs a model will say what is wrong.
            self._hold_policy()
        if self.runs.lead:
            _ = self.proxy_models
        for further in self.further.values():
            further.hold_checkpoints()
        with suppress(ValuetreeError):
            if self.runs.critic:
                _ = self.critic_model, self.critic_tokenizer

    def _hold_policy(self) -> None:
        run = self.runs.policy
        if run is None:
            return
        _ = self.tokenizer
        folder = run.stored_policy
        if folder is None or run.manifest.exported or self.settings.untrained:
            return
        if not (folder / "adapter_config.json").exists():
            _ = self.policy_model
            return
        self._policy_copy = TemporaryDirectory()  # An adapter is small, but its base need not be.
        copy_model(folder, Path(self._policy_copy.name))

    # Weights.

    def _base(self, name: str) -> Any:
        """Policy, critic and reference share one copy of the frozen weights."""
        key = name, self.settings.device, self.settings.dtype, self.in_4bit
        if key not in self._bases:
            options = four_bit(self.settings) if self.in_4bit else {}
            self._bases[key] = load_model(name, self.settings, **options)
        return self._bases[key]

    def _base_under(self, name: str, stored: str | None) -> Any | None:
        """`stored` is a checkpoint's name for it, which holds after the run has moved."""
        config = adapter_config(name)
        return None if config is None else self._base(stored or base_of(config))

    def _language_model(self, name: str, is_of_the_run: bool = False) -> Any:
        base = self._base_under(name, self.base_name if is_of_the_run else None)
        return self._base(name) if base is None else load_lm(name, self.settings, base)

    @property
    def reference_name(self) -> str:
        """What training started from, or would start from."""
        if run := self.runs.policy:
            return run.resolve(run.manifest.reference_model)
        revision = f"@{self.settings.revision}" if self.settings.revision else ""
        return absolute(str(self.settings.model)) + revision

    @property
    def base_name(self) -> str:
        """The whole model under the adapters."""
        if self.connection:
            return self.connection.name
        if run := self.runs.policy:
            return run.resolve(run.manifest.base_model)
        config = adapter_config(self.reference_name)
        return base_of(config) if config else self.reference_name

    @cached_property
    def reference_model(self) -> Any:
        """The model that training started from. Without a checkpoint, that is the policy."""
        in_memory = self._given.get("model")
        return in_memory or self._language_model(self.reference_name, bool(self.runs.policy))

    @cached_property
    def policy_model(self) -> Any:
        """The language model that decodes or trains."""
        if not self.runs.policy or not self.is_trained:
            return self.reference_model
        name = self._policy_copy.name if self._policy_copy else self.runs.policy.policy
        return self._language_model(name, is_of_the_run=True)

    @cached_property
    def critic_model(self) -> CriticModel:
        """The critic's backbone and heads."""
        if "critic" in self._given:
            return critic_from(self._given["critic"])
        run = self.runs.critic
        name = str(run.path / "critic") if run else absolute(str(self.settings.critic))
        base = self._base_under(name, run.critic_base if run else None)
        return load_critic(name, self.settings, base)

    @cached_property
    def proxy_models(self) -> tuple[Any, Any]:
        """The leading proxy's trained model, and the one that its training started from."""
        run = self.runs.proxy
        given = self.settings.proxies[str(self.runs.lead)]
        name = {"checkpoint": str(run.path)} if run else {"model": given}
        own = Models(self.settings.for_another_model(**name), self._bases)
        if run is None and adapter_config(own.reference_name) is None:
            raise ValuetreeError(
                f"--proxy {given} is neither a run nor a peft adapter, so what it was trained "
                f"from is not known; an instruction begins with {INSTRUCTION}"
            )
        self._share_tokens(run.tokenizer if run else own.reference_name, own.policy_model, "proxy")
        return own.policy_model, own.reference_model if run else own._base(own.base_name)

    @cached_property
    def further(self) -> dict[str, "Models"]:
        """The trained proxies after the first, each as the only one of this policy."""
        further = {}
        for name, run in list(self.runs.proxies.items())[1:]:
            proxy = str(run.path) if run else self.settings.proxies[name]
            shared = {"tokenizer": self.tokenizer, "tokenization": self.tokenization}
            settings = self.settings.for_another_model(proxy={name: proxy})
            further[name] = Models(settings, self._bases, **shared)
        return further

    def amateur_model(self, name: str | None) -> Any:
        """For contrastive decoding: the one of this name, or else the one in memory."""
        model = self._language_model(absolute(name)) if name else self._given["amateur"]
        self._share_tokens(absolute(name) if name else model.name_or_path, model, "amateur")
        return model

    def steered_model(self, name: str, device: str) -> Any:
        """A larger model, for the policy to be trained as its proxy."""
        own = Models(self.settings.for_another_model(model=name, device=device))
        own._share_tokens(self.reference_name, self.policy_model, "policy")
        return own.policy_model

    @cached_property
    def reward(self) -> WeightedSum:
        """The one that was given or named, or else that of the run."""
        return load_reward(self._given.get("reward") or self.runs.reward(), self.settings)

    @cached_property
    def connection(self) -> Connection | None:
        """The policy, if it runs on a server."""
        if not self.settings.server:
            return None
        lead = self.settings.proxies.get(str(self.runs.lead))
        proxy = self.runs.proxy.tokenizer if self.runs.proxy else lead
        guesses = dict.fromkeys(filter(None, [proxy, self._critic_tokenizer_name]))
        return connect(self.settings, self._given.get("tokenizer"), list(guesses))

    # Tokenizers.

    @property
    def gives_only_text(self) -> bool:
        """Whether the policy is on a server whose tokens are not known."""
        return bool(self.connection and "options" not in self.connection.policy.abilities)

    @cached_property
    def tokenizer(self) -> Any:
        """The policy's."""
        if self.connection:
            return self.tokenization.tokenizer
        name = self.runs.policy.tokenizer if self.runs.policy else self.reference_name
        return self._given.get("tokenizer") or load_tokenizer(name, self.settings)

    @cached_property
    def tokenization(self) -> Tokenization:
        """The tokenizer, with the policy's end tokens and window."""
        if "tokenization" in self._given:
            return self._given["tokenization"]
        if self.connection:
            if self.connection.tokenization is None:
                raise ValuetreeError("this needs the server's tokenizer: give --tokenizer ID")
            return self.connection.tokenization
        policy = self.policy_model  # Its error for a wrong name is the clearer one.
        return Tokenization(self.tokenizer, policy)

    @property
    def _critic_tokenizer_name(self) -> str | None:
        if self.runs.critic:
            return self.runs.critic.tokenizer
        return absolute(self.settings.critic) if self.settings.critic else None

    @cached_property
    def critic_tokenizer(self) -> Any | None:
        """The critic's own, if it cannot read the policy's tokens."""
        name = self._critic_tokenizer_name
        if self.gives_only_text:
            name = name or self.critic_model.model.name_or_path
            if not name:
                raise ValuetreeError(
                    "the critic must read this server's text with its own tokenizer: save the "
                    "two to a folder, and name that"
                )
            return load_tokenizer(name, self.settings)
        if name is None:  # One in memory is taken to share the policy's.
            return None
        try:
            self._share_tokens(name, self.critic_model.model, "critic")
        except OtherTokenizerError:
            return load_tokenizer(name, self.settings)
        return None

    def critic_tokenization(self) -> Tokenization:
        """The tokenizer that the critic reads by, with the critic's own window."""
        return Tokenization(self.critic_tokenizer or self.tokenizer, self.critic_model.model)

    def _share_tokens(self, name: str, model: Any, role: str) -> None:
        """It reads the policy's token ids, so those that texts use must mean the same to it."""
        who = f"the {role} {name}"
        ours = theirs = self.tokenizer
        try:
            theirs = load_tokenizer(name, self.settings) if name else ours
        except ValuetreeError:
            warn(f"{who} has no tokenizer, so it is taken to share the policy's")
        rows = len(input_embeddings(model))
        size = self.tokenization.size if rows < len(ours) else rows
        spare = spare_tokens(ours, theirs, rows, size, who)
        # A critic can read the text by its own tokenizer instead, so there any chat's tokens count.
        in_chats = str(ours.chat_template) if role == "critic" and not self.runs.lead else ""
        for token in spare.values():
            if token in (ours.bos_token, ours.eos_token) or token in in_chats:
                raise OtherTokenizerError(
                    f"{who} does not know the policy's token {token}: they must share a tokenizer"
                )
        self.spare_tokens[role] = spare
