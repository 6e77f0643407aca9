"""What the two back ends share: a cache of last hidden states, and the answers made from those."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from valuetree.decode.backends.kv import KVCache
from valuetree.decode.backends.tree.memory import PromptMemory
from valuetree.decode.prefix import Node, Prefix, Task
from valuetree.models.critics import CriticModel
from valuetree.models.output_rows import OutputRows
from valuetree.models.structure import backbone, input_embeddings, project
from valuetree.runtime.batching import logit_slices


@dataclass
class Counters:
    """Forward positions, by kind."""

    generated: int = 0
    prefill: int = 0
    logits: int = 0
    speculative: int = 0
    """Of the generated ones, those that were prefetched and never asked for."""


class BackendFactory(NamedTuple):
    """A back end that has passed its check. It serves every model of that architecture."""

    on: Callable[[Any], "Runner"]
    """Makes a runner on a snapshot of a model."""
    read_texts: Callable[[Any, Sequence[Sequence[int]]], Tensor]
    """The function of `models.texts` with which training may run such a model."""
    width: int
    """Of its last hidden states."""
    fast_layers: bool
    """Whether its linear layers may be swapped for faster ones in training too."""


class Runner(ABC):
    """Runs a snapshot of a language model, or of a critic's backbone with that `critic`'s heads.

    It reads each prefix once, and keeps what it needs of it for as long as the prefix is alive.
    One thread at a time may use it. Its variants may run in other threads.
    """

    kind: BackendFactory
    width: int
    position_bytes: int
    """What one position takes in the cache."""
    fork_bytes: int
    """What a recurrent model's state takes, for each node that a search can still go on from."""

    def __init__(self, snapshot: Any, critic: CriticModel | None) -> None:
        self.model = snapshot
        self.body = backbone(snapshot)
        self.critic = critic
        self.device = input_embeddings(snapshot).device
        self.last_token_only = False
        self.fork_bytes = 0
        self.cache = KVCache()
        self.memory: PromptMemory | None = None
        self.counters = Counters()
        self._output_rows = OutputRows(snapshot)

    @abstractmethod
    def run(self, prefixes: Sequence[Prefix]) -> None:
        """Read the prefixes in as few passes as it can. The other methods read any that are new."""

    @abstractmethod
    def likeness(self, prefixes: Sequence[Prefix]) -> Tensor:
        """[prefixes]: the largest cosine between the last token's state and an earlier token's."""

    def variant(self, critic: CriticModel | None = None, last_token_only: bool = False) -> Self:
        """The same weights with a cache of its own.

        With `last_token_only`, it reads only the last token of each prompt.
        """
        other = copy.copy(self)
        other.critic = critic or self.critic
        other.last_token_only = last_token_only
        other.counters = Counters()
        other.memory = None
        other.clear()
        return other

    @property
    def bytes_held(self) -> int:
        """What the prefixes that are alive take."""
        return self.cache.positions * self.position_bytes

    @torch.inference_mode()
    def reserve(self, positions: int, most: int | None = None) -> None:
        """Expect about `positions` to be alive at once, and keep no spare room past `most`."""
        self.cache.reserve(positions, most)

    def remember_prompts(self, positions: int) -> None:  # noqa: B027
        """Keep so much of recent prompts for later ones, if the back end can go on from them."""

    def clear(self) -> None:
        """Forget every prefix, and free the cache."""
        self.cache = KVCache()

    @torch.inference_mode()
    def logits(self, prefixes: Sequence[Prefix]) -> Tensor:
        """[prefixes, vocabulary], in fp32."""
        self.counters.logits += len(prefixes)
        return project(self.model, self.hidden(prefixes))

    @torch.inference_mode()
    def prompt_logits(self, root: Prefix) -> Iterator[Tensor]:
        """In slices, the logits that predict each token of a prompt but its first."""
        self.run([root])
        if root.task in self.cache.shared:
            hidden = self.cache.shared[root.task]["hidden"]
        elif root.task in self.cache.blocks:
            hidden = self.cache.stores["hidden"][
                self._tensor(self.cache.blocks[root.task].slots), 0
            ]
        else:
            [path] = self.cache.paths(self._slots([root]), np.array([root.length]))
            hidden = self.cache.stores["hidden"][self._tensor(path[:-1]), 0]
        for part in logit_slices(len(hidden), self.device):
            yield project(self.model, hidden[part])

    @torch.inference_mode()
    def logits_of(self, prefixes: Sequence[Prefix], tokens: Tensor) -> Tensor:
        """[prefixes, K], in fp32: the logits of K tokens for each prefix, and of no others."""
        tokens = tokens.to(self.device)
        if self._output_rows.usable:
            return self._output_rows.logits(self.hidden(prefixes), tokens)
        return self.logits(prefixes).gather(1, tokens)

    @torch.inference_mode()
    def values(self, prefixes: Sequence[Prefix]) -> Tensor:
        """[prefixes], from a critic."""
        assert self.critic is not None, "only a critic has values"
        return self.critic.head(self.hidden(prefixes).float())[:, 0]

    @torch.inference_mode()
    def advantages(self, prefixes: Sequence[Prefix], tokens: Tensor) -> Tensor:
        """[prefixes, K]: what each of K next tokens would add to a critic's value."""
        assert self.critic is not None, "only a critic has advantages"
        return self.critic.advantages(self.hidden(prefixes), tokens)

    @torch.inference_mode()
    def hidden(self, prefixes: Sequence[Prefix]) -> Tensor:
        """Last-layer states [prefixes, width]."""
        self.run(prefixes)
        return self.cache.stores["hidden"][self._tensor(self._slots(prefixes)), 0]

    def _measure(self) -> None:
        """Read one token, to learn what a position takes."""
        self.run([Node.root(Task([0], 1)).prefix])
        self.width = self.cache.stores["hidden"].shape[2]
        self.position_bytes = self.cache.position_bytes

    def _slots(self, prefixes: Sequence[Prefix]) -> np.ndarray:
        return np.array([prefix.slots[self.cache] for prefix in prefixes])

    def _assign_slots(self, leaf: Prefix, before: int | None = None) -> list[Prefix]:
        """Give slots to a prefix and its ancestors, and return those that had none, parents first.

        A path's first position follows the slot `before`.
        """
        chain: list[Prefix] = []
        prefix: Prefix | None = leaf
        while prefix is not None and self.cache not in prefix.slots:
            chain.append(prefix)
            prefix = None if self.last_token_only and prefix.depth == 0 else prefix.parent
        chain.reverse()
        slot = before if prefix is None else prefix.slots[self.cache]
        for prefix in chain:
            slot = self.cache.take(slot)
            prefix.slots[self.cache] = slot
        return chain

    def _position(self, prefix: Prefix) -> int:
        return prefix.depth if self.last_token_only else prefix.length - 1

    def _shared(self, task: Task) -> int:
        return 0 if self.last_token_only else task.shared

    def _tensor(self, values: ArrayLike) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self.device)
