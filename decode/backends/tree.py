"""The back end for plain and sliding-window attention, which reads each position once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from valuetree.decode.backends.device_passes import DevicePasses
from valuetree.decode.backends.graphs import group_experts
from valuetree.decode.backends.host_passes import CpuPass, PromptsPass, ResumedPass, Span
from valuetree.decode.backends.kernels import Kernel
from valuetree.decode.backends.pool import Block
from valuetree.decode.backends.recent_prompts import RecentPrompts
from valuetree.decode.backends.runner import Runner
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Prefix
from valuetree.models.attention import Pass, layer_windows, run_rows, use_our_attention
from valuetree.models.critics import CriticModel
from valuetree.models.inference import for_inference
from valuetree.models.structure import backbone
from valuetree.runtime.batching import by_length, even_slices, sizes_for
from valuetree.runtime.transfers import upload

_LONG_PROMPT = 64  # On a CPU, the rows below a longer prompt read it together.
_LONG_PROMPT_WEIGHT = 1 / 8  # Such a prompt's token takes one score in a row, and is not copied.
_FEWEST_ROWS = 16


class TreeMode(NamedTuple):
    """How tree positions are read. `verified` takes the fastest way that is seen to work."""

    kernel: Kernel | None = None
    """With none, the host lays out each pass, which suits only a CPU."""
    graphs: bool = False
    on_trial: bool = False
    """If set, a pass raises where it would otherwise go on in a slower way."""


class TreeRunner(Runner):
    """Runs a model with our attention, on rows from anywhere in the trees."""

    _recent: RecentPrompts | None

    def __init__(self, model: Any, critic: CriticModel | None = None, *, mode: TreeMode) -> None:
        self.mode = mode
        self.runs_ahead = mode.kernel is not None
        self._windows = layer_windows(backbone(model).config)
        super().__init__(for_inference(model), critic)
        use_our_attention(self.body)
        if mode.graphs:
            group_experts(self.body.config)
        self._measure()
        if ("k", len(self._windows) - 1) not in self.pool.stores:
            raise NotImplementedError(
                "its attention does not go through transformers' AttentionInterface"
            )
        self.clear()

    @property
    def kind(self) -> Callable[[Any], Runner]:
        """This back end in this mode, for other models of the same architecture."""
        return partial(TreeRunner, mode=self.mode)

    @property
    def description(self) -> str:
        """Its kernel, and whether it replays graphs."""
        return f"tree, {self._passes.description}" if self._passes else "tree"

    @torch.inference_mode()
    def run(self, prefixes: Sequence[Prefix], pending: Tensor | None = None) -> None:
        """Read the prefixes, and any of their ancestors that are new. It may return early."""
        unread = self._unread(prefixes)
        if not unread:
            return
        self._wait()
        roots = [prefix for prefix in unread if prefix.parent is None]
        if roots:
            self.read_ahead([root.task for root in roots])
            for root in roots:
                root.slots[self.pool.owner] = int(self.pool.blocks[root.task].slots[-1])
            unread = [prefix for prefix in unread if prefix.parent]
        if not unread:
            return
        self.counters.generated += len(unread)
        lengths = self._lengths(unread)
        slots = self._place(unread, int(lengths.max()))
        tokens = np.array([prefix.token for prefix in unread])
        if self._passes:
            self._passes.run(self._forward, tokens, slots, lengths, pending)
        else:
            self._run_on_cpu(unread, tokens, slots, lengths)

    @torch.inference_mode()
    def read_ahead(self, tasks: Sequence[Task], length: int | None = None) -> None:
        """Read the prompts, or their first `length` tokens."""
        self._wait()
        # With a memory they go one at a time, so that each can use what the last one read.
        for group in ([task] for task in tasks) if self._recent else [tasks]:
            self._read_prompts(group, length)

    def remember_prompts(self, positions: int) -> None:
        """Keep recent prompts' slots for later prompts that begin alike."""
        if positions and not self.last_token_only:
            self._recent = RecentPrompts(self.pool, positions)

    def reserve(self, positions: int, most: int | None = None) -> None:
        """Recent prompts have room of their own."""
        self._wait()
        room = self._recent.room if self._recent else 0
        super().reserve(positions + room, most and most + room)

    def clear(self) -> None:
        """Forget every prefix and recent prompt, and keep the pool."""
        self._wait()
        super().clear()
        self.remember_prompts(self._recent.room if self._recent else 0)

    def rest(self) -> None:
        """Recent prompts need the pool too."""
        if not self._recent:
            super().rest()

    def _new_pool(self) -> None:
        self._recent = None
        self._passes: DevicePasses | None = None
        super()._new_pool()
        kernel, graphs, on_trial = self.mode
        if kernel:
            self._passes = DevicePasses(self.pool, self.device, kernel, graphs, on_trial)

    def _wait(self) -> None:
        if self._passes:
            self._passes.wait()

    def _states(self, slots: np.ndarray) -> Tensor:
        self._wait()
        return super()._states(slots)

    def _forward(self, tokens: Tensor, positions: Tensor, slots: Tensor, layout: Pass) -> None:
        self._keep_states(slots, run_rows(self.body, tokens, positions, layout, self._windows))

    def _read_prompts(self, tasks: Sequence[Task], length: int | None) -> None:
        """Their first chunks share passes. A prompt's later chunks each have their own."""
        chunk = sizes_for(self.device).prompt_chunk
        prompts = {task: self._prompt(task)[:length] for task in tasks}
        blocks = {task: self._block(task) for task in tasks}
        self.counters.prefill += sum(max(len(prompts[t]) - blocks[t].read, 0) for t in prompts)
        new = [
            (blocks[task], ids[:chunk]) for task, ids in prompts.items() if not blocks[task].read
        ]
        for batch in by_length([len(ids) for _, ids in new], self.device):
            own = [new[index] for index in batch]
            layout = PromptsPass(self.pool, [b.slots[: len(ids)] for b, ids in own], self.device)
            tokens = upload(np.concatenate([ids for _, ids in own]), self.device)
            self._forward(tokens, layout.positions, layout.slots, layout)
            for block, ids in own:
                block.read = len(ids)
        for task, ids in prompts.items():
            self._read_rest(blocks[task], ids, chunk)
            if self._recent and len(ids) == len(task.ids):
                self._remember(self._recent, task, blocks[task])

    def _read_rest(self, block: Block, ids: Sequence[int], chunk: int) -> None:
        for start in range(block.read, len(ids), chunk):
            end = min(start + chunk, len(ids))
            layout = ResumedPass(self.pool, block.slots[:end], start, self.device)
            self._forward(
                upload(ids[start:end], self.device), layout.positions, layout.slots, layout
            )
            block.read = end

    def _remember(self, recent: RecentPrompts, task: Task, block: Block) -> None:
        if self._states(block.slots).isfinite().all():  # NaN spreads to a pass's earlier tokens.
            recent.keep(task.ids, task.cache_salt, block.slots)

    def _block(self, task: Task) -> Block:
        if task not in self.pool.blocks:
            ids = self._prompt(task)
            known = self._recent.recall(ids, task.cache_salt) if self._recent else np.zeros(0, int)
            adjacent = not self._passes and len(ids) > _LONG_PROMPT
            block = self.pool.blocks[task] = self.pool.new_block(len(ids), known, adjacent)
            if self._passes:
                self._passes.note(block.slots[block.read :])
        return self.pool.blocks[task]

    def _run_on_cpu(
        self, prefixes: Sequence[Prefix], tokens: np.ndarray, slots: np.ndarray, lengths: np.ndarray
    ) -> None:
        """A long prompt's rows stay together, so that few parts of the pass read it."""
        by_prompt: defaultdict[Task | None, list[int]] = defaultdict(list)
        if lengths.max() > _LONG_PROMPT:
            for row, prefix in enumerate(prefixes):
                is_long = len(self._prompt(prefix.task)) > _LONG_PROMPT
                by_prompt[prefix.task if is_long else None].append(row)
        order = [row for rows in by_prompt.values() for row in rows] or slice(None)
        prompts = [task for task, rows in by_prompt.items() for _ in rows]
        tokens, slots, lengths = tokens[order], slots[order], lengths[order]
        apart = np.array([len(task.ids) if task else 0 for task in prompts] or 0)
        own = lengths - apart
        sizes = sizes_for(self.device)
        fitting = sizes.path_positions // int(own.max() + _LONG_PROMPT_WEIGHT * apart.max())
        for part in even_slices(len(slots), min(sizes.tree_rows, max(fitting, _FEWEST_ROWS))):
            layout = CpuPass(self.pool, slots[part], own[part], self._spans(prompts[part]))
            positions = torch.from_numpy(lengths[part] - 1)
            self._forward(torch.from_numpy(tokens[part]), positions, layout.slots, layout)

    def _spans(self, prompts: Sequence[Task | None]) -> list[Span]:
        spans = []
        start = 0
        for task, rows in groupby(prompts):
            end = start + len(list(rows))
            if task:
                spans.append(Span(slice(start, end), self.pool.blocks[task].slots))
            start = end
        return spans
