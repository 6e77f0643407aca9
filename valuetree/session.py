"""A set of models as the engine sees them, and the engine that lives as long as they do."""

import threading
from typing import Any

from valuetree.config.needs import no_token_head
from valuetree.decode.backends.choose import verified
from valuetree.decode.backends.runner import Runner
from valuetree.decode.critics.base import Critic
from valuetree.decode.critics.local import LocalCritic
from valuetree.decode.critics.retokenized import RetokenizedCritic, other_tokens
from valuetree.decode.logits_processor import Steering
from valuetree.decode.policies.base import Policy
from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.policies.proxy import Proxy, ProxyPolicy
from valuetree.decode.shared_engine import SharedEngine
from valuetree.errors import ValuetreeError
from valuetree.loader import ModelLoader
from valuetree.models.structure import digest, input_embeddings, text_config, window_of
from valuetree.models.tokenization import Tokenization
from valuetree.runtime.settings import MAX_TOKENS

_PROXY_ROLES = ("proxy", "proxy reference")


class Session:
    """Builds each policy and critic when a job first needs it. Threads may share it."""

    def __init__(self, loader: ModelLoader) -> None:
        self.loader = loader
        self.lock = threading.RLock()
        """To be held while anything may load."""
        self.warned_limits: set[int | None] = set()
        """The length limits that the user has been told cut off most answers."""
        self.release()

    def release(self) -> None:
        """Free the back ends' merged and packed weights. They are made again when needed."""
        self.engine = SharedEngine()
        self._runners: dict[tuple[str, str | None], Runner] = {}
        self._fingerprints: dict[tuple[str, str | None], str] = {}
        self._policies: dict[tuple[str, str | None, bool], LocalPolicy] = {}
        self._critic: Critic | None = None

    def policy(self, proxy_strength: float) -> Policy:
        """The model that decodes, under the proxy if there is one."""
        connection = self.loader.connection
        base: Policy = connection.policy if connection else self.local_policy("policy")
        if not self.loader.settings.proxy:
            return base
        proxy = Proxy(*map(self.local_policy, _PROXY_ROLES))
        return ProxyPolicy(base, proxy, proxy_strength)

    def local_policy(
        self, role: str, name: str | None = None, last_token_only: bool = False
    ) -> LocalPolicy:
        """The policy, reference, untrained model, proxy or amateur. Only an amateur has a name."""
        if role == "reference" and not self.loader.checkpoint:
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
        if self.loader.critic_tokenizer is None:
            return critic
        return RetokenizedCritic(critic, self.critic_tokenization())

    def critic_tokenization(self) -> Tokenization:
        """The tokenizer that the critic reads by, with the critic's own window."""
        tokenizer = self.loader.critic_tokenizer or self.loader.tokenizer
        return Tokenization(tokenizer, self.loader.critic.model)

    def critic_in_its_tokens(self) -> Critic:
        """Like `own_critic`, but it reads the ids of its own tokenizer, whatever the policy's."""
        if not self.loader.has_critic:
            raise ValuetreeError("this decoder has no critic: open a run, or pass critic=")
        run = self.loader.critic_checkpoint
        goal = run.critic_record.goal if run else None
        return LocalCritic(self._runner("critic").variant(), goal)

    def steering(self) -> Steering:
        """The critic and the proxy with caches of their own, for another program's loop."""
        roles = [*_PROXY_ROLES] if self.loader.settings.proxy else []
        own = [LocalPolicy(self._runner(role).variant(), role) for role in roles]
        critic = None
        if self.loader.has_critic or not own:
            critic = self.own_critic()
            roles.append("critic")
            self.require_token_head(critic)
        vocabulary = min(map(self.vocabulary, roles))
        return Steering(critic, Proxy(*own) if own else None, vocabulary, self.window(*roles))

    def require_token_head(self, critic: Critic) -> None:
        """Refuse a critic that cannot guide each token."""
        if isinstance(critic, RetokenizedCritic):
            raise other_tokens()
        if "token head" not in critic.abilities:
            raise no_token_head(self.loader.critic_checkpoint)

    def reads_ids(self, role: str) -> bool:
        """Whether a role's model is here, and reads the policy's tokens."""
        if role == "critic":
            return self.loader.critic_tokenizer is None
        return not (role == "policy" and self.loader.connection)

    def vocabulary(self, role: str, name: str | None = None) -> int:
        """How many token ids a role's model can read."""
        return len(input_embeddings(self._runner(role, name).model))

    def window(self, *roles: str, name: str | None = None) -> int:
        """The longest text that all of these roles' models can read."""
        configs = (self._runner(role, name).body.config for role in roles)
        return min(window_of(config) or MAX_TOKENS for config in configs)

    def fingerprint(self, role: str, name: str | None = None) -> str:
        """Of a role's weights."""
        if role == "policy" and self.loader.connection:
            return self.loader.connection.fingerprint
        if role == "token head":
            return digest(*filter(None, [self.loader.critic.token_head]))
        self._runner(role, name)
        return self._fingerprints[role, name]

    def _runner(self, role: str, name: str | None = None) -> Runner:
        if (role, name) not in self._runners:
            backend = self.loader.settings.backend
            if role == "critic":
                critic = self.loader.critic
                quiet = self._has_announced(critic.model)
                self._runners[role, name] = verified(critic.model, critic, backend, quiet)
                self._fingerprints[role, name] = digest(critic.model, critic.head)
            else:
                model = self._model(role, name)
                quiet = self._has_announced(model)
                self._runners[role, name] = verified(model, None, backend, quiet)
                self._fingerprints[role, name] = digest(model)
        return self._runners[role, name]

    def _has_announced(self, model: Any) -> bool:
        """An architecture's slower back end is mentioned once."""
        kinds = {text_config(runner.model).model_type for runner in self._runners.values()}
        return text_config(model).model_type in kinds

    def _model(self, role: str, name: str | None) -> Any:
        if role == "amateur":
            return self.loader.amateur(name)
        if role in _PROXY_ROLES:
            return self.loader.proxy[_PROXY_ROLES.index(role)]
        return self.loader.policy if role == "policy" else self.loader.reference
