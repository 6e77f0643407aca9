"""Training a small policy as the proxy of a larger model, which is only sampled from.

The episodes come from the larger model under the proxy. Its 50 candidates for each token are kept,
so the steered distribution q can be recomputed from the small policy alone, and its KL from the
larger model is exact. An episode's advantage is its score less the mean of its siblings'.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from valuetree.decode import steering
from valuetree.decode.draw_rule import CANDIDATES
from valuetree.decode.kl import kl
from valuetree.runtime.transfers import upload
from valuetree.storage.manifest import CriticRecord
from valuetree.train import losses
from valuetree.train.rollouts import Episode
from valuetree.train.settings import PpoSettings
from valuetree.train.stages.base import Sampling, Stage
from valuetree.train.tables import Outputs, flatten, places


class ProxyStage(Stage):
    """PPO's steps with `proxy_for`. They leave the critic to the critic steps."""

    trains_policy = True
    keeps_choices = True
    settings: PpoSettings

    @property
    @override
    def sampling(self) -> Sampling:
        return Sampling(1.0, CANDIDATES)

    @override
    def update(self, step: int, episodes: Sequence[Episode]) -> dict[str, Any]:
        settings = self.settings
        policy = self.models.policy
        reference = self.models.reference
        device = policy.network.device
        scores = self.environment.scores(episodes) @ self.models.critic.mix
        by_episode = losses.against_siblings(scores, settings.samples_per_prompt)
        advantages = by_episode[:, None] * places(episodes)
        reference_logits = reference.network.table(
            episodes, lambda batch: reference.logits_of(batch, _choices(batch, device)[0])
        )

        def backward(batch: Sequence[Episode], minibatch: Sequence[Episode], epoch: int) -> Outputs:
            """Add a microbatch's part of the gradient of the clipped loss and the KL's price."""
            candidates, large, sampled = _choices(batch, device)
            untrained = upload(flatten(reference_logits, batch), device)
            contrast = policy.logits_of(batch, candidates) - untrained
            terms = steering.terms(contrast, settings.steering_strength)
            logprobs = steering.tilt(large, terms).log_softmax(1)

            tokens = upload([[token] for episode in batch for token in episode.tokens], device)
            drawn = (candidates == tokens).int().argmax(1, keepdim=True)
            new, old = (each.gather(1, drawn)[:, 0] for each in (logprobs, sampled))
            own = upload(flatten(advantages, batch), device)
            by_token, clipped = losses.clipped_policy_loss(new, old, own, settings.clip_range)
            count = sum(len(episode.tokens) for episode in minibatch)
            loss = (by_token + settings.kl_coef * kl(logprobs, large)).sum() / count
            loss.backward()
            return [("loss/policy", loss.detach()), ("clip_fraction", clipped.sum() / count)]

        figures, _ = self.models.optimizer.run_epochs(step, episodes, policy.network, backward)
        _, large, sampled = _choices(episodes, torch.device("cpu"))
        return {"kl": kl(sampled, large).sum().item() / len(episodes)} | figures

    @override
    def critic_record(self) -> CriticRecord:
        record = super().critic_record()
        earlier = self.models.inputs.critic_record
        if earlier is None:
            return record
        # The critic is still the one that this run started from.
        kept = {"target": earlier.target, "goal": earlier.goal, "includes_kl": earlier.includes_kl}
        return record.model_copy(update=kept | {"defaults": earlier.defaults | record.defaults})


def _choices(episodes: Sequence[Episode], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """[tokens, K]: the candidates, and their log-probabilities unsteered and as sampled."""
    columns = zip(*(choice for episode in episodes for choice in episode.choices), strict=True)
    candidates, large, sampled = (upload(np.stack(column), device) for column in columns)
    return candidates, large.log_softmax(1), sampled.log_softmax(1)
