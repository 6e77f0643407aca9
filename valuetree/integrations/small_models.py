"""The steering models by themselves, for a decoding loop that is not ours."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf

import torch
from torch import Tensor

from valuetree.decode.backends.runner import Runner
from valuetree.decode.candidates import RowRule, Shortlister
from valuetree.decode.critics.base import Critic
from valuetree.decode.proxy_kinds import AnyProxy, read_together
from valuetree.decode.tree import Prefix


@dataclass(frozen=True)
class SmallModels:
    """A critic, trained proxies or both, applied to another program's logits."""

    critic: Critic | None
    proxies: Sequence[AnyProxy]

    @cached_property
    def vocabulary(self) -> int:
        """They can read the tokens below this. A larger model may pad its output layer past it."""
        return min(cache.vocabulary for cache in self.caches)

    @cached_property
    def window(self) -> int:
        """The longest text that they can read."""
        return min(cache.window for cache in self.caches)

    @property
    def caches(self) -> list[Runner]:
        """Of all their networks."""
        models = filter(None, [self.critic, *self.proxies])
        return [cache for model in models for cache in model.caches.values()]

    @torch.inference_mode()
    def apply(self, prefixes: Sequence[Prefix], scores: Tensor, rules: Sequence[RowRule]) -> Tensor:
        """Steered scores [rows, vocabulary], with minus infinity outside the candidates."""
        read_together([(prefixes, None, self.proxies, self.critic)])
        logits = scores[:, : self.vocabulary].to(torch.float32, copy=True).contiguous()
        shortlister = Shortlister(rules, scores.device, self.proxies, self.critic)
        found = shortlister.of_logits(prefixes, logits)
        assert found.tokens is not None, "`guided` weighs a shortlist"
        steered = found.logits.to(scores.dtype)
        return torch.full_like(scores, -inf).scatter_reduce_(1, found.tokens, steered, "amax")
