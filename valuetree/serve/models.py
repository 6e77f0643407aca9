"""The model names that a server offers. All that they need is loaded before the first request."""

import logging
import time
from dataclasses import replace
from hashlib import sha256
from typing import NamedTuple

from valuetree.config.resolve import Decoding, resolve
from valuetree.config.serve import ServeSettings
from valuetree.data.prompts import Prompt
from valuetree.decode.critics.base import Critic
from valuetree.decode.engine.jobs import GB, JobSettings, Roles
from valuetree.decode.methods.registry import METHODS
from valuetree.errors import ValuetreeError
from valuetree.load import Models
from valuetree.networks import Networks
from valuetree.plan import plan_decoding
from valuetree.runtime.console import say
from valuetree.runtime.settings import show_settings
from valuetree.serve.grammars import JsonGrammars
from valuetree.serve.schemas import ApiError, Json
from valuetree.serve.spelling import Spelling
from valuetree.side_by_side import sampling_of

DEFAULT = "default"
UNSTEERED = "unsteered"


class ServedModel(NamedTuple):
    """What a model name stands for, before a request's own settings."""

    settings: JobSettings
    decoding: Decoding
    fingerprint: str
    """Of the weights and the method, so that a client can tell when they have changed."""
    is_steered: bool = True


class ServedModels:
    """The configured method, the untrained model, and every other method that the models allow."""

    def __init__(self, settings: ServeSettings, decoding: Decoding) -> None:
        self.loaded = loaded = Models(settings.models)
        self.networks = Networks(loaded)
        self.tokenization = loaded.tokenization
        self.spelling = Spelling(loaded.tokenization, loaded.policy_model.config)
        self.vocabulary = self.networks.local_policy("policy").caches["policy"].vocabulary
        self.grammars = JsonGrammars(loaded.tokenizer, self.vocabulary)
        self._most_tokens = settings.limits.max_request_tokens
        self._started = int(time.time())
        try:
            self.critic: Critic | None = self.networks.critic()
        except ValuetreeError:  # A run or an export may come without one.
            if settings.models.critic:
                raise
            self.critic = None

        configured = self._steered(decoding.on(loaded.runs))
        show_settings(configured.decoding)
        own = decoding.method.options()
        general = {key: value for key, value in decoding.asked.items() if key not in own}
        sampling = {"method": "sample"} | sampling_of(decoding.method)
        plain = resolve(sampling, general, loaded.runs)
        unsteered = self._plain("untrained" if loaded.is_trained else "policy", plain)
        self._own_name = str(settings.models.model or settings.models.checkpoint)
        self._policy = self._plain("policy", plain)._replace(fingerprint=configured.fingerprint)
        self.by_name = {self._own_name: configured} | {DEFAULT: configured, UNSTEERED: unsteered}
        self._reasons: dict[str, str] = {}
        self.by_name.setdefault(settings.method.rpartition(":")[2], configured)
        for name in [name for name in METHODS if name not in self.by_name]:
            try:
                self.by_name[name] = self._steered(resolve({"method": name}, general, loaded.runs))
            except ValuetreeError as error:
                self._reasons[name] = f"{name} is not offered: {error}"
                say(self._reasons[name], logging.DEBUG)

        # On a GPU the default follows the free memory, so it is fixed now that all has loaded.
        self.kv_budget_gb = replace(unsteered.settings).budget / GB
        roles = [model.settings.roles for model in self.by_name.values()]
        self.caches = {name: cache for each in roles for name, cache in each.caches.items()}
        caches = set(self.caches.values())
        positions = int(settings.prompt_cache_gb * GB / sum(each.position_bytes for each in caches))
        for cache in caches if positions else ():
            cache.remember_prompts(positions)

    def find(self, name: str | None, with_defaults: bool = True) -> tuple[str, ServedModel]:
        """The name that answers, and its model. An app may know the default by any name."""
        if name in self._reasons:
            raise ApiError(self._reasons[name], "model", 404, "model_not_found")
        name = name if name is not None and name in self.by_name else DEFAULT
        is_bare = name in (DEFAULT, self._own_name) and not with_defaults
        return name, self._policy if is_bare else self.by_name[name]

    def card(self, name: str) -> Json:
        """What /v1/models says of a name."""
        _, model = self.find(name)
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "valuetree",
            "max_model_len": self.window(model.settings.roles),
            "system_fingerprint": model.fingerprint,
            "dials": model.decoding.dials if model.is_steered else {},
            "chat": bool(self.loaded.tokenizer.chat_template),
        }

    def window(self, roles: Roles) -> int:
        """The longest text that all of these models can read, and that the server allows."""
        return min(self._most_tokens, *(cache.window for cache in roles.readers))

    def _steered(self, decoding: Decoding) -> ServedModel:
        """Planning one token loads what the method needs. Each request brings its own tasks."""
        least = {"chat": False, "max_new_tokens": 1, "ban_eos": False, "kl": True}
        trial = replace(decoding, generation=decoding.generation.model_copy(update=least))
        plan = plan_decoding(self.networks, trial, [Prompt(".")], show=False)
        instructions = self.loaded.settings.instructions
        steering = decoding.method.model_dump(), decoding.strengths, decoding.mix, instructions
        return ServedModel(plan.settings, decoding, _digest(plan.fingerprints, steering))

    def _plain(self, role: str, decoding: Decoding) -> ServedModel:
        """Samples of one model, with no proxy and no critic."""
        policy = self.networks.local_policy(role)
        settings = JobSettings(
            decoding.method,
            Roles(policy),
            batch_size=decoding.generation.batch_size,
            kv_budget_gb=decoding.generation.kv_budget_gb,
        )
        return ServedModel(settings, decoding, _digest(policy.caches[role].fingerprint), False)


def _digest(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:16]
