"""A transformer that reads each tree position once and remembers it."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from valuetree.decode.backends.kv import Block, SharedKV
from valuetree.decode.backends.runner import BackendFactory, Runner
from valuetree.decode.backends.tree.attention import (
    BlocksPass,
    PrefillPass,
    ResumedPass,
    TreePass,
    as_shared,
)
from valuetree.decode.backends.tree.memory import PromptMemory
from valuetree.decode.backends.tree.readers import Span
from valuetree.decode.prefix import Prefix, Task
from valuetree.models.attention import IMPLEMENTATION, Pass, layer_windows, run_rows
from valuetree.models.critics import CriticModel
from valuetree.models.inference import for_inference
from valuetree.models.structure import backbone
from valuetree.models.texts import read_packed
from valuetree.runtime.batching import by_length, even_slices, sizes_for

# A shared prefix's token takes one score in each row, where a path's may be copied whole.
_SHARED_WEIGHT = 1 / 8
_FEWEST_ROWS = 16


class TreeRunner(Runner):
    """The back end for plain and sliding-window attention, which reads only each new token."""

    def __init__(self, model: Any, critic: CriticModel | None = None) -> None:
        self._windows = layer_windows(backbone(model).config)
        super().__init__(for_inference(model), critic)
        self.body.config._attn_implementation = IMPLEMENTATION
        self._measure()
        self.kind = BackendFactory(TreeRunner, read_packed, self.width, fast_layers=True)
        if ("k", len(self._windows) - 1) not in self.cache.stores:
            raise NotImplementedError(
                "its attention does not go through transformers' AttentionInterface"
            )
        self.clear()

    @torch.inference_mode()
    def likeness(self, prefixes: Sequence[Prefix]) -> Tensor:
        """Compares along each path as attention does, and then with the shared prefixes."""
        states = F.normalize(self.hidden(prefixes), dim=1)
        tree = self._tree_pass(prefixes)
        hidden = self.cache.stores["hidden"]
        dots = tree.plan(None, 1, hidden).paths.dots(states[:, None], hidden)[:, 0]
        norms = self.cache.stores["norm"][self._tensor(tree.paths), 0, 0]
        earlier = self._tensor(np.arange(tree.paths.shape[1]) < tree.lengths[:, None] - 1)
        best = (dots / norms).where(earlier, -1).amax(1)
        for kv, _, start, end in tree.spans:
            prompt = hidden[self._tensor(kv.slots), 0] if isinstance(kv, Block) else kv["hidden"]
            cosines = states[start:end] @ F.normalize(prompt, dim=1).T
            best[start:end] = best[start:end].maximum(cosines.amax(1))
        return best.float()

    @torch.inference_mode()
    def run(self, prefixes: Sequence[Prefix]) -> None:
        """Read the prefixes, and any of their ancestors that are new, parents first."""
        by_task: defaultdict[Task, list[Prefix]] = defaultdict(list)
        for leaf in prefixes:
            if self.cache not in leaf.slots:
                by_task[leaf.task] += self._assign_slots(leaf)
        # A prompt's rows stay together, so that few parts of a pass read its shared prefix.
        unread = [prefix for rows in by_task.values() for prefix in rows]
        if not unread:
            return
        self.cache.link(self._slots(unread))
        long_prompts = [task for task in by_task if self._shared(task)]
        self._prefill([task for task in long_prompts if self._shared_kv(task) is None])
        short_prompts = self._whole_prompts(by_task) if self.memory else []
        recalled = {prefix for prompt in short_prompts for prefix in self._recall(prompt)}
        unread = [prefix for prefix in unread if prefix not in recalled]
        longest = max(map(self._place, unread)) + 1
        longest += int(_SHARED_WEIGHT * max(map(self._shared, by_task)))
        sizes = sizes_for(self.device)
        most_rows = min(sizes.tree_rows, max(sizes.path_positions // longest, _FEWEST_ROWS))
        for part in even_slices(len(unread), most_rows):
            self._read(unread[part])
        for prompt in short_prompts:
            self._memorise(prompt)

    def remember_prompts(self, positions: int) -> None:
        """Keep the states of recent prompts, through any `clear`, for those that begin alike."""
        self.memory = None if self.last_token_only else PromptMemory(positions)

    def _whole_prompts(self, new_rows: dict[Task, list[Prefix]]) -> list[list[Prefix]]:
        """The positions of each prompt that has no shared prefix, and of which nothing is read."""
        return [
            rows[: len(task.ids)]
            for task, rows in new_rows.items()
            if rows and rows[0].parent is None and not task.shared
        ]

    def _recall(self, prompt: list[Prefix]) -> list[Prefix]:
        """Fill the slots of a prompt's first positions from memory, and return those."""
        assert self.memory is not None, "only a runner with a memory recalls"
        count, states = self.memory.recall([prefix.token for prefix in prompt[:-1]])
        slots = self._tensor(self._slots(prompt)[:count])
        for name, each in states.items():
            self.cache.write(name, slots, each)
        return prompt[:count]

    def _memorise(self, prompt: list[Prefix]) -> None:
        assert self.memory is not None, "only a runner with a memory memorises"
        slots = self._tensor(self._slots(prompt))
        states = {name: store[slots.to(store.device)] for name, store in self.cache.stores.items()}
        self.memory.keep([prefix.token for prefix in prompt], states)

    def _read(self, prefixes: Sequence[Prefix]) -> None:
        tree = self._tree_pass(prefixes)
        inputs = [[prefix.token for prefix in prefixes], list(map(self._position, prefixes))]
        tokens, positions = self._tensor(inputs)  # In one transfer.
        hidden = self._forward(tokens, positions, tree)[:, None]
        self.cache.write("hidden", tree.slots, hidden)
        self.cache.write("norm", tree.slots, hidden.norm(dim=2, keepdim=True))
        generated = sum(prefix.depth > 0 for prefix in prefixes)
        self.counters.generated += generated
        self.counters.prefill += len(prefixes) - generated

    def _prefill(self, tasks: Sequence[Task]) -> None:
        """Read shared prefixes: together where launches cost, and otherwise with no padding."""
        if self.memory:
            for task in tasks:  # One at a time, so that each can use what the last one read.
                self._prefill_from(self.memory, task)
            return
        lengths = [task.shared for task in tasks]
        self.counters.prefill += sum(lengths)
        if sizes_for(self.device).launches_cost:
            for batch in by_length(lengths, self.device):
                self._prefill_together([tasks[index] for index in batch])
        else:
            for task in tasks:
                self._prefill_alone(task)

    def _prefill_alone(self, task: Task) -> None:
        prefill = PrefillPass()
        positions = self._tensor(np.arange(task.shared))
        hidden = self._forward(self._tensor(task.ids[:-1]), positions, prefill)
        self.cache.shared[task] = {**prefill.kv, "hidden": hidden}

    def _prefill_from(self, memory: PromptMemory, task: Task) -> None:
        ids = task.ids[:-1]
        count, states = memory.recall(ids)
        if count < len(ids):
            resumed = ResumedPass(states)
            positions = self._tensor(np.arange(count, len(ids)))
            hidden = self._forward(self._tensor(ids[count:]), positions, resumed)[:, None]
            resumed.extend("hidden", hidden)
            resumed.extend("norm", hidden.norm(dim=2, keepdim=True))
            states = resumed.states
            memory.keep(ids, states)
            self.counters.prefill += len(ids) - count
        if sizes_for(self.device).launches_cost:
            block = self.cache.blocks[task] = Block(self.cache, task.shared)
            slots = self._tensor(block.slots)
            for name, each in states.items():
                self.cache.write(name, slots, each)
            return
        shared: SharedKV = {"hidden": states["hidden"][:, 0]}
        for layer in range(len(self._windows)):
            shared |= as_shared(layer, states["k", layer], states["v", layer])
        self.cache.shared[task] = shared

    def _prefill_together(self, tasks: Sequence[Task]) -> None:
        blocks = {task: Block(self.cache, task.shared) for task in tasks}
        self.cache.blocks.update(blocks)
        prefill = BlocksPass(self.cache, list(blocks.values()), self.device)
        tokens = self._tensor(np.concatenate([task.ids[:-1] for task in tasks]))
        hidden = self._forward(tokens, prefill.positions, prefill)
        self.cache.write("hidden", prefill.slots, hidden[:, None])

    def _shared_kv(self, task: Task) -> Block | SharedKV | None:
        return self.cache.blocks.get(task) or self.cache.shared.get(task)

    def _tree_pass(self, prefixes: Sequence[Prefix]) -> TreePass:
        spans = []
        start = 0
        for task, same in groupby(prefixes, lambda prefix: prefix.task):
            end = start + len(list(same))
            if self._shared(task):
                spans.append(Span(self._shared_kv(task), task.shared, start, end))
            start = end
        slots = self._slots(prefixes)
        lengths = np.array([self._place(prefix) + 1 for prefix in prefixes])
        paths = self.cache.paths(slots, lengths)
        return TreePass(self.cache, self._tensor(slots), paths, lengths, spans)

    def _forward(self, tokens: Tensor, positions: Tensor, layout: Pass) -> Tensor:
        return run_rows(self.body, tokens, positions, layout, self._windows)

    def _place(self, prefix: Prefix) -> int:
        """Where it stands in its path, which starts after the shared prefix."""
        return self._position(prefix) - self._shared(prefix.task)
