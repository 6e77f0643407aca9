"""PPO's arithmetic, as pure functions. B episodes of at most T tokens; a mask is 1 on real tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def token_rewards(logprobs: Tensor, reference: Tensor, scores: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """[B, T]: the KL penalty on every token, plus the episode's score [B] on its last."""
    rewards = -kl_coef * (logprobs - reference) * mask
    return rewards.scatter_add(1, mask.sum(1, keepdim=True).long() - 1, scores[:, None])


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Advantages [B, T]. `values` are those before each token, and the value after the last is 0."""
    advantages = torch.zeros_like(rewards)
    next_value = running = torch.zeros_like(rewards[:, 0])
    for t in reversed(range(rewards.shape[1])):
        delta = rewards[:, t] + gamma * next_value - values[:, t]
        running = advantages[:, t] = (delta + gamma * lam * running) * mask[:, t]
        next_value = values[:, t] * mask[:, t]
    return advantages


def returns(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """The critic's targets [B, T]. At lambda 1 the values cancel, and these are Monte Carlo returns."""
    return (gae(rewards, values, mask, gamma, lam) + values) * mask


def value_targets(returns: Tensor, scores: Tensor, mask: Tensor) -> Tensor:
    """[B, T + 1]: the returns, then the score as the finished text's value, which search and best-of-n ask for."""
    return F.pad(returns, (0, 1)).scatter(1, mask.sum(1, keepdim=True).long(), scores[:, None])


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    real = values[mask.bool()]
    return (values - real.mean()) / (real.std(correction=0) + 1e-8) * mask


class _Chosen(torch.autograd.Function):
    """Autograd's own way makes and reads three more tensors of the logits' size."""

    @staticmethod
    def forward(context: Any, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        logs = logits.log_softmax(1)
        logprobs, probabilities = logs.gather(1, tokens[:, None])[:, 0], logs.exp()
        entropy = -torch.dot(logs.flatten(), probabilities.flatten())
        context.save_for_backward(probabilities, tokens)
        context.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    def backward(context: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None]:
        probabilities, tokens = context.saved_tensors
        return probabilities.mul_(-gradient[:, None]).scatter_add_(1, tokens[:, None], gradient[:, None]), None


def logprobs_and_entropy(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's log-probability of its token, and the rows' summed entropy, which has no gradient."""
    return _Chosen.apply(logits, tokens)


def clipped_policy_loss(logprobs: Tensor, old: Tensor, advantages: Tensor, clip_range: float) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether clipping took its gradient away."""
    ratio = (logprobs - old).exp()
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip_range, 1 + clip_range)
    return torch.maximum(plain, clipped), clipped > plain


def value_loss(values: Tensor, targets: Tensor) -> Tensor:
    return (values - targets).square() / 2


def explained_variance(values: Tensor, targets: Tensor) -> float:
    variance = float(targets.var(correction=0))
    return 1 - float((targets - values).var(correction=0)) / variance if variance > 1e-12 else 0.0
