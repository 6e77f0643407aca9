"""The weights and the reward of a decoding or a training, from a run, the hub, or memory."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from valuetree.config.needs import critic_run, proxy_run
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
)
from valuetree.models.structure import input_embeddings
from valuetree.models.tokenization import Tokenization
from valuetree.rewards.specs import load_reward, stored_terms
from valuetree.rewards.weighted_sum import Scale, WeightedSum
from valuetree.runtime.console import warn
from valuetree.runtime.devices import resolved
from valuetree.storage.checkpoints import Checkpoint, copy_model, open_checkpoint


class OtherTokenizerError(ValuetreeError):
    """A model cannot read the policy's token ids."""


class ModelLoader:
    """Loads each model when it is first needed, and apart from the others."""

    def __init__(
        self, settings: ModelSettings, bases: dict[Any, Any] | None = None, **given: Any
    ) -> None:
        """Loaders with one `bases` share frozen weights. `given` stand in for named models."""
        self.settings = resolved(settings)
        self.given = {name: value for name, value in given.items() if value is not None}
        name = settings.checkpoint_name
        self.checkpoint = open_checkpoint(name) if name else None
        self.manifest = self.checkpoint.manifest if self.checkpoint else None
        trained_so = bool(self.manifest and self.manifest.load_in_4bit)
        self.in_4bit = trained_so if settings.load_in_4bit is None else settings.load_in_4bit
        has_policy = bool(self.checkpoint and self.checkpoint.stored_policy)
        self.is_trained = has_policy and not settings.untrained
        """Whether the policy differs from the reference."""
        self._bases = {} if bases is None else bases
        self._policy_copy: TemporaryDirectory[str] | None = None

    def hold_checkpoints(self) -> None:
        """Take what will be needed from the runs now, since their training may prune them."""
        _ = self.connection  # It may need their tokenizers.
        with suppress(ValuetreeError):  # A method that needs a model will say what is wrong.
            if self.checkpoint:
                _ = self.tokenizer
                self._hold_policy(self.checkpoint)
        with suppress(ValuetreeError):
            if self.critic_checkpoint:
                _ = self.critic, self.critic_tokenizer
        if self.settings.proxy:
            _ = self.proxy

    def _hold_policy(self, checkpoint: Checkpoint) -> None:
        folder = checkpoint.stored_policy
        if folder is None or checkpoint.manifest.exported or self.settings.untrained:
            return
        if not (folder / "adapter_config.json").exists():
            _ = self.policy
            return
        self._policy_copy = TemporaryDirectory()  # An adapter is small, but its base need not be.
        copy_model(folder, Path(self._policy_copy.name))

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

    def _language_model(self, name: str, checkpoint: Checkpoint | None = None) -> Any:
        base = self._base_under(name, self.base_name if checkpoint else None)
        return self._base(name) if base is None else load_lm(name, self.settings, base)

    @property
    def reference_name(self) -> str:
        """What training started from, or would start from."""
        if self.checkpoint:
            return self.checkpoint.resolve(self.checkpoint.manifest.reference_model)
        revision = f"@{self.settings.revision}" if self.settings.revision else ""
        return absolute(str(self.settings.model)) + revision

    @property
    def base_name(self) -> str:
        """The whole model under the adapters."""
        if self.connection:
            return self.connection.name
        if self.checkpoint:
            return self.checkpoint.resolve(self.checkpoint.manifest.base_model)
        config = adapter_config(self.reference_name)
        return base_of(config) if config else self.reference_name

    @cached_property
    def connection(self) -> Connection | None:
        """The policy, if it runs on a server."""
        if not self.settings.server:
            return None
        proxy = self.proxy_checkpoint.tokenizer if self.proxy_checkpoint else self.settings.proxy
        guesses = dict.fromkeys(filter(None, [proxy, self._critic_tokenizer_name]))
        return connect(self.settings, self.given.get("tokenizer"), list(guesses))

    @property
    def gives_only_text(self) -> bool:
        """Whether the policy is on a server whose tokens are not known."""
        return bool(self.connection and "options" not in self.connection.policy.abilities)

    @cached_property
    def reference(self) -> Any:
        """The model that training started from. Without a checkpoint, that is the policy."""
        return self.given.get("model") or self._language_model(self.reference_name, self.checkpoint)

    @cached_property
    def policy(self) -> Any:
        """The language model that decodes or trains."""
        if not self.checkpoint or not self.is_trained:
            return self.reference
        name = self._policy_copy.name if self._policy_copy else self.checkpoint.policy
        return self._language_model(name, self.checkpoint)

    def amateur(self, name: str | None) -> Any:
        """Contrastive decoding's weak model, by its name or else the one in memory."""
        model = self._language_model(absolute(name)) if name else self.given["amateur"]
        self._check_tokenizer(absolute(name) if name else model.name_or_path, model, "amateur")
        return model

    def steered_model(self, name: str, device: str) -> Any:
        """A larger model, for the policy to be trained as its proxy."""
        own = ModelLoader(self.settings.for_another_model(model=name, device=device))
        own._check_tokenizer(self.reference_name, self.policy, "policy")
        return own.policy

    @cached_property
    def tokenizer(self) -> Any:
        """The policy's."""
        if self.connection:
            return self.tokenization.tokenizer
        name = self.checkpoint.tokenizer if self.checkpoint else self.reference_name
        return self.given.get("tokenizer") or load_tokenizer(name, self.settings)

    @cached_property
    def tokenization(self) -> Tokenization:
        """The tokenizer, with the policy's end tokens and window."""
        if "tokenization" in self.given:
            return self.given["tokenization"]
        if self.connection:
            if self.connection.tokenization is None:
                raise ValuetreeError("this needs the server's tokenizer: give --tokenizer ID")
            return self.connection.tokenization
        policy = self.policy  # Its error for a wrong name is the clearer one.
        return Tokenization(self.tokenizer, policy)

    @cached_property
    def reward(self) -> WeightedSum:
        """The one that was named, or else that of the run."""
        spec = self.given.get("reward") or self.settings.reward
        if not spec:
            run = self.checkpoint or self.proxy_checkpoint
            stored = (run.manifest.reward, run.manifest.reward_terms) if run else (None, None)
            spec = stored_terms(*stored)
        return load_reward(spec, self.settings)

    @cached_property
    def proxy_checkpoint(self) -> Checkpoint | None:
        """The proxy's, if it is a run of ours."""
        return proxy_run(self.settings)

    @cached_property
    def proxy(self) -> tuple[Any, Any]:
        """The proxy's trained model, and the one that its training started from."""
        run = self.proxy_checkpoint
        name = {"checkpoint": str(run.path)} if run else {"model": self.settings.proxy}
        own = ModelLoader(self.settings.for_another_model(**name), self._bases)
        if run is None and adapter_config(own.reference_name) is None:
            raise ValuetreeError(
                f"--proxy {self.settings.proxy} is neither a run nor a peft adapter, so what it "
                "was trained from is not known"
            )
        tokenizer = run.tokenizer if run else own.reference_name
        self._check_tokenizer(tokenizer, own.policy, "proxy")
        return own.policy, own.reference if run else own._base(own.base_name)

    @property
    def has_critic(self) -> bool:
        """Whether one was given, or comes with a run."""
        return bool("critic" in self.given or self.settings.critic or self.critic_checkpoint)

    @cached_property
    def critic_checkpoint(self) -> Checkpoint | None:
        """The critic's, if it is a run of ours."""
        if "critic" in self.given:
            return None
        return critic_run(self.settings, self.checkpoint, self.proxy_checkpoint)

    @cached_property
    def critic(self) -> CriticModel:
        """The critic's backbone and heads."""
        if "critic" in self.given:
            return critic_from(self.given["critic"])
        run = self.critic_checkpoint
        name = str(run.path / "critic") if run else absolute(str(self.settings.critic))
        base = self._base_under(name, run.critic_base if run else None)
        return load_critic(name, self.settings, base)

    @property
    def _critic_tokenizer_name(self) -> str | None:
        if self.critic_checkpoint:
            return self.critic_checkpoint.tokenizer
        return absolute(self.settings.critic) if self.settings.critic else None

    @cached_property
    def critic_tokenizer(self) -> Any | None:
        """The critic's own, if it cannot read the policy's tokens."""
        name = self._critic_tokenizer_name
        if self.gives_only_text:
            name = name or self.critic.model.name_or_path
            if not name:
                raise ValuetreeError(
                    "the critic must read this server's text with its own tokenizer: save the "
                    "two to a folder, and name that"
                )
            return load_tokenizer(name, self.settings)
        if name is None:  # One in memory is taken to share the policy's.
            return None
        try:
            self._check_tokenizer(name, self.critic.model, "critic")
        except OtherTokenizerError:
            return load_tokenizer(name, self.settings)
        return None

    def _check_tokenizer(self, name: str, model: Any, role: str) -> None:
        """It reads the policy's token ids, so they must mean the same to it."""
        ours = self.tokenizer.get_vocab()
        rows = len(input_embeddings(model))
        if rows < len(ours) and rows < self.tokenization.size:
            raise OtherTokenizerError(
                f"the {role} {name} has a smaller vocabulary than the policy: "
                "they must share a tokenizer"
            )
        try:
            theirs = load_tokenizer(name, self.settings).get_vocab() if name else ours
        except ValuetreeError:
            warn(f"the {role} {name} has no tokenizer, so it is taken to share the policy's")
            return
        shared = ((token, number) for token, number in ours.items() if number < len(theirs))
        if any(theirs.get(token) != number for token, number in shared):
            raise OtherTokenizerError(
                f"the {role} {name} has a different tokenizer from the policy: they must share one"
            )


def stored_scale(checkpoint: Checkpoint | None, reward: WeightedSum) -> Scale | None:
    """The reward's normalisation, if it is the reward that the checkpoint was trained on."""
    if checkpoint is None:
        return None
    manifest = checkpoint.manifest
    same_code = manifest.reward_signature in (None, reward.signature)
    same = same_code and reward.has_parts(manifest.reward_parts)
    return Scale(manifest.reward_parts) if same else None
