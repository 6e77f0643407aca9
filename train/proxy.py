"""Training a small policy as the proxy of a larger model, which is only sampled from.

The episodes come from the larger model under the proxy. Its 50 candidates for each token are kept,
so the steered distribution q can be recomputed from the small policy alone, and its KL from the
larger model is exact. An episode's advantage is its score less the mean of its siblings'.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from valuetree.decode import steering
from valuetree.decode.context import Search
from valuetree.decode.methods.base import Method
from valuetree.decode.queries import CANDIDATES, Rule
from valuetree.decode.requests import Steps
from valuetree.decode.tree import Node
from valuetree.storage.manifest import CriticRecord
from valuetree.train import losses
from valuetree.train.policy import TrainablePolicy
from valuetree.train.rollouts import Episode, Rollout, flatten, to_table, unflatten
from valuetree.train.settings import PpoSettings
from valuetree.train.stage import Sampling, Stage
from valuetree.train.trainer import Trainer

_ABSENT = -1e4  # The log-probability of a padding candidate. Minus infinity would give NaN.
_FIGURES = ("loss/policy", "clip_fraction")


class Shortlisted(Method):
    """Samples under the proxy, noting each token's candidates."""

    @override
    def decode(self, node: Node, search: Search) -> Steps[Node]:
        return search.extend(node, Rule(branching=CANDIDATES))


@dataclass(frozen=True)
class ProxyRollout(Rollout):
    """B episodes of at most T tokens, with each token's K candidates in tables [B, T, K]."""

    candidates: Tensor
    large_logprobs: Tensor
    """The larger model's, renormalised over the candidates."""
    logprobs: Tensor
    """Under the proxy, as the episodes were sampled."""
    chosen: Tensor
    """[B, T, 1]: which candidate was drawn."""
    reference_logits: Tensor


class ProxyStage(Stage[ProxyRollout]):
    """PPO's steps with `proxy_for`. They leave the critic to the critic steps."""

    trains_policy = True
    policy: TrainablePolicy

    def __init__(self, trainer: Trainer, settings: PpoSettings) -> None:
        policy = TrainablePolicy(trainer, settings.learning_rate)
        super().__init__(trainer, policy, range(1, settings.steps + 1), Sampling(1.0, CANDIDATES))
        self.settings = settings

    @override
    def rollout(self, step: int) -> ProxyRollout:
        episodes = self.trainer.sample(step, self.runner(), Shortlisted())
        shape = len(episodes), max(len(episode.tokens) for episode in episodes)
        candidates = torch.zeros(*shape, CANDIDATES, dtype=torch.long)
        large, steered = torch.full((2, *shape, CANDIDATES), _ABSENT)
        chosen = torch.zeros(*shape, 1, dtype=torch.long)
        for episode in episodes:
            tokens, own, logits = map(np.stack, zip(*episode.choices, strict=True))
            filled = episode.number, slice(len(tokens)), slice(tokens.shape[1])
            candidates[filled] = torch.from_numpy(tokens)
            large[filled] = torch.from_numpy(own).log_softmax(1).clamp(min=_ABSENT)
            steered[filled] = torch.from_numpy(logits).log_softmax(1).clamp(min=_ABSENT)
            is_drawn = tokens == np.array(episode.tokens)[:, None]
            chosen[filled[:2]] = torch.from_numpy(is_drawn.argmax(1, keepdims=True))
        reference = self._reference_logits(episodes, candidates)
        return ProxyRollout(episodes, candidates, large.log_softmax(2), steered, chosen, reference)

    @torch.no_grad()
    def _reference_logits(self, episodes: Sequence[Episode], candidates: Tensor) -> Tensor:
        reference = self.policy.reference
        rows: dict[int, Tensor] = {}
        for batch in self.trainer.placement.passes(reference, episodes):
            logits = self.policy.logits_of(reference, batch, flatten(candidates, batch))
            rows |= unflatten(logits, batch)
        return to_table(self.trainer.world.gather(rows))

    @override
    def update(self, step: int, rollout: ProxyRollout) -> dict[str, Any]:
        trainer = self.trainer
        episodes = rollout.episodes
        scores = trainer.scores(episodes) @ torch.tensor(trainer.scale.mix)
        advantages = losses.against_siblings(scores, self.settings.samples_per_prompt)
        backward = partial(
            self._backward, rollout, advantages[:, None].expand_as(rollout.chosen[..., 0])
        )
        figures = trainer.optimizer.run_epochs(step, episodes, backward, [self.policy.model])
        nats = flatten(losses.kl(rollout.logprobs, rollout.large_logprobs), episodes).sum()
        return trainer.describe(episodes) | {"kl": nats.item() / len(episodes)} | figures

    def _backward(
        self,
        rollout: ProxyRollout,
        advantages: Tensor,
        batch: Sequence[Episode],
        minibatch: Sequence[Episode],
        epoch: int,
    ) -> Mapping[str, float]:
        """Add a microbatch's part of the gradient of the clipped loss and the KL's price."""
        settings = self.settings

        def own(table: Tensor) -> Tensor:
            return flatten(table, batch).to(self.trainer.placement.device)

        logits = self.policy.logits_of(self.policy.model, batch, own(rollout.candidates))
        contrast = logits - own(rollout.reference_logits)
        large = own(rollout.large_logprobs)
        terms = steering.terms(contrast, settings.steering_strength)
        logprobs = steering.tilt(large, terms).log_softmax(1)
        chosen = own(rollout.chosen)
        new = logprobs.gather(1, chosen)[:, 0]
        old = own(rollout.logprobs).gather(1, chosen)[:, 0]
        loss, clipped = losses.clipped_policy_loss(new, old, own(advantages), settings.clip_range)
        loss = loss + settings.kl_coef * losses.kl(logprobs, large)
        count = sum(len(episode.tokens) for episode in minibatch)
        (loss.sum() / count).backward()
        sums = torch.stack([loss.sum(), clipped.sum()]).detach()
        return dict(zip(_FIGURES, (sums / count).tolist(), strict=True))

    @override
    def critic_record(self) -> CriticRecord:
        record = self._record(includes_kl=False, kl_coef=self.settings.kl_coef, gamma=1.0)
        earlier = self.trainer.inputs.critic_record
        if earlier is None:
            return record
        # The critic is still the one that this run started from.
        kept = {"target": earlier.target, "goal": earlier.goal, "includes_kl": earlier.includes_kl}
        return record.model_copy(update=kept | {"defaults": earlier.defaults | record.defaults})
