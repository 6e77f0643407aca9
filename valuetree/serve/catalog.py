"""The model names that a server offers. All that they need is loaded before the first request."""

import logging
from dataclasses import dataclass, replace

from valuetree import defaults
from valuetree.config.serve import ServeSettings
from valuetree.config.settings import GenerationSettings
from valuetree.data.prompts import Prompt
from valuetree.decode.critics.base import Critic
from valuetree.decode.jobs import GB, JobSettings, Roles
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.registry import METHODS
from valuetree.decode.methods.sample import Sample
from valuetree.errors import ValuetreeError, suggest
from valuetree.loader import ModelLoader
from valuetree.plan import plan_decoding
from valuetree.runtime.console import say
from valuetree.serve.schemas import ApiError
from valuetree.session import Session

DEFAULT = "default"
UNSTEERED = "unsteered"


@dataclass(frozen=True)
class Offer:
    """What a model name stands for, before a request's own settings."""

    settings: JobSettings
    generation: GenerationSettings
    """Its `max_new_tokens` is None unless a flag or a run has one."""
    has_proxy: bool = False


class Catalog:
    """The unsteered model, the configured method, and every other method that the models allow."""

    def __init__(self, settings: ServeSettings, method: Method) -> None:
        self.session = Session(ModelLoader(settings.models))
        self.loader = self.session.loader
        self.tokenization = self.loader.tokenization
        self.model = self.session.local_policy("policy")
        self._asked = settings.generation
        self._most_tokens = settings.limits.max_request_tokens
        self.critic = self._critic(is_named=bool(settings.models.critic))

        configured = self._offer(method)
        plain = self._unsteered()
        own_name = str(settings.models.model or settings.models.checkpoint)
        self.offers = {own_name: plain} | {UNSTEERED: plain, DEFAULT: configured}
        for name, kind in METHODS.items():
            try:
                self.offers[name] = configured if name == settings.method else self._offer(kind())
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
        readers = filter(self.session.reads_ids, roles.caches)
        windows = [self.session.window(role, name=self._name_of(role)) for role in readers]
        return min(*windows, self._most_tokens)

    def vocabulary(self, roles: Roles) -> int:
        """All of these models can read the token ids below this."""
        policies = roles.caches.keys() - {"critic"}
        sizes = [self.session.vocabulary(role, self._name_of(role)) for role in policies]
        if roles.critic and roles.critic.vocabulary:
            sizes.append(roles.critic.vocabulary)
        return min(sizes)

    def _name_of(self, role: str) -> str | None:
        return self._amateur if role == "amateur" else None

    def _critic(self, is_named: bool) -> Critic | None:
        """A run or an export may come without one."""
        try:
            return self.session.critic()
        except ValuetreeError:
            if is_named:
                raise
            return None

    def _offer(self, method: Method) -> Offer:
        generation = defaults.generation_defaults(self._asked, self.loader)
        least = {"chat": False, "max_new_tokens": 1, "ban_eos": False, "kl": False}
        plan = plan_decoding(
            self.session, [Prompt(".")], method, self._asked.model_copy(update=least)
        )
        has_run = self.loader.checkpoint or self.loader.proxy_checkpoint
        if not has_run and not self.loader.critic_checkpoint:
            length = {"max_new_tokens": self._asked.max_new_tokens}
            generation = generation.model_copy(update=length)
        return Offer(plan.settings, generation, has_proxy=bool(self.loader.settings.proxy))

    def _unsteered(self) -> Offer:
        """It takes nothing from a proxy, a critic or their runs."""
        settings = JobSettings(
            Sample(),
            Roles(self.model),
            batch_size=self._asked.batch_size,
            kv_budget_gb=self._asked.kv_budget_gb,
        )
        return Offer(settings, self._asked)

    def _share_prompts(self, most_bytes: float) -> None:
        roles = [offer.settings.roles for offer in self.offers.values()]
        caches = {cache for each in roles for cache in each.caches.values()}
        positions = int(most_bytes / sum(cache.position_bytes for cache in caches))
        for cache in caches if positions else ():
            cache.remember_prompts(positions)
