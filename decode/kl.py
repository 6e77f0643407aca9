"""How far a draw was from the untrained model, as pure functions of tables [N, K candidates]."""

from math import inf, log

from torch import Tensor


def kl(logprobs: Tensor, others: Tensor) -> Tensor:
    """KL(q, p) over the last dimension, from the log-probabilities of q and of p."""
    return (logprobs.exp() * (logprobs - others).where(logprobs > -inf, 0)).sum(-1)


def log_ratios(logprobs: Tensor, others: Tensor, drawn: Tensor) -> Tensor:
    """[N]: log q - log p of the candidate at which `drawn` is true.

    A server may draw a token that it does not list. That row has its expectation, the KL.
    """
    drawn = drawn & (logprobs > -inf)
    own = (logprobs - others).where(drawn, 0).sum(1)
    return own.where(drawn.any(1), kl(logprobs, others))


def choosing(among: int) -> float:
    """The most nats that choosing one of so many samples can add."""
    return log(among) - (among - 1) / among
