"""The model names that a server offers. All that they need is loaded before the first request."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from valuetree.config.resolve import Decoding, resolve
from valuetree.config.runs import Runs
from valuetree.config.serve import ServeSettings
from valuetree.config.settings import GenerationSettings, ModelSettings
from valuetree.data.prompts import Prompt
from valuetree.decode.critics.base import Critic
from valuetree.decode.jobs import GB, JobSettings, Roles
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
class Offer:
    """What a model name stands for, before a request's own settings."""

    settings: JobSettings
    decoding: Decoding

    @property
    def generation(self) -> GenerationSettings:
        """Its `max_new_tokens` is None unless a flag or a run has one."""
        return self.decoding.generation


class Catalog:
    """The unsteered model, the configured method, and every other method that the models allow."""

    def __init__(self, settings: ServeSettings, decoding: Decoding) -> None:
        self.models = Models(settings.models)
        self.tokenization = self.models.tokenization
        self.model = self.models.local_policy("policy")
        self._most_tokens = settings.limits.max_request_tokens
        self.critic = self._critic(is_named=bool(settings.models.critic))

        method = decoding.method
        general = {
            key: value for key, value in decoding.asked.items() if key not in method.options()
        }
        configured = self._offer(decoding.on(self.models.runs))
        show_settings(configured.decoding)
        plain = self._unsteered(general)
        own_name = str(settings.models.model or settings.models.checkpoint)
        self.offers = {own_name: plain} | {UNSTEERED: plain, DEFAULT: configured}
        for name in METHODS:
            try:
                if name == settings.method:
                    self.offers[name] = configured
                else:
                    self.offers[name] = self._offer(
                        resolve({"method": name}, general, self.models.runs)
                    )
            except ValuetreeError as error:
                say(f"{name} is not offered: {error}", logging.DEBUG)
        self.offers.setdefault(settings.method.rpartition(":")[2], configured)

        # On a GPU the default follows the free memory, so it is fixed now that all has loaded.
        self.kv_budget_gb = replace(plain.settings).budget / GB
        self._amateur = getattr(method, "amateur", None)
        self._share_prompts(settings.prompt_cache_gb * GB)

    def find(self, name: str) -> Offer:
        """The offer of this name."""
        if name not in self.offers:
            hint = suggest(name[:100], self.offers)
            message = f"no model is named {name[:100]}{hint}: choose from {', '.join(self.offers)}"
            raise ApiError(message, "model", 404, "model_not_found")
        return self.offers[name]

    def window(self, roles: Roles) -> int:
        """The longest text that all of these models can read, and that the server allows."""
        readers = filter(self.models.reads_ids, roles.caches)
        windows = [self.models.window(role, name=self._name_of(role)) for role in readers]
        return min(*windows, self._most_tokens)

    def vocabulary(self, roles: Roles) -> int:
        """All of these models can read the token ids below this."""
        policies = roles.caches.keys() - {"critic"}
        sizes = [self.models.vocabulary(role, self._name_of(role)) for role in policies]
        if roles.critic and roles.critic.vocabulary:
            sizes.append(roles.critic.vocabulary)
        return min(sizes)

    def _name_of(self, role: str) -> str | None:
        return self._amateur if role == "amateur" else None

    def _critic(self, is_named: bool) -> Critic | None:
        """A run or an export may come without one."""
        try:
            return self.models.critic()
        except ValuetreeError:
            if is_named:
                raise
            return None

    def _offer(self, decoding: Decoding) -> Offer:
        """Planning one token loads what the method needs. Each request brings its own tasks."""
        least = {"chat": False, "max_new_tokens": 1, "ban_eos": False, "kl": False}
        trial = replace(
            decoding,
            generation=decoding.generation.model_copy(update=least),
            has_usual_length=False,
        )
        return Offer(
            plan_decoding(self.models, trial, [Prompt(".")], show=False).settings, decoding
        )

    def _unsteered(self, general: Mapping[str, Any]) -> Offer:
        """It takes nothing from a proxy, a critic or their runs."""
        no_runs = Runs(ModelSettings())
        decoding = resolve({"method": "sample", "proxy_strength": None}, general, no_runs)
        settings = JobSettings(
            decoding.method,
            Roles(self.model),
            batch_size=decoding.generation.batch_size,
            kv_budget_gb=decoding.generation.kv_budget_gb,
        )
        return Offer(settings, decoding)

    def _share_prompts(self, most_bytes: float) -> None:
        roles = [offer.settings.roles for offer in self.offers.values()]
        caches = {cache for each in roles for cache in each.caches.values()}
        positions = int(most_bytes / sum(cache.position_bytes for cache in caches))
        for cache in caches if positions else ():
            cache.remember_prompts(positions)
