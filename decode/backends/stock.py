"""The back end for any causal language model: its own forward pass, on padded batches."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from math import inf
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicLayer

from valuetree.decode.backends.kv import Block
from valuetree.decode.backends.runner import BackendFactory, Runner
from valuetree.decode.backends.stock_cache import Fork, PathCache
from valuetree.decode.prefix import Prefix
from valuetree.models.critics import CriticModel
from valuetree.models.inference import for_inference
from valuetree.models.structure import twin, unwrapped
from valuetree.models.texts import read_padded, rope_switch, use_exact_attention
from valuetree.runtime.batching import by_length, even_slices, sizes_for

_ForkOf = dict[Prefix, Fork]


class StockMode(NamedTuple):
    """How much a model allows. `verified` takes the first of `MODES` that gives its own results."""

    padding: bool
    """Texts of different lengths share a pass, padded on the left."""
    cache: bool
    """Without one, every node's text is read whole."""
    fast_layers: bool
    """Linear layers are swapped for faster ones, which fails if the model reads their weights."""


MODES = [
    StockMode(padding=True, cache=True, fast_layers=True),
    StockMode(padding=True, cache=True, fast_layers=False),
    StockMode(padding=False, cache=True, fast_layers=True),
    StockMode(padding=False, cache=True, fast_layers=False),
    StockMode(padding=False, cache=False, fast_layers=False),
]


class StockRunner(Runner):
    """Runs a model with its own attention and masks, and forks any recurrent state at each node."""

    def __init__(
        self, model: Any, critic: CriticModel | None = None, mode: StockMode = MODES[0]
    ) -> None:
        snapshot = for_inference(model) if mode.fast_layers else unwrapped(twin(model))
        super().__init__(snapshot, critic)
        self.mode = mode
        config = self.body.config
        use_exact_attention(config)
        self.rope_switch = rope_switch(config)
        self._padded_below = _padding_limit(config) if mode.padding else 0
        arguments = inspect.signature(self.body.forward).parameters
        self._takes_positions = "position_ids" in arguments
        own_names = [name for name in ("cache", "cache_params") if name in arguments]
        self._cache_argument = own_names[0] if own_names else "past_key_values"
        self.clear()
        self._measure()
        make = partial(StockRunner, mode=mode)
        self.kind = BackendFactory(make, read_padded, self.width, fast_layers=False)
        self.clear()

    def clear(self) -> None:
        """Forget every prefix and its recurrent state."""
        super().clear()
        self._forks: WeakSet[Fork] = WeakSet()

    @property
    def bytes_held(self) -> int:
        """What the prefixes that are alive take, with their recurrent states."""
        return super().bytes_held + len(self._forks) * self.fork_bytes

    @torch.inference_mode()
    def likeness(self, prefixes: Sequence[Prefix]) -> Tensor:
        """Compares on copies of the paths, a few at a time."""
        self.run(prefixes)
        best = []
        for part in self._slices(prefixes):
            paths, earlier = self._paths(prefixes[part])
            earlier[:, -1] = False
            states = F.normalize(self.cache.stores["hidden"][self._tensor(paths), 0], dim=2)
            cosines = (states @ states[:, -1:].mT)[..., 0]
            best.append(cosines.where(self._tensor(earlier), -1).amax(1))
        return torch.cat(best).float()

    @torch.inference_mode()
    def run(self, prefixes: Sequence[Prefix]) -> None:
        """Read the prefixes in waves, each of which holds the children of the one before."""
        unread = dict.fromkeys(prefix for prefix in prefixes if self._is_new(prefix))
        children: defaultdict[Prefix | None, list[Prefix]] = defaultdict(list)
        for prefix in unread:
            children[prefix.parent if prefix.parent in unread else None].append(prefix)
        wave = children[None]
        forks: _ForkOf = {}  # Those of the last wave, whose nodes may be gone.
        while wave:
            forks = self._read_wave(wave, forks)
            wave = [child for prefix in wave for child in children[prefix]]

    def _read_wave(self, wave: Sequence[Prefix], forks: _ForkOf) -> _ForkOf:
        """A prefix steps from its parent. A prompt, or a parent with no state, is read whole."""
        parents = {each: each.parent for each in wave if each.parent and self._can_step(each)}
        for parent in parents.values():
            fork = parent.fork(self.cache)
            if fork is not None:
                forks[parent] = fork
        if self.fork_bytes:
            lacking = [parent for parent in parents.values() if parent not in forks]
        else:
            lacking = [parent for parent in parents.values() if self._is_new(parent)]
        whole = lacking + [prefix for prefix in wave if prefix not in parents]
        for group in self._groups(whole):
            lengths = [self._position(prefix) + 1 for prefix in group]
            for batch in by_length(lengths, self.device):
                forks |= self._read_whole([group[index] for index in batch])
        for group in self._groups(list(parents)):
            for part in self._slices(group):
                states = [forks[parents[prefix]] for prefix in group[part] if self.fork_bytes]
                forks |= self._step(group[part], states)
        return {prefix: forks[prefix] for prefix in wave if prefix in forks}

    def _is_new(self, prefix: Prefix) -> bool:
        return self.cache not in prefix.slots

    def _can_step(self, prefix: Prefix) -> bool:
        return self.mode.cache and prefix.depth > 0 and self._position(prefix) < self.rope_switch

    def _groups(self, prefixes: Sequence[Prefix]) -> Iterator[list[Prefix]]:
        """Those that may share a pass: all that can be padded, and then the others by length."""
        groups = defaultdict(list)
        for prefix in dict.fromkeys(prefixes):
            length = self._position(prefix) + 1
            can_pad = length < self._padded_below and length <= self.rope_switch
            groups[0 if can_pad else length].append(prefix)
        return (groups[length] for length in sorted(groups))

    def _slices(self, prefixes: Sequence[Prefix]) -> list[slice]:
        sizes = sizes_for(self.device)
        longest = max(map(self._position, prefixes)) + 1
        most_rows = min(sizes.tree_rows, max(sizes.path_positions // longest, 1))
        return even_slices(len(prefixes), most_rows)

    def _step(self, prefixes: Sequence[Prefix], forks: Sequence[Fork]) -> _ForkOf:
        for prefix in prefixes:
            self._assign_slots(prefix)
        slots = self._slots(prefixes)
        self.cache.link(slots)
        self.counters.generated += len(prefixes)
        tokens = np.array([[prefix.token] for prefix in prefixes])
        return self._forward(prefixes, tokens, slots, forks)

    def _read_whole(self, prefixes: Sequence[Prefix]) -> _ForkOf:
        first = -1 if self.last_token_only else 0
        texts = [[*prefix.task.ids[first:], *prefix.tokens()] for prefix in prefixes]
        longest = max(map(len, texts))
        if longest > self.rope_switch:
            # The text up to the switch must first get the states that it has by itself.
            self.run([each for leaf in prefixes for each in self._last_before_switch(leaf)])
        fresh = np.array([slot for prefix in prefixes for slot in self._take_slots(prefix)], int)
        self.cache.link(fresh)
        generated = sum(prefix.depth for prefix in prefixes)
        self.counters.generated += generated
        self.counters.prefill += sum(map(len, texts)) - generated
        tokens = np.array([[0] * (longest - len(text)) + text for text in texts])
        return self._forward(prefixes, tokens, fresh, ())

    def _take_slots(self, leaf: Prefix) -> list[int]:
        """Give a slot to each position of its text that has none, and return those slots."""
        task = leaf.task
        fresh = []
        before = None
        if self._shared(task):
            if task not in self.cache.blocks:
                self.cache.blocks[task] = Block(self.cache, task.shared)
                fresh = self.cache.blocks[task].slots.tolist()
            before = int(self.cache.blocks[task].slots[-1])
        return fresh + [prefix.slots[self.cache] for prefix in self._assign_slots(leaf, before)]

    def _last_before_switch(self, leaf: Prefix) -> list[Prefix]:
        prefix: Prefix | None = leaf
        while prefix is not None and prefix.depth >= 0:
            if self._position(prefix) < self.rope_switch:
                return [prefix]
            prefix = prefix.parent
        return []

    def _paths(self, prefixes: Sequence[Prefix]) -> tuple[np.ndarray, np.ndarray]:
        """Slots [rows, longest], padded on the left with each path's first, and which are real."""
        lengths = np.array([self._position(prefix) + 1 for prefix in prefixes])
        places = np.arange(lengths.max()) - (lengths.max() - lengths[:, None])
        paths = self.cache.paths(self._slots(prefixes), lengths)
        return np.take_along_axis(paths, places.clip(0), 1), places >= 0

    def _forward(
        self,
        prefixes: Sequence[Prefix],
        tokens: np.ndarray,
        fresh: np.ndarray,
        forks: Sequence[Fork],
    ) -> _ForkOf:
        """Run the last `tokens` [rows, new] of each path, and write each `fresh` slot once."""
        paths, real = self._paths(prefixes)
        new = tokens.shape[1]
        slots, firsts = np.unique(np.where(real, paths, -1)[:, -new:], return_index=True)
        written = self._tensor(firsts[np.isin(slots, fresh)])
        config = self.body.config if self.mode.cache else None
        cache = PathCache(config, self.cache, self._tensor(paths), new, written, forks)
        hidden = self.body(**self._inputs(tokens, real, cache)).last_hidden_state
        cache.keep("hidden", hidden.to(self.device)[:, :, None])
        made = dict(zip(prefixes, cache.forks(), strict=False))
        for prefix, fork in made.items():
            self._forks.add(fork)
            self.fork_bytes = max(self.fork_bytes, fork.data.nbytes)
            prefix.keep_fork(self.cache, fork)
        return made

    def _inputs(self, tokens: np.ndarray, real: np.ndarray, cache: PathCache) -> dict[str, Any]:
        new = tokens.shape[1]
        # A purely recurrent model takes a mask of the new tokens alone.
        attends = any(isinstance(layer, DynamicLayer) for layer in cache.layers)
        mask = real if attends else real[:, -new:]
        inputs = {
            "input_ids": self._tensor(tokens),
            "attention_mask": self._tensor(mask.astype(np.int64)),
            "use_cache": self.mode.cache,
        }
        if self.mode.cache:
            inputs[self._cache_argument] = cache
        if self._takes_positions:
            positions = (real.cumsum(1) - 1).clip(0)
            inputs["position_ids"] = self._tensor(positions[:, -new:])
        return inputs


def _padding_limit(config: Any) -> float:
    """From this length on, Llama 4 scales a query by its place in the batch, padding included."""
    return config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else inf
