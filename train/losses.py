"""PPO's arithmetic, as pure functions.

There are B episodes of at most T tokens, and a mask is 1 on real tokens.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def token_rewards(
    logprobs: Tensor, reference: Tensor, scores: Tensor, mask: Tensor, kl_coef: float
) -> Tensor:
    """[B, T]: the KL penalty on every token, plus the episode's score [B] on its last."""
    rewards = -kl_coef * (logprobs - reference) * mask
    last = mask.sum(1, keepdim=True).long() - 1
    return rewards.scatter_add(1, last, scores[:, None])


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Advantages [B, T]. `values` are those before each token; the value after the last is 0."""
    advantages = torch.zeros_like(rewards)
    next_value = running = torch.zeros_like(rewards[:, 0])
    for t in reversed(range(rewards.shape[1])):
        delta = rewards[:, t] + gamma * next_value - values[:, t]
        running = (delta + gamma * lam * running) * mask[:, t]
        advantages[:, t] = running
        next_value = values[:, t] * mask[:, t]
    return advantages


def returns(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """The critic's targets [B, T]. At lambda 1 the values cancel, leaving Monte Carlo returns."""
    return (gae(rewards, values, mask, gamma, lam) + values) * mask


def value_targets(returns: Tensor, scores: Tensor, mask: Tensor) -> Tensor:
    """[B, T + 1]: the returns, then the score, which search reads as the finished text's value."""
    lengths = mask.sum(1, keepdim=True).long()
    return F.pad(returns, (0, 1)).scatter(1, lengths, scores[:, None])


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """[B, T], with mean 0 and deviation 1 over the real tokens."""
    real = values[mask.bool()]
    return (values - real.mean()) / (real.std(correction=0) + 1e-8) * mask


class _Chosen(torch.autograd.Function):
    """Autograd's own way makes and reads three more tensors of the logits' size."""

    @staticmethod
    def forward(context: Any, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        logs = logits.log_softmax(1)
        logprobs = logs.gather(1, tokens[:, None])[:, 0]
        probabilities = logs.exp()
        entropy = -torch.dot(logs.flatten(), probabilities.flatten())
        context.save_for_backward(probabilities, tokens)
        context.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    def backward(context: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None]:
        probabilities, tokens = context.saved_tensors
        by_row = gradient[:, None]
        return probabilities.mul_(-by_row).scatter_add_(1, tokens[:, None], by_row), None


def logprobs_and_entropy(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's log-probability of its token, and the summed entropy, which has no gradient."""
    return _Chosen.apply(logits, tokens)


def clipped_policy_loss(
    logprobs: Tensor, old: Tensor, advantages: Tensor, clip_range: float
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether clipping took its gradient away."""
    ratio = (logprobs - old).exp()
    plain = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip_range, 1 + clip_range)
    return torch.maximum(plain, clipped), clipped > plain


def value_loss(values: Tensor, targets: Tensor) -> Tensor:
    """Half of each squared error."""
    return (values - targets).square() / 2


def goal_loss(values: Tensor, targets: Tensor) -> Tensor:
    """[N, parts]: `value_loss`, except that the first part is a logit, fitted by cross-entropy."""
    goal = F.binary_cross_entropy_with_logits(values[:, :1], targets[:, :1], reduction="none")
    return torch.cat([goal, value_loss(values[:, 1:], targets[:, 1:])], 1)


def explained_variance(values: Tensor, targets: Tensor) -> float:
    """1 for exact values, and 0 for a constant or where the targets do not vary."""
    variance = float(targets.var(correction=0))
    unexplained = float((targets - values).var(correction=0))
    return 1 - unexplained / variance if variance > 1e-12 else 0.0


def against_siblings(scores: Tensor, siblings: int) -> Tensor:
    """Each score [B] less the mean of the others of its prompt, which are next to it."""
    by_prompt = scores.view(-1, siblings)
    centred = by_prompt - by_prompt.mean(1, keepdim=True)
    return centred.flatten() * siblings / (siblings - 1)
