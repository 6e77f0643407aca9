"""Cutting work into batches."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from valuetree.runtime.transfers import upload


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
    """Below this, reading the weights is most of a pass, so a fair guess pays for its row."""
    path_positions: int
    """A tree pass's rows times its longest path, which its temporary tensors grow with."""
    prompt_chunk: int
    """A longer prompt is read in pieces of this length, between which other requests go on."""


_CPU = Sizes(
    enough_tokens=224,
    most_tokens=768,
    logit_rows=96,
    tree_rows=512,
    free_rows=64,
    path_positions=2**17,
    prompt_chunk=1024,
)
_ACCELERATOR = Sizes(
    enough_tokens=4096,
    most_tokens=16_384,
    logit_rows=1024,
    tree_rows=8192,
    free_rows=192,
    path_positions=2**18,
    prompt_chunk=4096,
)
_VOCABULARY = 50_000  # That for which `logit_rows` is meant.
_MOST_PADDING = 1.15  # In a batch that fills the device: its longest text over its shortest.


def sizes_for(device: torch.device) -> Sizes:
    """One set of sizes serves every CPU, and another every accelerator."""
    return _CPU if device.type == "cpu" else _ACCELERATOR


def by_length(
    lengths: Sequence[int], device: torch.device, size: int | None = None
) -> list[list[int]]:
    """Indices in batches of similar length, with at most `size` in each."""
    sizes = sizes_for(device)

    def has_room(batch: list[int], length: int) -> bool:
        tokens = (len(batch) + 1) * length
        if len(batch) == size or tokens > sizes.most_tokens:
            return False
        return tokens <= sizes.enough_tokens or length <= _MOST_PADDING * lengths[batch[0]]

    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if not batches or not has_room(batches[-1], lengths[index]):
            batches.append([])
        batches[-1].append(index)
    return batches


def padded(rows: Sequence[Sequence[int]], device: torch.device, pad: int = 0) -> dict[str, Tensor]:
    """Model inputs, padded on the right so that every token keeps its position."""
    width = max(map(len, rows))
    ids = upload([[*row, *[pad] * (width - len(row))] for row in rows], device).long()
    lengths = upload([len(row) for row in rows], device)
    real = torch.arange(width, device=device) < lengths[:, None]
    return {"input_ids": ids, "attention_mask": real.long()}


def even_slices(count: int, most: int) -> list[slice]:
    """As few slices as hold `count` items, of equal size so that the last is not a sliver."""
    size = ceil(count / ceil(count / most)) if count else 1
    return [slice(start, start + size) for start in range(0, count, size)]


def logit_slices(count: int, device: torch.device, vocabulary: int = _VOCABULARY) -> list[slice]:
    """Runs of positions few enough to hold their vocabulary-wide logits."""
    return even_slices(count, sizes_for(device).logit_rows * max(_VOCABULARY // vocabulary, 1))
