"""The steering models by themselves, for a decoding loop that is not ours."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from valuetree.decode.caches import Cache
from valuetree.decode.candidates import RowRule, Shortlister
from valuetree.decode.critics.base import Critic
from valuetree.decode.policies.base import Proxy
from valuetree.decode.tree import Prefix


@dataclass(frozen=True)
class SmallModels:
    """A critic, a proxy or both, applied to another program's logits."""

    critic: Critic | None
    proxy: Proxy | None
    vocabulary: int
    """They can read the tokens below this. A larger model may pad its output layer past it."""
    window: int

    @property
    def caches(self) -> list[Cache]:
        """Of all their networks."""
        models = filter(None, [self.critic, *(self.proxy or ())])
        return [cache for model in models for cache in model.caches.values()]

    @torch.inference_mode()
    def apply(self, prefixes: Sequence[Prefix], scores: Tensor, rules: Sequence[RowRule]) -> Tensor:
        """Steered scores [rows, vocabulary], with minus infinity outside the candidates."""
        for cache in self.caches:
            cache.run(prefixes)
        logits = scores[:, : self.vocabulary].to(torch.float32, copy=True).contiguous()
        shortlister = Shortlister(rules, scores.device, self.proxy, self.critic)
        found = shortlister.of_logits(prefixes, logits)
        assert found.tokens is not None, "`guided` weighs a shortlist"
        steered = found.logits.to(scores.dtype)
        return torch.full_like(scores, -inf).scatter_reduce_(1, found.tokens, steered, "amax")
