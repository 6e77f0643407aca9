"""PPO (Schulman et al. 2017): rollout, score, advantages, update.

Tables have a row for each of B episodes, of at most T tokens. Two things depart from the textbook,
for search's sake: the score's scale is fixed once, and the finished text's value is trained too.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from typing_extensions import override

from valuetree.runtime.batching import logit_slices
from valuetree.runtime.transfers import upload
from valuetree.storage.manifest import CriticRecord
from valuetree.train import losses
from valuetree.train.rollouts import Episode
from valuetree.train.settings import PpoSettings
from valuetree.train.stages.base import Stage
from valuetree.train.stages.critic import update_critic
from valuetree.train.tables import Outputs, flatten, places

_POLICY_FIGURES = ("loss/policy", "clip_fraction", "entropy", "ratio")


class PpoStage(Stage):
    """Steps that train the policy and its critic together."""

    trains_policy = True
    settings: PpoSettings

    @override
    def update(self, step: int, episodes: Sequence[Episode]) -> dict[str, Any]:
        models = self.models
        mask = places(episodes).float()
        if models.placement.dtype == torch.float32:
            sampled = [torch.tensor(episode.logprobs) for episode in episodes]
            logprobs = pad_sequence(sampled, batch_first=True)
        else:  # The sampler's rounding would show up as KL.
            logprobs = models.policy.logprobs(episodes)
        reference = models.reference.logprobs(episodes)
        rewards, targets = self._rewards_and_targets(episodes, logprobs, reference, mask)

        # The critic goes first, since its pass also yields the values that advantages need.
        learnt = places(episodes, finished=True)
        critic_figures, values = update_critic(models, step, episodes, targets, learnt)

        values = values[:, :-1] * mask
        advantages = losses.gae(rewards, values, mask, self.settings.gamma, self.settings.lam)
        advantages = losses.whiten(advantages, mask)

        backward = partial(self.policy_backward, logprobs, advantages)
        figures, _ = models.optimizer.run_epochs(step, episodes, models.policy.network, backward)
        return {"kl": (logprobs - reference).sum(1).mean().item()} | critic_figures | figures

    def _rewards_and_targets(
        self, episodes: Sequence[Episode], logprobs: Tensor, reference: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The tokens' mixed rewards [B, T], and each head's targets [B, T + 1, parts].

        The last token gets each part's normalised score, and every token pays for its KL.
        """
        settings = self.settings
        scores = self.environment.scores(episodes)
        values = torch.zeros(*mask.shape, scores.shape[1])
        if settings.value_lam < 1:  # At 1 they cancel, which spares the critic a pass.
            values = self.models.critic.values(episodes)[:, :-1] * mask[..., None]
        rewards = torch.zeros_like(mask)
        targets = []
        for part, weight in enumerate(self.environment.scale.mix):
            # The first part carries the KL, at a price that its weight brings back to `kl_coef`.
            price = settings.kl_coef / weight if part == 0 else 0.0
            own = losses.token_rewards(logprobs, reference, scores[:, part], mask, price)
            returns = losses.returns(
                own, values[..., part], mask, settings.gamma, settings.value_lam
            )
            targets.append(losses.value_targets(returns, scores[:, part], mask))
            rewards += weight * own
        return rewards, torch.stack(targets, 2)

    def policy_backward(
        self,
        old_logprobs: Tensor,
        advantages: Tensor,
        batch: Sequence[Episode],
        minibatch: Sequence[Episode],
        epoch: int,
    ) -> Outputs:
        """Add a microbatch's part of the gradient of the minibatch's mean clipped loss."""
        policy = self.models.policy
        device = policy.network.device
        count = sum(len(episode.tokens) for episode in minibatch)
        old = upload(flatten(old_logprobs, batch), device)
        advantages = upload(flatten(advantages, batch), device)
        hidden, tokens = policy.states(batch)
        states = hidden.detach().requires_grad_()
        sums = torch.zeros(len(_POLICY_FIGURES), device=device)
        # The loss is a sum over tokens, so one slice's logits are dropped before the next are made.
        for part in logit_slices(len(tokens), device):
            logprobs, entropy = losses.logprobs_and_entropy(
                policy.logits(states[part]), tokens[part]
            )
            loss, clipped = losses.clipped_policy_loss(
                logprobs, old[part], advantages[part], self.settings.clip_range
            )
            (loss.sum() / count).backward()
            ratios = (logprobs - old[part]).exp()
            sums += torch.stack([loss.sum(), clipped.sum(), entropy, ratios.sum()]).detach()
        hidden.backward(states.grad)
        return list(zip(_POLICY_FIGURES, sums / count, strict=True))

    def critic_record(self) -> CriticRecord:
        """The discounted score, less the KL still to come."""
        changes = {"includes_kl": True, "gamma": self.settings.gamma}
        return super().critic_record().model_copy(update=changes)
