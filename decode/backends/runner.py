"""What the two back ends share: a pool of last hidden states, and the answers made from those."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from valuetree.decode.backends.host_passes import path_reader
from valuetree.decode.backends.pool import Pool
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Node, Prefix
from valuetree.models.critics import CriticModel
from valuetree.models.inference import refresh_adapters
from valuetree.models.output_layer import OutputLayer
from valuetree.models.structure import backbone, input_embeddings, window_of
from valuetree.runtime.batching import even_slices, logit_slices, sizes_for
from valuetree.runtime.settings import MAX_TOKENS
from valuetree.runtime.transfers import has_streams, upload


@dataclass
class Counters:
    """Forward positions, by kind."""

    generated: int = 0
    prefill: int = 0
    speculative: int = 0
    """Of the generated ones, those that were run ahead of need and never needed."""


class Runner(ABC):
    """Runs a snapshot of a language model, or of a critic's backbone with that `critic`'s heads.

    It reads each prefix once, and keeps what it needs of it for as long as the prefix is alive.
    One thread at a time may use it. Its variants may run in other threads.
    """

    fingerprint = ""
    """Of its weights."""
    position_bytes: int
    """What one position takes in the pool."""
    fork_bytes = 0
    """What a recurrent model's state takes, for each node that a search can still go on from."""
    runs_ahead = False
    """Whether `run` takes tokens that are still on the device."""

    def __init__(self, snapshot: Any, critic: CriticModel | None) -> None:
        self.model = snapshot
        self.body = backbone(snapshot)
        self.critic = critic
        self.device = input_embeddings(snapshot).device
        self.vocabulary = len(input_embeddings(snapshot))
        self.last_token_only = False
        self.counters = Counters()
        self._output = OutputLayer(snapshot)
        self._new_pool()

    @property
    @abstractmethod
    def kind(self) -> Callable[[Any], "Runner"]:
        """This back end, for other models of the same architecture."""

    @property
    @abstractmethod
    def description(self) -> str:
        """The way in which it runs its model."""

    @abstractmethod
    def run(self, prefixes: Sequence[Prefix], pending: Tensor | None = None) -> None:
        """Read the prefixes in as few passes as it can. The other methods read any that are new.

        With `runs_ahead`, a negative token stands for the one at that index of `pending`.
        """

    def variant(self, critic: CriticModel | None = None, last_token_only: bool = False) -> Self:
        """The same weights with a pool of their own.

        With `last_token_only`, it reads only the last token of each prompt.
        """
        other = copy.copy(self)
        other.critic = critic or self.critic
        other.last_token_only = last_token_only
        other.counters = Counters()
        other._new_pool()
        return other

    @property
    def window(self) -> int:
        """The longest text that it can read. A prompt that it skips may have any length."""
        return (not self.last_token_only and window_of(self.body.config)) or MAX_TOKENS

    @property
    def bytes_held(self) -> int:
        """What the prefixes that are alive take."""
        return self.pool.positions * self.position_bytes

    @property
    def bytes_reserved(self) -> int:
        """What the pool takes, in use or not."""
        return self.pool.nbytes

    @torch.inference_mode()
    def reserve(self, positions: int, most: int | None = None) -> None:
        """Expect about `positions` to be alive at once, and keep no spare room past `most`."""
        self.pool.reserve(positions, most)

    def remember_prompts(self, positions: int) -> None:  # noqa: B027
        """Keep so much of recent prompts for later ones, if the back end can go on from them."""

    def read_ahead(self, tasks: Sequence[Task], length: int) -> None:  # noqa: B027
        """Read the prompts' first `length` tokens, if the back end can go on from those."""

    def clear(self) -> None:
        """Forget every prefix, and keep the pool."""
        self.pool.clear()

    def refresh(self) -> None:
        """On an accelerator, take up what has been written in place to the model's weights.

        No tensor moves, so the graphs last.
        """
        self.clear()
        refresh_adapters(self.model)

    def rest(self) -> None:
        """Give the pool's memory back, unless graphs may hold its addresses."""
        if not has_streams(self.device):
            self._new_pool()

    @torch.inference_mode()
    def hidden(self, prefixes: Sequence[Prefix]) -> Tensor:
        """Last-layer states [prefixes, width]."""
        self.run(prefixes)
        return self._states(self._slots(prefixes))

    @torch.inference_mode()
    def logits(self, prefixes: Sequence[Prefix]) -> Tensor:
        """[prefixes, vocabulary], in fp32."""
        return self._output.logits(self.hidden(prefixes))

    @torch.inference_mode()
    def logits_of(self, prefixes: Sequence[Prefix], tokens: Tensor) -> Tensor:
        """[prefixes, K], in fp32: the logits of K tokens for each prefix, and of no others."""
        return self._output.logits_of(self.hidden(prefixes), tokens.to(self.device))

    @torch.inference_mode()
    def prompt_logits(self, root: Prefix) -> Iterator[Tensor]:
        """In slices, the logits that predict each token of a prompt but its first."""
        self.run([root])
        hidden = self._states(self.pool.blocks[root.task].slots[:-1])
        for part in logit_slices(len(hidden), self.device):
            yield self._output.logits(hidden[part])

    @torch.inference_mode()
    def likeness(self, prefixes: Sequence[Prefix]) -> Tensor:
        """[prefixes]: the largest cosine between the last token's state and an earlier token's."""
        states = torch.nn.functional.normalize(self.hidden(prefixes), dim=1)
        hidden = self.pool.stores["hidden"]
        best = []
        for part in self._slices(prefixes):
            lengths = self._lengths(prefixes[part])
            paths = self.pool.paths(self._slots(prefixes[part]), int(lengths.max()))
            back = np.arange(paths.shape[1])
            earlier = (back > 0) & (back < lengths[:, None])
            dots = path_reader(paths, earlier, 1, hidden).dots(states[part, None], hidden)[:, 0]
            norms = self.pool.stores["norm"][upload(paths, self.device), 0, 0]
            best.append((dots / norms).where(upload(earlier, self.device), -1).amax(1))
        return torch.cat(best).float()

    def _new_pool(self) -> None:
        self.pool = Pool()
        self.clear()

    def _measure(self) -> None:
        """Read one token, to learn what a position takes."""
        self.run([Node.root(Task([0], 1)).prefix])
        self.position_bytes = self.pool.nbytes // self.pool.capacity

    def _keep_states(self, slots: Tensor, hidden: Tensor) -> None:
        self.pool.write("hidden", slots, hidden[:, None])
        self.pool.write("norm", slots, hidden.norm(dim=1)[:, None, None])

    def _states(self, slots: np.ndarray) -> Tensor:
        return self.pool.stores["hidden"].index_select(0, upload(slots, self.device))[:, 0]

    def _slots(self, prefixes: Sequence[Prefix]) -> np.ndarray:
        owner = self.pool.owner
        return np.array([prefix.slots[owner] for prefix in prefixes])

    def _unread(self, prefixes: Sequence[Prefix]) -> list[Prefix]:
        """Those of the prefixes and of their ancestors that have no slot, parents first."""
        owner = self.pool.owner
        unread = {prefix: None for prefix in prefixes if owner not in prefix.slots}
        parents = [each.parent for each in unread if each.parent and owner not in each.parent.slots]
        if not parents:
            return list(unread)
        for parent in parents:
            prefix: Prefix | None = parent
            while prefix and prefix not in unread and owner not in prefix.slots:
                unread[prefix] = None
                prefix = prefix.parent
        return sorted(unread, key=lambda prefix: prefix.depth)

    def _place(self, prefixes: Sequence[Prefix], longest: int) -> np.ndarray:
        """Give slots to generated positions, whose prompts have theirs."""
        owner = self.pool.owner
        self.pool.follow(longest)
        taken = self.pool.take(len(prefixes))
        for prefix, slot in zip(prefixes, taken, strict=True):
            prefix.slots[owner] = slot
        slots = np.array(taken, np.int64)
        self.pool.link(slots, [each.parent.slots[owner] for each in prefixes if each.parent])
        return slots

    def _prompt(self, task: Task) -> Sequence[int]:
        return task.ids[-1:] if self.last_token_only else task.ids

    def _lengths(self, prefixes: Sequence[Prefix]) -> np.ndarray:
        """Of each one's text, as this runner reads it."""
        if self.last_token_only:
            return np.array([1 + prefix.depth for prefix in prefixes])
        return np.array([len(prefix.task.ids) + prefix.depth for prefix in prefixes])

    def _slices(self, prefixes: Sequence[Prefix]) -> list[slice]:
        """Runs of rows few enough for their paths to be copied."""
        sizes = sizes_for(self.device)
        fitting = sizes.path_positions // int(self._lengths(prefixes).max())
        return even_slices(len(prefixes), min(sizes.tree_rows, max(fitting, 1)))
