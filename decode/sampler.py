"""Choosing tokens from logits [rows, vocabulary], exactly, and without sorting them."""

from collections.abc import Callable
from math import inf, isqrt

import numpy as np
import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopPLogitsWarper, TypicalLogitsWarper

from valuetree.decode.queries import SamplingParams

_BLOCK = 64


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Like `torch.topk`. It searches only the k blocks with the best maxima, which hold them."""
    k = min(k, scores.shape[1])
    if 8 * k * _BLOCK > scores.shape[1]:
        return scores.topk(k)
    blocks = _per_block(scores, _BLOCK, torch.amax).topk(k).indices
    members, tokens = _members(scores, blocks, _BLOCK, -inf)
    best, places = members.topk(k)
    return best, tokens.gather(1, places)


def sample(logits: Tensor, seeds: np.ndarray, params: SamplingParams) -> Tensor:
    """A token a row, as after transformers' warpers. A row's draw depends on its seed alone."""
    logits = logits if params.temperature == 1 else logits / params.temperature
    shortlist = None
    if params.top_k:
        logits, shortlist = top_k(logits, params.top_k)
    warpers = []
    if params.top_p < 1:
        warpers.append(TopPLogitsWarper(params.top_p))
    if params.min_p:
        warpers.append(MinPLogitsWarper(params.min_p))
    if params.typical_p < 1:
        warpers.append(TypicalLogitsWarper(params.typical_p))
    # Top-p and typical-p sort every row, which on a CPU costs several times as much as the model.
    # So if one of them comes last, it is applied by rejection.
    sorts = bool(warpers) and not isinstance(warpers[-1], MinPLogitsWarper)
    last = warpers.pop() if sorts and logits.device.type == "cpu" else None
    for warper in warpers:
        logits = warper(None, logits)
    probabilities = logits.softmax(1)
    if last is None:
        chosen = _race(probabilities, seeds, 0)
    elif isinstance(last, TopPLogitsWarper):
        chosen = _from_nucleus(probabilities, None, params.top_p, seeds)
    else:
        logs = logits.log_softmax(1)
        entropy = -(logs * probabilities).nansum(1, keepdim=True)
        chosen = _from_nucleus(probabilities, -(logs + entropy).abs(), params.typical_p, seeds)
    return chosen if shortlist is None else shortlist.gather(1, chosen[:, None])[:, 0]


def _from_nucleus(
    probabilities: Tensor, merit: Tensor | None, mass: float, seeds: np.ndarray
) -> Tensor:
    """Draw among the tokens of highest merit (by default, probability) that hold `mass`.

    A token is inside if those above it hold less than `mass`. If it is not, all that are inside
    lie above it, so the next attempt is among those alone, and a few attempts settle every row.
    """
    chosen = torch.empty(len(seeds), dtype=torch.long)
    rows = np.arange(len(seeds))
    attempt = 0
    while len(rows):
        tokens = _race(probabilities, seeds[rows], attempt)
        chosen[rows] = tokens
        order = probabilities if merit is None else merit
        # A float mask: torch's CPU kernels for boolean ones are several times slower.
        above = torch.gt(order, order.gather(1, tokens[:, None]), out=torch.empty_like(order))
        probabilities = above.mul_(probabilities)
        outside = (probabilities.sum(1) >= mass).nonzero()[:, 0]
        probabilities = probabilities.index_select(0, outside)
        merit = None if merit is None else merit.index_select(0, outside)
        rows = rows[outside.numpy()]
        attempt += 1
    return chosen


def _race(weights: Tensor, seeds: np.ndarray, attempt: int) -> Tensor:
    """Draw in proportion to `weights` by an exponential race: among blocks, then within one.

    Inverting the cumulative sum would be simpler, but rounding shifts thousands of its tiny steps,
    and the token would then depend on the batch. A race changes only when its leaders nearly tie.
    """
    size = isqrt(weights.shape[1])
    masses = _per_block(weights, size, torch.sum)
    times = _exponentials(seeds, attempt, size + masses.shape[1])
    clocks = torch.from_numpy(times).to(weights.device)
    block = (masses / clocks[:, size:]).argmax(1, keepdim=True)
    members, tokens = _members(weights, block, size, 0)
    return tokens.gather(1, (members / clocks[:, :size]).argmax(1, keepdim=True))[:, 0]


def _exponentials(seeds: np.ndarray, attempt: int, count: int) -> np.ndarray:
    """[rows, count] from each row's SplitMix64 stream, indexed for all rows at once."""
    steps = np.arange(attempt * count + 1, (attempt + 1) * count + 1, dtype=np.uint64)
    bits = seeds[:, None] + steps * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    uniform = ((bits >> np.uint64(12)).astype(np.int64) + 0.5) / 2**52
    return -np.log(uniform).astype(np.float32)


def _per_block(scores: Tensor, size: int, reduce: Callable[..., Tensor]) -> Tensor:
    blocks = [reduce(scores.unfold(1, size, size), 2)]
    rest = scores.shape[1] % size
    if rest:
        blocks.append(reduce(scores[:, -rest:], 1, keepdim=True))
    return torch.cat(blocks, 1)


def _members(scores: Tensor, blocks: Tensor, size: int, fill: float) -> tuple[Tensor, Tensor]:
    """The scores and ids of the tokens in each row's blocks, with `fill` past the last one."""
    tokens = (blocks[:, :, None] * size + torch.arange(size, device=scores.device)).flatten(1)
    inside = tokens.clamp(max=scores.shape[1] - 1)
    return scores.gather(1, inside).masked_fill(tokens != inside, fill), inside
