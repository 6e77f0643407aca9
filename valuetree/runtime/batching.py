"""Cutting work into batches."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor


class Sizes(NamedTuple):
    """The batch sizes that depend on the device."""

    enough_tokens: int
    """A batch of texts this large keeps the device busy."""
    most_tokens: int
    """Beyond this, a batch of texts is no faster and only takes more memory."""
    logit_rows: int
    """Positions whose vocabulary-wide logits are held at once."""
    tree_rows: int
    """Tree positions in one forward pass."""
    free_rows: int
    """Below this, a pass spends so much on reading the weights that a fair guess pays for its row."""
    path_positions: int
    """A tree pass's rows times its longest path, which its temporary tensors grow with."""
    launches_cost: bool
    """Whether an operation's launch costs more than some padding does."""


def sizes_for(device: torch.device) -> Sizes:
    if device.type == "cpu":
        return Sizes(224, 768, 96, 512, 64, 2**17, launches_cost=False)
    return Sizes(4096, 16_384, 1024, 8192, 192, 2**18, launches_cost=True)


def by_length(lengths: Sequence[int], device: torch.device, size: int | None = None) -> list[list[int]]:
    """Indices in batches of similar length. Once a batch fills the device, it takes no text that would pad it much."""
    enough, most = sizes_for(device)[:2]
    batches: list[list[int]] = [[]] if lengths else []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        batch = batches[-1]
        if batch:
            tokens = (len(batch) + 1) * lengths[index]
            if len(batch) == size or tokens > most or (tokens > enough and lengths[index] > 1.15 * lengths[batch[0]]):
                batches.append([])
        batches[-1].append(index)
    return batches


def padded(rows: Sequence[Sequence[int]], device: torch.device, pad: int = 0) -> dict[str, Tensor]:
    """Model inputs, padded on the right so that every token keeps its position. The mask comes from lengths."""
    width = max(map(len, rows))
    ids = torch.tensor([[*row, *[pad] * (width - len(row))] for row in rows], device=device)
    lengths = torch.tensor([len(row) for row in rows], device=device)
    return {"input_ids": ids, "attention_mask": (torch.arange(width, device=device) < lengths[:, None]).long()}


def even_slices(count: int, most: int) -> list[slice]:
    """As few slices as hold `count` items, of equal size so that the last is not a sliver."""
    size = ceil(count / ceil(count / most)) if count else 1
    return [slice(start, start + size) for start in range(0, count, size)]


def logit_slices(count: int, device: torch.device) -> list[slice]:
    """Runs of positions few enough to hold their vocabulary-wide logits."""
    return even_slices(count, sizes_for(device).logit_rows)
