"""Between a step's tables on the host, and a microbatch's tokens end to end on the device.

A table has a row for each episode. With `finished`, a row has one more place, after its last token.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from valuetree.runtime.processes import World
from valuetree.runtime.transfers import Download
from valuetree.train.rollouts import Episode

Outputs = list[tuple[str | int, Tensor]]
"""What passes leave on the device: shares of figures by name, and rows by episode number."""


def flatten(table: Tensor, batch: Sequence[Episode], finished: bool = False) -> Tensor:
    """The episodes' rows of a table, end to end."""
    return torch.cat([table[episode.number, : len(episode.tokens) + finished] for episode in batch])


def as_rows(flat: Tensor, batch: Sequence[Episode], finished: bool = False) -> Outputs:
    """The inverse of `flatten`."""
    rows = flat.detach().split([len(episode.tokens) + finished for episode in batch])
    return [(episode.number, row) for episode, row in zip(batch, rows, strict=True)]


def collect(outputs: Outputs, world: World) -> tuple[dict[str, float], Tensor]:
    """Every process's figures, summed, and its rows, as a table that is padded with zeros.

    This is where the host waits for the device.
    """
    arrays = Download([tensor.detach() for _, tensor in outputs]).arrays()
    own = [(key, array) for (key, _), array in zip(outputs, arrays, strict=True)]
    figures: dict[str, float] = defaultdict(float)
    rows = {}
    for key, array in chain(*world.gather(own)):
        if isinstance(key, str):
            figures[key] += float(array)
        else:
            rows[key] = torch.from_numpy(array)
    in_order = [rows[number] for number in range(len(rows))]
    return figures, pad_sequence(in_order, batch_first=True) if rows else torch.empty(0)


def places(episodes: Sequence[Episode], finished: bool = False) -> Tensor:
    """A table that is true wherever it is not padding."""
    lengths = torch.tensor([len(episode.tokens) + finished for episode in episodes])
    return torch.arange(int(lengths.max())) < lengths[:, None]
