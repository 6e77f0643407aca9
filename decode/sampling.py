"""Filtering and drawing next tokens, as pure functions of tables [N rows, K candidates].

Each setting is a column [N, 1], so rows with other settings share a call. No row's result depends
on another row, and nothing here makes the host wait for the device.
"""

from collections.abc import Callable
from math import inf, isqrt
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from valuetree.models.cpu import ascending

_BLOCK = 64
# SplitMix64's constants, as signed numbers.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


class Filters(NamedTuple):
    """Those of transformers' warpers, in their order. One that no row uses is None."""

    temperature: Tensor | None = None
    top_k: Tensor | None = None
    top_p: Tensor | None = None
    min_p: Tensor | None = None
    typical_p: Tensor | None = None


def best(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Like `torch.topk`. It searches only the k blocks with the best maxima, which hold them."""
    k = min(k, scores.shape[1])
    if k == 1:  # Unlike topk, max breaks ties towards the lowest id, as greedy search does.
        return scores.max(1, keepdim=True)
    if 8 * k * _BLOCK > scores.shape[1]:
        return scores.topk(k)
    blocks = _per_block(scores, _BLOCK, torch.amax).topk(k).indices
    members, tokens = _members(scores, blocks, _BLOCK, -inf)
    top, places = members.topk(k)
    return top, tokens.gather(1, places)


def filtered(logits: Tensor, filters: Filters) -> Tensor:
    """The logits at the temperature, with minus infinity for each token that is never drawn."""
    if filters.temperature is not None:
        logits = logits / filters.temperature
    if filters.top_k is not None:
        last = logits.shape[1] - filters.top_k.clamp(max=logits.shape[1]).long()
        logits = logits.masked_fill(logits < ascending(logits).gather(1, last), -inf)
    if filters.top_p is not None:
        logits = logits.masked_fill(_outside_nucleus(logits, filters.top_p), -inf)
    if filters.min_p is not None:
        lowest = logits.amax(1, keepdim=True) + filters.min_p.log()
        logits = logits.masked_fill(logits < lowest, -inf)
    if filters.typical_p is not None:
        logits = logits.masked_fill(_atypical(logits, filters.typical_p), -inf)
    return logits


def _outside_nucleus(logits: Tensor, mass: Tensor) -> Tensor:
    negated = logits.softmax(1).neg_()
    torch.minimum(negated, -_negligible(logits, mass), out=negated)
    ordered = ascending(negated).neg_()
    return negated > -ordered.gather(1, _reaching(ordered, mass))


def _atypical(logits: Tensor, mass: Tensor) -> Tensor:
    """Tokens are taken by how near their surprise is to the entropy, until they hold `mass`."""
    logprobs = logits.log_softmax(1)
    entropy = -logprobs.exp().mul_(logprobs).nansum(1, keepdim=True)
    farthest = entropy.maximum(-_negligible(logits, mass).log() - entropy)
    gaps = logprobs.add_(entropy).clamp_(min=-farthest).float().view(torch.int32)
    # A gap's sign moves to its last bit, so that sorting the distances alone loses nothing.
    distances = (gaps & 0x7FFFFFFE).sub_(gaps >> 31)
    ordered = ascending(distances)
    probabilities = (
        (ordered << 31).bitwise_or_(ordered & -2).view(torch.float32).sub_(entropy).exp_()
    )
    return distances > ordered.gather(1, _reaching(probabilities, mass))


def _negligible(logits: Tensor, mass: Tensor) -> Tensor:
    """The tokens under this probability are never needed. Made equal, they sort much faster."""
    return (1 - mass) / logits.shape[1]


def _reaching(probabilities: Tensor, mass: Tensor) -> Tensor:
    """The column [N, 1] at which the probabilities so far reach the mass. 1 keeps every column.

    It finds the block first, since a running sum along a whole vocabulary is slow.
    """
    mass = mass.where(mass < 1, inf)
    masses = _per_block(probabilities, _BLOCK, torch.sum)
    ends = masses.cumsum(1)
    block = torch.searchsorted(ends, mass).clamp_(max=ends.shape[1] - 1)
    members, columns = _members(probabilities, block, _BLOCK, 0)
    within = torch.searchsorted(members.cumsum(1), mass - (ends - masses).gather(1, block))
    return columns.gather(1, within.clamp_(max=_BLOCK - 1))


def draw(logits: Tensor, tokens: Tensor | None, keys: Tensor) -> tuple[Tensor, Tensor]:
    """A token [N, 1] for each row, in proportion to exp(logit), and its log-probability.

    `tokens` names the columns, unless they are the whole vocabulary. `keys` is from `noise_keys`.
    The tokens run an exponential race, which rounding changes only where the leaders nearly tie.
    Inverting a cumulative sum would let it shift every token, and so let the batch matter.
    """
    probabilities = logits.softmax(1)
    if tokens is None:  # A race among blocks and then within one needs far less noise.
        size = isqrt(logits.shape[1])
        masses = _per_block(probabilities, size, torch.sum)
        names = torch.arange(-masses.shape[1], 0, device=logits.device)
        block = (masses / noise(keys, names)).argmax(1, keepdim=True)
        probabilities, tokens = _members(probabilities, block, size, 0)
    winner = (probabilities / noise(keys, tokens)).argmax(1, keepdim=True)
    return tokens.gather(1, winner), probabilities.gather(1, winner).log()


def noise_keys(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """[N, 1], on the host: a hash of each row's seed and position."""
    bits = seeds + positions * _STEP
    for shift, factor in _ROUNDS:
        bits = (bits ^ (bits >> shift)) * factor
    return bits[:, None]


def noise(keys: Tensor, tokens: Tensor) -> Tensor:
    """[N, K] exponential variables, each a hash of its row's key and its token."""
    bits = keys + tokens * _STEP
    for shift, factor in _ROUNDS:
        bits.bitwise_xor_(bits >> shift).mul_(factor)
    uniform = (bits >> 41).float().add_(2**22 + 0.5).mul_(2**-23)  # The 23 best bits.
    return uniform.log_().neg_()


def _per_block(scores: Tensor, size: int, reduce: Callable[..., Tensor]) -> Tensor:
    whole = reduce(scores.unfold(1, min(size, scores.shape[1]), size), 2)
    rest = max(scores.shape[1] - whole.shape[1] * size, 0)
    return torch.cat([whole, reduce(scores[:, -rest:], 1, keepdim=True)], 1) if rest else whole


def _members(scores: Tensor, blocks: Tensor, size: int, fill: float) -> tuple[Tensor, Tensor]:
    """The scores and ids of the tokens in each row's blocks, with `fill` past the last one."""
    tokens = (blocks[:, :, None] * size + torch.arange(size, device=scores.device)).flatten(1)
    inside = tokens.clamp(max=scores.shape[1] - 1)
    return scores.gather(1, inside).masked_fill(tokens != inside, fill), inside
