"""The back end for any causal language model: its own forward pass, attention and masks, on padded batches."""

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
from valuetree.models.structure import backbone, twin, unwrapped
from valuetree.runtime.batching import by_length, even_slices, padded, sizes_for


class StockMode(NamedTuple):
    """How much a model allows. `choose` takes the first of `MODES` that gives the model's own results."""

    padding: bool
    """Texts of different lengths share a pass, padded on the left."""
    cache: bool
    """Without one, every node's text is read whole."""
    fast_layers: bool
    """Linear layers are swapped for faster ones. A model that reads their weights itself cannot have that."""


MODES = [
    *(StockMode(padding, True, fast) for padding in (True, False) for fast in (True, False)),
    StockMode(padding=False, cache=False, fast_layers=False),
]


class StockRunner(Runner):
    def __init__(self, model: Any, critic: CriticModel | None = None, mode: StockMode = MODES[0]) -> None:
        super().__init__(for_inference(model) if mode.fast_layers else unwrapped(twin(model)), critic)
        self.mode, config = mode, self.body.config
        use_exact_attention(config)
        self._arguments = inspect.signature(self.body.forward).parameters
        self.rope_switch = rope_switch(config)
        # Llama 4 scales its queries by their place in the batch, which from here on padding would change.
        scaled_from = config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else inf
        self._padded_below = scaled_from if mode.padding else 0
        self.clear()
        self._measure()
        self.kind = BackendFactory(partial(StockRunner, mode=mode), read_padded, self.width, fast_layers=False)
        self.clear()

    def clear(self) -> None:
        super().clear()
        self._forks: WeakSet[Fork] = WeakSet()

    @property
    def bytes_held(self) -> int:
        return super().bytes_held + len(self._forks) * self.fork_bytes

    @torch.inference_mode()
    def likeness(self, prefixes: Sequence[Prefix]) -> Tensor:
        self.run(prefixes)
        best = []
        for part in self._slices(prefixes):
            paths, real = self._paths(prefixes[part])
            states = F.normalize(self.cache.stores["hidden"][self._tensor(paths), 0], dim=2)
            real[:, -1] = False
            best.append((states @ states[:, -1:].mT)[..., 0].where(self._tensor(real), -1).amax(1))
        return torch.cat(best).float()

    @torch.inference_mode()
    def run(self, prefixes: Sequence[Prefix]) -> None:
        """A prefix takes one step from its parent. A prompt, or a parent that has left no state, is read whole."""
        unread = dict.fromkeys(prefix for prefix in prefixes if self.cache not in prefix.slots)
        children = defaultdict(list)
        for prefix in unread:
            children[prefix.parent if prefix.parent in unread else None].append(prefix)
        wave, forks = children[None], dict[Prefix, Fork]()  # Those of the last wave, whose nodes may be gone.
        while wave:
            steps = {prefix: prefix.parent for prefix in wave if prefix.parent and self._can_step(prefix)}
            forks |= {parent: fork for parent in steps.values() if (fork := self._fork_of(parent))}
            lacking = [
                each for each in steps.values() if (each not in forks if self.fork_bytes else self._is_new(each))
            ]
            for batch in self._batches([*dict.fromkeys(lacking), *(each for each in wave if each not in steps)], True):
                forks |= self._read_whole(batch)
            for batch in self._batches(list(steps), False):
                forks |= self._step(batch, [forks[steps[each]] for each in batch if self.fork_bytes])
            forks = {prefix: forks[prefix] for prefix in wave if prefix in forks}
            wave = [child for prefix in wave for child in children[prefix]]

    def _is_new(self, prefix: Prefix) -> bool:
        return self.cache not in prefix.slots

    def _can_step(self, prefix: Prefix) -> bool:
        return self.mode.cache and prefix.depth > 0 and self._position(prefix) < self.rope_switch

    def _fork_of(self, prefix: Prefix) -> Fork | None:
        return prefix.forks().get(self.cache)

    def _batches(self, prefixes: Sequence[Prefix], whole: bool) -> Iterator[Sequence[Prefix]]:
        groups = defaultdict(list)
        for prefix in dict.fromkeys(prefixes):
            length = self._position(prefix) + 1
            groups[length if length >= self._padded_below or length > self.rope_switch else 0].append(prefix)
        for _, group in sorted(groups.items()):
            if whole:
                batches = by_length([self._position(prefix) + 1 for prefix in group], self.device)
                yield from ([group[n] for n in batch] for batch in batches)
            else:
                yield from (group[part] for part in self._slices(group))

    def _slices(self, prefixes: Sequence[Prefix]) -> list[slice]:
        sizes, longest = sizes_for(self.device), max(map(self._position, prefixes)) + 1
        return even_slices(len(prefixes), min(sizes.tree_rows, max(sizes.path_positions // longest, 1)))

    def _step(self, prefixes: Sequence[Prefix], forks: Sequence[Fork]) -> dict[Prefix, Fork]:
        for prefix in prefixes:
            self._assign_slots(prefix)
        self.cache.link(self._slots(prefixes))
        self.counters.generated += len(prefixes)
        return self._forward(prefixes, np.array([[each.token] for each in prefixes]), self._slots(prefixes), forks)

    def _read_whole(self, prefixes: Sequence[Prefix]) -> dict[Prefix, Fork]:
        texts = [[*each.task.ids[-1 if self.last_token_only else 0 :], *each.tokens()] for each in prefixes]
        longest, fresh = max(map(len, texts)), []
        if longest > self.rope_switch:  # The text up to the switch must first get the states that it has by itself.
            self.run([each for leaf in prefixes for each in self._last_before_switch(leaf)])
        for prefix in prefixes:
            task = prefix.task
            if self._shared(task) and task not in self.cache.blocks:
                self.cache.blocks[task] = Block(self.cache, task.shared)
                fresh += self.cache.blocks[task].slots.tolist()
            before = int(self.cache.blocks[task].slots[-1]) if self._shared(task) else None
            fresh += [each.slots[self.cache] for each in self._assign_slots(prefix, before)]
        slots, generated = np.array(fresh, int), sum(prefix.depth for prefix in prefixes)
        self.cache.link(slots)
        self.counters.generated += generated
        self.counters.prefill += sum(map(len, texts)) - generated
        return self._forward(prefixes, np.array([[0] * (longest - len(text)) + text for text in texts]), slots, ())

    def _last_before_switch(self, leaf: Prefix) -> list[Prefix]:
        prefix: Prefix | None = leaf
        while prefix is not None and prefix.depth >= 0:
            if self._position(prefix) < self.rope_switch:
                return [prefix]
            prefix = prefix.parent
        return []

    def _paths(self, prefixes: Sequence[Prefix]) -> tuple[np.ndarray, np.ndarray]:
        """Slots [rows, longest], padded on the left with each path's first, and which of them are real."""
        lengths = np.array([self._position(prefix) + 1 for prefix in prefixes])
        places = np.arange(lengths.max()) - (lengths.max() - lengths[:, None])
        return np.take_along_axis(self.cache.paths(self._slots(prefixes), lengths), places.clip(0), 1), places >= 0

    def _forward(
        self, prefixes: Sequence[Prefix], tokens: np.ndarray, fresh: np.ndarray, forks: Sequence[Fork]
    ) -> dict[Prefix, Fork]:
        """Run the last `tokens` [rows, new] of each path. Only the `fresh` slots are written, and each once."""
        (paths, real), new = self._paths(prefixes), tokens.shape[1]
        slots, firsts = np.unique(np.where(real, paths, -1)[:, -new:], return_index=True)
        written = self._tensor(firsts[np.isin(slots, fresh)])
        config = self.body.config if self.mode.cache else None
        cache = PathCache(config, self.cache, self._tensor(paths), new, written, forks)
        inputs = {"input_ids": self._tensor(tokens), "use_cache": self.mode.cache}
        if self.mode.cache:
            inputs[next((name for name in ("cache", "cache_params") if name in self._arguments), "past_key_values")] = (
                cache
            )
        if "position_ids" in self._arguments:
            inputs["position_ids"] = self._tensor((real.cumsum(1) - 1).clip(0)[:, -new:])
        # A purely recurrent model takes a mask of the new tokens alone.
        attends = any(isinstance(layer, DynamicLayer) for layer in cache.layers)
        inputs["attention_mask"] = self._tensor(real[:, 0 if attends else -new :].astype(np.int64))
        cache.keep("hidden", self.body(**inputs).last_hidden_state[:, :, None])
        made = dict(zip(prefixes, cache.forks(), strict=False))
        for prefix, fork in made.items():
            self._forks.add(fork)
            self.fork_bytes = max(self.fork_bytes, fork.data.nbytes)
            prefix.forks()[self.cache] = fork
        return made


def read_padded(model: Any, texts: Sequence[Sequence[int]]) -> Tensor:
    """Texts are padded on the right, where a causal model never looks. Each state is as decoding would have it."""
    body = backbone(model)
    use_exact_attention(body.config)
    device, lengths = body.get_input_embeddings().weight.device, np.array([len(text) for text in texts])

    def read(rows: Sequence[Sequence[int]]) -> Tensor:
        return body(**padded(rows, device), use_cache=False).last_hidden_state

    switch = int(min(rope_switch(body.config), lengths.max()))
    states = read([text[:switch] for text in texts])
    if switch < lengths.max():
        states = torch.cat([states, read(texts)[:, switch:]], 1)
    real = np.flatnonzero(np.arange(lengths.max()) < lengths[:, None])
    return states.flatten(0, 1).index_select(0, torch.from_numpy(real).to(device))


def rope_switch(config: Any) -> float:
    """The longest text that has one rotary embedding. Past it, longrope changes that of every earlier token too."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else inf


def use_exact_attention(config: Any) -> None:
    if getattr(config, "attn_logit_softcapping", None):
        config._attn_implementation = "eager"  # SDPA leaves the cap out.
