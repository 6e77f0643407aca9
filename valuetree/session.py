"""The models of a decoding or a training, loaded from a run, the hub, or memory."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from valuetree.config.settings import ModelSettings
from valuetree.decode.backends.choose import verified
from valuetree.decode.backends.runner import Runner
from valuetree.errors import ValuetreeError
from valuetree.models.adapters import load_lm
from valuetree.models.critics import CriticModel, critic_from, load_critic
from valuetree.models.loading import absolute, adapter_config, base_of, four_bit, load_model, load_tokenizer
from valuetree.models.structure import digest, text_config
from valuetree.models.tokenization import Tokenization
from valuetree.rewards.reward import without_folders
from valuetree.rewards.specs import load_reward, stored_reward
from valuetree.rewards.weighted_sum import Scale, WeightedSum
from valuetree.runtime.console import warn
from valuetree.runtime.devices import resolved
from valuetree.storage.checkpoints import Checkpoint, open_checkpoint
from valuetree.workflows.preflight import critic_run


class Session:
    """A policy, and whichever of a critic, a reference, an amateur and a reward the methods turn out to need.

    `given` holds objects already in memory, under the names of the settings that they stand in for.
    """

    def __init__(self, source: ModelSettings, bases: dict[Any, Any] | None = None, **given: Any) -> None:
        self.source, self.given = resolved(source), {name: value for name, value in given.items() if value is not None}
        self.checkpoint = open_checkpoint(source.checkpoint_name) if source.checkpoint_name else None
        self.manifest = self.checkpoint.manifest if self.checkpoint else None
        trained_so = bool(self.manifest and self.manifest.load_in_4bit)
        self.in_4bit = trained_so if source.load_in_4bit is None else source.load_in_4bit
        self._bases = {} if bases is None else bases
        self._backends: dict[Any, tuple[Runner, str]] = {}

    def read_checkpoints(self) -> None:
        """Load now what would be loaded when needed: by then, a job that is writing to the run may have pruned it."""
        for role in ("tokenization", "critic") if self.checkpoint or self.source.critic else ():
            with suppress(ValuetreeError):  # A method that needs it will say what is wrong.
                getattr(self, role)

    def release(self) -> None:
        """Free the back ends' merged and packed weights. They are made again when needed."""
        self._backends.clear()

    def _base(self, name: str) -> Any:
        """Policy, critic and reference share one copy of the frozen weights."""
        key = name, self.source.device, self.source.dtype, self.in_4bit
        if key not in self._bases:
            self._bases[key] = load_model(name, self.source, **four_bit(self.source) if self.in_4bit else {})
        return self._bases[key]

    def _base_under(self, name: str, stored: str | None) -> Any | None:
        """`stored` is a checkpoint's name for it, which holds after the run has moved."""
        config = adapter_config(name)
        return None if config is None else self._base(stored or base_of(config))

    def _language_model(self, name: str, checkpoint: Checkpoint | None = None) -> Any:
        base = self._base_under(name, self.base_name if checkpoint else None)
        return self._base(name) if base is None else load_lm(name, self.source, base)

    @property
    def reference_name(self) -> str:
        """What training started from, or would start from."""
        if self.checkpoint:
            return self.checkpoint.resolve(self.checkpoint.manifest.reference_model)
        return absolute(str(self.source.model)) + (f"@{self.source.revision}" if self.source.revision else "")

    @property
    def base_name(self) -> str:
        """The whole model under the adapters."""
        if self.checkpoint:
            return self.checkpoint.resolve(self.checkpoint.manifest.base_model)
        config = adapter_config(self.reference_name)
        return base_of(config) if config else self.reference_name

    @cached_property
    def reference(self) -> Any:
        return self.given.get("model") or self._language_model(self.reference_name, self.checkpoint)

    @cached_property
    def policy(self) -> Any:
        if self.checkpoint and not self.source.untrained:
            return self._language_model(self.checkpoint.policy, self.checkpoint)
        return self.reference

    def _amateur(self, name: str | None) -> Any:
        model = self._language_model(absolute(name)) if name else self.given["amateur"]
        self._check_tokenizer(absolute(name) if name else model.name_or_path, model, "amateur")
        return model

    @cached_property
    def tokenization(self) -> Tokenization:
        name = self.checkpoint.tokenizer if self.checkpoint else self.reference_name
        policy = self.policy
        return Tokenization(self.given.get("tokenizer") or load_tokenizer(name, self.source), policy)

    @property
    def reward_spec(self) -> Any:
        return self.given.get("reward") or self.source.reward

    @cached_property
    def reward(self) -> WeightedSum:
        return load_reward(
            self.reward_spec or stored_reward(self.manifest.reward if self.manifest else None), self.source
        )

    @property
    def has_critic(self) -> bool:
        return bool("critic" in self.given or self.source.critic or self.checkpoint)

    @cached_property
    def critic_checkpoint(self) -> Checkpoint | None:
        return None if "critic" in self.given else critic_run(self.source, self.checkpoint)

    @cached_property
    def critic(self) -> CriticModel:
        if "critic" in self.given:
            return critic_from(self.given["critic"])
        run = self.critic_checkpoint
        name = str(run.path / "critic") if run else absolute(str(self.source.critic))
        critic = load_critic(name, self.source, self._base_under(name, run.critic_base if run else None))
        self._check_tokenizer(run.tokenizer if run else name, critic.model, "critic")
        return critic

    def _check_tokenizer(self, name: str, model: Any, role: str) -> None:
        """It reads the policy's token ids, so they must mean the same to it. Extra ones do no harm."""
        ours = self.tokenization.tokenizer.get_vocab()
        if model.get_input_embeddings().weight.shape[0] < min(
            len(ours), self.policy.get_input_embeddings().weight.shape[0]
        ):
            raise ValuetreeError(
                f"the {role} {name} has a smaller vocabulary than the policy: they must share a tokenizer"
            )
        try:
            theirs = load_tokenizer(name, self.source).get_vocab() if name else ours
        except ValuetreeError:
            warn(f"the {role} {name} has no tokenizer, so it is taken to share the policy's")
            return
        if any(theirs.get(token) != number for token, number in ours.items() if number < len(theirs)):
            raise ValuetreeError(f"the {role} {name} has a different tokenizer from the policy: they must share one")

    def backend(self, role: str, amateur: str | None = None) -> tuple[Runner, str]:
        """The role's back end, and a fingerprint of its weights."""
        if (role, amateur) not in self._backends:
            if role == "critic":
                same_kind = text_config(self.critic.model).model_type == text_config(self.policy).model_type
                runner = verified(self.critic.model, self.critic, self.source.backend, quiet=same_kind)
                made = runner, digest(self.critic.model, self.critic.head)
            else:
                model = self._amateur(amateur) if role == "amateur" else getattr(self, role)
                made = verified(model, None, self.source.backend, quiet=role == "reference"), digest(model)
            self._backends[role, amateur] = made
        return self._backends[role, amateur]


def stored_scale(checkpoint: Checkpoint | None, reward: WeightedSum) -> Scale | None:
    """The reward's normalisation, if it is the reward that the checkpoint was trained on."""
    if checkpoint is None:
        return None
    manifest = checkpoint.manifest
    if manifest.reward_signature is None:  # Format 1 knows a reward by its name alone.
        same = manifest.reward == reward.name
    else:
        same = (without_folders(manifest.reward), manifest.reward_signature) == (
            without_folders(reward.name),
            reward.signature,
        )
    return Scale(manifest.reward_parts) if same else None
