"""Loaded models on their back ends, as the policies and the critics that an engine asks."""

import threading
from functools import cached_property
from typing import Any

from valuetree.config.resolve import Decoding
from valuetree.config.runs import has_token_head
from valuetree.decode.backends.choose import verified
from valuetree.decode.backends.runner import Runner
from valuetree.decode.critics.base import Critic
from valuetree.decode.critics.local import LocalCritic
from valuetree.decode.critics.retokenized import RetokenizedCritic, other_tokens
from valuetree.decode.engine.threads import SharedEngine
from valuetree.decode.methods.guided import Guided
from valuetree.decode.policies.base import Policy
from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.policies.proxy import ProxyPolicy
from valuetree.decode.proxy_kinds import AnyProxy, Instruction, Proxy
from valuetree.errors import ValuetreeError
from valuetree.integrations.small_models import SmallModels
from valuetree.load import Models
from valuetree.models.structure import digest, text_config

_PROXY_ROLES = ("proxy", "proxy reference")


class Networks:
    """Makes each when it is first needed. Threads may share it.

    The back ends' merged and packed weights, and the engine, live as long as this does.
    """

    def __init__(self, models: Models) -> None:
        self.models = models
        self.engine = SharedEngine()
        self.lock = threading.RLock()
        """To be held while anything may load."""
        self.warned_limits: set[int | None] = set()
        """The length limits that the user has been told cut off most answers."""
        self._runners: dict[tuple[str, str | None], Runner] = {}
        self._policies: dict[tuple[str, str | None, bool], LocalPolicy] = {}
        self._critic: Critic | None = None

    @cached_property
    def _further(self) -> dict[str, "Networks"]:
        return {name: Networks(models) for name, models in self.models.further.items()}

    def policy(self, decoding: Decoding) -> Policy:
        """The model that decodes, under those of its proxies that are not turned off."""
        connection = self.models.connection
        base: Policy = connection.policy if connection else self.local_policy("policy")
        proxies = self._proxies(isinstance(decoding.method, Guided))
        on = [name for name in proxies if name not in decoding.off]
        strengths = tuple(decoding.strengths[name] for name in on)
        return ProxyPolicy(base, tuple(proxies[name] for name in on), strengths) if on else base

    def _proxies(self, with_critics: bool, apart: bool = False) -> dict[str, AnyProxy]:
        """Those that are `apart` have caches of their own."""
        proxies: dict[str, AnyProxy] = {}
        for name in self.models.settings.proxies:
            if name in self.models.settings.instructions:
                proxies[name] = Instruction(name)
                continue
            own = self._further.get(name, self)
            trained, reference = (
                LocalPolicy(own._runner(role).variant(), role) if apart else own.local_policy(role)
                for role in _PROXY_ROLES
            )
            if own is self:
                proxies[name] = Proxy(trained, reference)
                continue
            run = own.models.runs.critic
            critic = None
            if with_critics and run and has_token_head(run):
                critic = own.own_critic() if apart else own.critic()
            proxies[name] = Proxy(trained, reference, name, critic)
            self.models.spare_tokens[f"{name} proxy"] = own.models.spare_tokens["proxy"]
        return proxies

    def local_policy(
        self, role: str, name: str | None = None, last_token_only: bool = False
    ) -> LocalPolicy:
        """The policy, reference, untrained model, proxy or amateur. Only an amateur has a name."""
        if role == "reference" and not self.models.runs.policy:
            role = "policy"
        key = role, name, last_token_only
        if key not in self._policies:
            runner = self._runner("reference" if role == "untrained" else role, name)
            self._policies[key] = LocalPolicy(runner.variant(None, last_token_only), role)
        return self._policies[key]

    def critic(self) -> Critic:
        """The engine's critic."""
        self._critic = self._critic or self.own_critic()
        return self._critic

    def own_critic(self) -> Critic:
        """The same weights with another cache, for work outside the engine."""
        critic = self.critic_in_its_tokens()
        if self.models.critic_tokenizer is None:
            return critic
        return RetokenizedCritic(critic, self.models.critic_tokenization())

    def critic_in_its_tokens(self) -> Critic:
        """Like `own_critic`, but it reads the ids of its own tokenizer, whatever the policy's."""
        runs = self.models.runs
        if not runs.has_critic:
            raise ValuetreeError("this decoder has no critic: open a run, or pass critic=")
        goal = runs.critic.manifest.critic.goal if runs.critic else None
        return LocalCritic(self._runner("critic").variant(), goal)

    def small_models(self) -> SmallModels:
        """The critic and the proxies with caches of their own, for another program's loop."""
        if self.models.settings.instructions:
            raise ValuetreeError(
                "a prompt: proxy has the large model read each text twice, which only valuetree's "
                "own loop can do: use Decoder.generate, or valuetree serve"
            )
        critic = None
        if self.models.runs.has_critic or not self.models.runs.lead:
            critic = self.own_critic()
            self.require_token_head(critic)
        return SmallModels(critic, list(self._proxies(with_critics=True, apart=True).values()))

    def require_token_head(self, critic: Critic) -> None:
        """Refuse a critic that cannot guide each token."""
        if isinstance(critic, RetokenizedCritic):
            raise other_tokens()
        if "token head" not in critic.abilities:
            raise self.models.runs.no_token_head()

    def fingerprint(self, role: str) -> str:
        """Of a role's weights."""
        if role == "policy" and self.models.connection:
            return self.models.connection.fingerprint
        if role == "token head":
            critics = [each for each in (self, *self._further.values()) if each._critic]
            return digest(*filter(None, (each.models.critic_model.token_head for each in critics)))
        return self._runner(role).fingerprint

    def _runner(self, role: str, name: str | None = None) -> Runner:
        if (role, name) not in self._runners:
            critic = self.models.critic_model if role == "critic" else None
            model = critic.model if critic else self._model_of(role, name)
            # An architecture's slower back end is mentioned once.
            seen = {text_config(each.model).model_type for each in self._runners.values()}
            quiet = text_config(model).model_type in seen
            settings = self.models.settings
            runner = verified(model, critic, settings.backend, quiet, settings.cuda_graphs)
            runner.fingerprint = digest(model, critic.head) if critic else digest(model)
            self._runners[role, name] = runner
        return self._runners[role, name]

    def _model_of(self, role: str, name: str | None) -> Any:
        if role == "amateur":
            return self.models.amateur_model(name)
        if role in _PROXY_ROLES:
            return self.models.proxy_models[_PROXY_ROLES.index(role)]
        return self.models.policy_model if role == "policy" else self.models.reference_model
