"""The back end for any causal language model: its own forward pass, on padded batches."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicLayer

from valuetree.decode.backends.runner import Runner
from valuetree.decode.backends.stock_cache import Fork, PathCache
from valuetree.decode.tree import Prefix
from valuetree.models.critics import CriticModel
from valuetree.models.inference import for_inference
from valuetree.models.structure import twin, unwrapped
from valuetree.models.texts import rope_switch, use_exact_attention
from valuetree.runtime.batching import by_length
from valuetree.runtime.transfers import upload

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
        self._measure()
        self.clear()

    @property
    def kind(self) -> Callable[[Any], Runner]:
        """This back end in this mode, for other models of the same architecture."""
        return partial(StockRunner, mode=self.mode)

    @property
    def description(self) -> str:
        """It has one way to run."""
        return "stock"

    def clear(self) -> None:
        """Forget every prefix and its recurrent state."""
        super().clear()
        self._forks: WeakSet[Fork] = WeakSet()

    @property
    def bytes_held(self) -> int:
        """What the prefixes that are alive take, with their recurrent states."""
        return super().bytes_held + len(self._forks) * self.fork_bytes

    @torch.inference_mode()
    def run(self, prefixes: Sequence[Prefix], pending: Tensor | None = None) -> None:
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
            fork = parent.fork(self.pool.owner)
            if fork is not None:
                forks[parent] = fork
        if self.fork_bytes:
            lacking = [parent for parent in parents.values() if parent not in forks]
        else:
            lacking = [parent for parent in parents.values() if self._is_new(parent)]
        whole = lacking + [prefix for prefix in wave if prefix not in parents]
        for group in self._groups(whole):
            for batch in by_length(self._lengths(group).tolist(), self.device):
                forks |= self._read_whole([group[index] for index in batch])
        for group in self._groups(list(parents)):
            for part in self._slices(group):
                states = [forks[parents[prefix]] for prefix in group[part] if self.fork_bytes]
                forks |= self._step(group[part], states)
        return {prefix: forks[prefix] for prefix in wave if prefix in forks}

    def _is_new(self, prefix: Prefix) -> bool:
        return self.pool.owner not in prefix.slots

    def _position(self, prefix: Prefix) -> int:
        return prefix.depth if self.last_token_only else prefix.length - 1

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

    def _step(self, prefixes: Sequence[Prefix], forks: Sequence[Fork]) -> _ForkOf:
        slots = self._place(prefixes, int(self._lengths(prefixes).max()))
        self.counters.generated += len(prefixes)
        tokens = np.array([[prefix.token] for prefix in prefixes])
        return self._forward(prefixes, tokens, slots, forks)

    def _read_whole(self, prefixes: Sequence[Prefix]) -> _ForkOf:
        texts = [[*self._prompt(prefix.task), *prefix.tokens()] for prefix in prefixes]
        longest = max(map(len, texts))
        if longest > self.rope_switch:
            # The text up to the switch must first get the states that it has by itself.
            self.run([each for leaf in prefixes for each in self._last_before_switch(leaf)])
        fresh = self._take_slots(prefixes, longest)
        generated = sum(prefix.depth for prefix in prefixes)
        self.counters.generated += generated
        self.counters.prefill += sum(map(len, texts)) - generated
        tokens = np.array([[0] * (longest - len(text)) + text for text in texts])
        return self._forward(prefixes, tokens, fresh, ())

    def _take_slots(self, leaves: Sequence[Prefix], longest: int) -> np.ndarray:
        """Give a slot to each position of their texts that has none, and return those slots."""
        unread = self._unread(leaves)
        fresh = []
        for root in (prefix for prefix in unread if prefix.parent is None):
            block = self.pool.blocks[root.task] = self.pool.new_block(len(self._prompt(root.task)))
            root.slots[self.pool.owner] = int(block.slots[-1])
            fresh.append(block.slots)
        generated = [prefix for prefix in unread if prefix.parent]
        return np.concatenate([*fresh, self._place(generated, longest)])

    def _last_before_switch(self, leaf: Prefix) -> list[Prefix]:
        prefix: Prefix | None = leaf
        while prefix is not None:
            if self._position(prefix) < self.rope_switch:
                return [prefix]
            prefix = prefix.parent
        return []

    def _paths(self, prefixes: Sequence[Prefix]) -> tuple[np.ndarray, np.ndarray]:
        """Slots [rows, longest], padded on the left with each path's first, and which are real."""
        lengths = self._lengths(prefixes)
        paths = self.pool.paths(self._slots(prefixes), int(lengths.max()))
        return paths[:, ::-1], np.arange(lengths.max())[::-1] < lengths[:, None]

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
        written = upload(firsts[np.isin(slots, fresh)], self.device)
        config = self.body.config if self.mode.cache else None
        cache = PathCache(config, self.pool, upload(paths, self.device), new, written, forks)
        hidden = self.body(**self._inputs(tokens, real, cache)).last_hidden_state
        self._keep_states(cache.targets, hidden.to(self.device).flatten(0, 1)[written])
        made = dict(zip(prefixes, cache.forks(), strict=False))
        for prefix, fork in made.items():
            self._forks.add(fork)
            self.fork_bytes = max(self.fork_bytes, fork.data.nbytes)
            prefix.keep_fork(self.pool.owner, fork)
        return made

    def _inputs(self, tokens: np.ndarray, real: np.ndarray, cache: PathCache) -> dict[str, Any]:
        new = tokens.shape[1]
        # A purely recurrent model takes a mask of the new tokens alone.
        attends = any(isinstance(layer, DynamicLayer) for layer in cache.layers)
        mask = real if attends else real[:, -new:]
        inputs = {
            "input_ids": upload(tokens, self.device),
            "attention_mask": upload(mask.astype(np.int64), self.device),
            "use_cache": self.mode.cache,
        }
        if self.mode.cache:
            inputs[self._cache_argument] = cache
        if self._takes_positions:
            positions = (real.cumsum(1) - 1).clip(0)
            inputs["position_ids"] = upload(positions[:, -new:], self.device)
        return inputs


def _padding_limit(config: Any) -> float:
    """From this length on, Llama 4 scales a query by its place in the batch, padding included."""
    return config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else inf
