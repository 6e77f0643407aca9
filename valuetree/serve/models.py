"""The model names that a server offers. All that they need is loaded before the first request."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

from valuetree.config.resolve import Decoding, resolve
from valuetree.config.runs import Runs
from valuetree.config.serve import ServeSettings
from valuetree.config.settings import GenerationSettings, ModelSettings
from valuetree.data.prompts import Prompt
from valuetree.decode.critics.base import Critic
from valuetree.decode.engine.jobs import GB, JobSettings, Roles
from valuetree.decode.methods.registry import METHODS
from valuetree.errors import ValuetreeError, suggest
from valuetree.load import Models
from valuetree.plan import plan_decoding
from valuetree.runtime.console import say
from valuetree.runtime.settings import show_settings
from valuetree.serve.schemas import ApiError

DEFAULT = "default"
UNSTEERED = "unsteered"


@dataclass(frozen=True)
class ServedModel:
    """What a model name stands for, before a request's own settings."""

    settings: JobSettings
    decoding: Decoding
    fingerprint: str
    """Of the weights and the method, so that a client can tell when they have changed."""

    @property
    def generation(self) -> GenerationSettings:
        """Its `max_new_tokens` is None unless a flag or a run has one."""
        return self.decoding.generation


class ServedModels:
    """The unsteered model, the configured method, and every other method that the models allow."""

    def __init__(self, settings: ServeSettings, decoding: Decoding) -> None:
        self.loaded = Models(settings.models)
        self.tokenization = self.loaded.tokenization
        self.policy = self.loaded.local_policy("policy")
        self._most_tokens = settings.limits.max_request_tokens
        self.critic = self._critic(is_named=bool(settings.models.critic))

        method = decoding.method
        general = {
            key: value for key, value in decoding.asked.items() if key not in method.options()
        }
        configured = self._steered(decoding.on(self.loaded.runs))
        show_settings(configured.decoding)
        plain = self._unsteered(general)
        own_name = str(settings.models.model or settings.models.checkpoint)
        self.by_name = {own_name: plain} | {UNSTEERED: plain, DEFAULT: configured}
        for name in METHODS:
            try:
                if name == settings.method:
                    self.by_name[name] = configured
                else:
                    self.by_name[name] = self._steered(
                        resolve({"method": name}, general, self.loaded.runs)
                    )
            except ValuetreeError as error:
                say(f"{name} is not offered: {error}", logging.DEBUG)
        self.by_name.setdefault(settings.method.rpartition(":")[2], configured)

        # On a GPU the default follows the free memory, so it is fixed now that all has loaded.
        self.kv_budget_gb = replace(plain.settings).budget / GB
        self._share_prompts(settings.prompt_cache_gb * GB)

    def find(self, name: str) -> ServedModel:
        """The one of this name."""
        if name not in self.by_name:
            hint = suggest(name[:100], self.by_name)
            message = f"no model is named {name[:100]}{hint}: choose from {', '.join(self.by_name)}"
            raise ApiError(message, "model", 404, "model_not_found")
        return self.by_name[name]

    def window(self, roles: Roles) -> int:
        """The longest text that all of these models can read, and that the server allows."""
        return min(self._most_tokens, *(cache.window for cache in roles.readers))

    def vocabulary(self, roles: Roles) -> int:
        """All of these models can read the token ids below this."""
        return min(cache.vocabulary for cache in roles.readers)

    def _critic(self, is_named: bool) -> Critic | None:
        """A run or an export may come without one."""
        try:
            return self.loaded.critic()
        except ValuetreeError:
            if is_named:
                raise
            return None

    def _steered(self, decoding: Decoding) -> ServedModel:
        """Planning one token loads what the method needs. Each request brings its own tasks."""
        least = {"chat": False, "max_new_tokens": 1, "ban_eos": False, "kl": False}
        trial = replace(
            decoding,
            generation=decoding.generation.model_copy(update=least),
            has_usual_length=False,
        )
        plan = plan_decoding(self.loaded, trial, [Prompt(".")], show=False)
        steering = decoding.method.model_dump(), decoding.strengths, decoding.mix
        return ServedModel(
            plan.settings,
            decoding,
            _digest(plan.fingerprints, steering, decoding.runs.models.instructions),
        )

    def _unsteered(self, general: Mapping[str, Any]) -> ServedModel:
        """It takes nothing from a proxy, a critic or their runs."""
        no_runs = Runs(ModelSettings())
        decoding = resolve(
            {"method": "sample", "proxy_strength": None, "dial": None}, general, no_runs
        )
        settings = JobSettings(
            decoding.method,
            Roles(self.policy),
            batch_size=decoding.generation.batch_size,
            kv_budget_gb=decoding.generation.kv_budget_gb,
        )
        return ServedModel(settings, decoding, _digest(self.loaded.fingerprint("policy")))

    def _share_prompts(self, most_bytes: float) -> None:
        roles = [model.settings.roles for model in self.by_name.values()]
        caches = {cache for each in roles for cache in each.caches.values()}
        positions = int(most_bytes / sum(cache.position_bytes for cache in caches))
        for cache in caches if positions else ():
            cache.remember_prompts(positions)


def _digest(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:16]
