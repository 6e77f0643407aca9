"""A transformer that reads each tree position once and remembers it."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from valuetree.decode.backends.kv import Block
from valuetree.decode.backends.runner import BackendFactory, Runner
from valuetree.decode.backends.tree.attention import IMPLEMENTATION, BlocksPass, Pass, PrefillPass, TextsPass, TreePass
from valuetree.decode.backends.tree.readers import Span
from valuetree.decode.prefix import Prefix, Task
from valuetree.models.critics import CriticModel
from valuetree.models.inference import for_inference
from valuetree.models.structure import backbone
from valuetree.runtime.batching import by_length, even_slices, sizes_for

_SHARED_WEIGHT = 1 / 8  # A shared prefix's tokens take a score each in a row, where a path's may be copied whole.


class TreeRunner(Runner):
    def __init__(self, model: Any, critic: CriticModel | None = None) -> None:
        self._windows = _layer_windows(backbone(model).config)
        super().__init__(for_inference(model), critic)
        self.body.config._attn_implementation = IMPLEMENTATION
        self._measure()
        self.kind = BackendFactory(TreeRunner, read_texts, self.width, fast_layers=True)
        if ("k", len(self._windows) - 1) not in self.cache.stores:
            raise NotImplementedError("its attention does not go through transformers' AttentionInterface")
        self.clear()

    @torch.inference_mode()
    def likeness(self, prefixes: Sequence[Prefix]) -> Tensor:
        states = F.normalize(self.hidden(prefixes), dim=1)
        tree, hidden = self._tree_pass(prefixes), self.cache.stores["hidden"]
        reader = tree.plan(None, 1, hidden).paths
        norms = self.cache.stores["norm"][self._tensor(tree.paths), 0, 0]
        earlier = self._tensor(np.arange(tree.paths.shape[1]) < tree.lengths[:, None] - 1)
        best = (reader.dots(states[:, None], hidden)[:, 0] / norms).where(earlier, -1).amax(1)
        for kv, _, start, end in tree.spans:
            prompt = F.normalize(hidden[self._tensor(kv.slots), 0], dim=1) if isinstance(kv, Block) else kv["unit"]
            best[start:end] = best[start:end].maximum((states[start:end] @ prompt.T).amax(1))
        return best.float()

    @torch.inference_mode()
    def run(self, prefixes: Sequence[Prefix]) -> None:
        """Read the prefixes, and those of their ancestors that have not been read, parents first."""
        by_task: defaultdict[Task, list[Prefix]] = defaultdict(list)
        for leaf in prefixes:
            if self.cache not in leaf.slots:
                by_task[leaf.task] += self._assign_slots(leaf)
        # A prompt's rows stay together, so that a pass cut in parts does not read its shared prefix in each.
        unread = [prefix for rows in by_task.values() for prefix in rows]
        if not unread:
            return
        self.cache.link(self._slots(unread))
        self._prefill([task for task in by_task if self._shared(task) and self._shared_kv(task) is None])
        longest = max(map(self._place, unread)) + 1 + int(_SHARED_WEIGHT * max(map(self._shared, by_task)))
        sizes = sizes_for(self.device)
        for part in even_slices(len(unread), min(sizes.tree_rows, max(sizes.path_positions // longest, 16))):
            self._read(unread[part])

    def _read(self, prefixes: Sequence[Prefix]) -> None:
        tree = self._tree_pass(prefixes)
        tokens, positions = self._tensor([[prefix.token for prefix in prefixes], list(map(self._position, prefixes))])
        hidden = self._forward(tokens, positions, tree)[:, None]
        self.cache.write("hidden", tree.slots, hidden)
        self.cache.write("norm", tree.slots, hidden.norm(dim=2, keepdim=True))
        generated = sum(prefix.depth > 0 for prefix in prefixes)
        self.counters.generated += generated
        self.counters.prefill += len(prefixes) - generated

    def _prefill(self, tasks: Sequence[Task]) -> None:
        """Read shared prefixes: one by one into tensors of their own, or where launches cost, together into slots."""
        lengths = [task.shared for task in tasks]
        self.counters.prefill += sum(lengths)
        if not sizes_for(self.device).launches_cost:
            for task in tasks:
                prefill = PrefillPass()
                hidden = self._forward(self._tensor(task.ids[:-1]), self._tensor(range(task.shared)), prefill)
                self.cache.shared[task] = {**prefill.kv, "unit": F.normalize(hidden, dim=1)}
            return
        for batch in by_length(lengths, self.device):
            blocks = {tasks[n]: Block(self.cache, lengths[n]) for n in batch}
            self.cache.blocks.update(blocks)
            together = BlocksPass(self.cache, list(blocks.values()), self.device)
            tokens = self._tensor(np.concatenate([task.ids[:-1] for task in blocks]))
            self.cache.write("hidden", together.slots, self._forward(tokens, together.positions, together)[:, None])

    def _shared_kv(self, task: Task) -> Any:
        return self.cache.blocks.get(task) or self.cache.shared.get(task)

    def _tree_pass(self, prefixes: Sequence[Prefix]) -> TreePass:
        spans, start = [], 0
        for task, same in groupby(prefixes, lambda prefix: prefix.task):
            end = start + len(list(same))
            if self._shared(task):
                spans.append(Span(self._shared_kv(task), task.shared, start, end))
            start = end
        slots, lengths = self._slots(prefixes), np.array([self._place(prefix) + 1 for prefix in prefixes])
        return TreePass(self.cache, self._tensor(slots), self.cache.paths(slots, lengths), lengths, spans)

    def _forward(self, tokens: Tensor, positions: Tensor, attention: Pass) -> Tensor:
        return _forward(self.body, tokens, positions, attention, self._windows)

    def _place(self, prefix: Prefix) -> int:
        """Where it stands in its path, which starts after the shared prefix."""
        return self._position(prefix) - self._shared(prefix.task)


def read_texts(model: Any, texts: Sequence[Sequence[int]]) -> Tensor:
    """No layer but attention sees padding. The model keeps our attention."""
    body = backbone(model)
    body.config._attn_implementation = IMPLEMENTATION
    tokens = torch.from_numpy(np.concatenate(texts)).to(body.get_input_embeddings().weight.device)
    attention = TextsPass([len(text) for text in texts], tokens.device)
    return _forward(body, tokens, attention.positions, attention, _layer_windows(body.config))


def _forward(body: Any, tokens: Tensor, positions: Tensor, attention: Pass, windows: list[int | None]) -> Tensor:
    inputs = {"input_ids": tokens[None], "position_ids": positions[None], "use_cache": False}
    return body(**inputs, tree_pass=attention, tree_windows=windows).last_hidden_state[0]


def _layer_windows(config: Any) -> list[int | None]:
    """How far back each layer looks."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict)]
    if "dynamic" in kinds or "longrope" in kinds:
        raise NotImplementedError("its rotary embedding changes with the length of the text")
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    strange = set(kinds) - {"full_attention", "sliding_attention"}
    if strange:
        raise NotImplementedError(f"it has {', '.join(sorted(strange))} layers")
    return [window or None if kind == "sliding_attention" else None for kind in kinds]
