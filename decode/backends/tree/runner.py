"""A transformer that reads each tree position once and remembers it."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from valuetree.decode.backends.base import Counters
from valuetree.decode.backends.tree.attention import IMPLEMENTATION, Pass, PrefillPass, TextsPass, TreePass
from valuetree.decode.backends.tree.kv import KVCache
from valuetree.decode.backends.tree.readers import Span
from valuetree.decode.tree import Node, Prefix, Task
from valuetree.errors import ValuetreeError, brief
from valuetree.models.cpu import for_inference
from valuetree.models.critics import Critic
from valuetree.models.structure import backbone, project, twin, unwrapped
from valuetree.runtime.batching import even_slices, sizes_for

# Bounds a pass's temporary tensors, which grow with rows times path length. A shared prefix's tokens count for
# less: they take a score each, where a path's may be copied whole.
_ROWS_TIMES_LENGTH, _SHARED_WEIGHT = 2**17, 1 / 8


class TreeRunner:
    """A `Backend` on a snapshot of `model`: a language model, or a critic's backbone with that `critic`'s heads."""

    def __init__(self, model: Any, critic: Critic | None = None) -> None:
        self.critic, self.last_token_only = critic, False
        self.cache, self.counters = KVCache(), Counters()
        self.model = for_inference(model)
        self.body = backbone(self.model)
        self.device: torch.device = self.body.get_input_embeddings().weight.device
        try:
            self._windows = _layer_windows(self.body.config)
            self.body.config._attn_implementation = IMPLEMENTATION
            self.run([Node.root(Task([0], 1)).prefix])
            if ("k", len(self._windows) - 1) not in self.cache.stores:
                raise NotImplementedError("its attention does not go through transformers' AttentionInterface")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise _refusal(model, str(error) if isinstance(error, NotImplementedError) else brief(error)) from error
        self.width = self.cache.stores["hidden"].shape[2]
        self.position_bytes = self.cache.ancestors.nbytes + sum(store.nbytes for store in self.cache.stores.values())
        self.clear()

    def variant(self, critic: Critic | None = None, last_token_only: bool = False) -> "TreeRunner":
        """The same weights with a cache of its own. With `last_token_only` it reads only a prompt's last token."""
        other = copy.copy(self)
        other.critic, other.last_token_only = critic or self.critic, last_token_only
        other.cache, other.counters = KVCache(), Counters()
        return other

    @property
    def bytes_held(self) -> int:
        return self.cache.positions * self.position_bytes

    @torch.inference_mode()
    def reserve(self, positions: int) -> None:
        self.cache.reserve(positions)

    def clear(self) -> None:
        self.cache = KVCache()

    @torch.inference_mode()
    def logits(self, prefixes: Sequence[Prefix]) -> Tensor:
        self.counters.logits += len(prefixes)
        return project(self.model, self.hidden(prefixes))

    @torch.inference_mode()
    def values(self, prefixes: Sequence[Prefix]) -> Tensor:
        assert self.critic is not None, "only a critic has values"
        return self.critic.head(self.hidden(prefixes).float())[:, 0]

    @torch.inference_mode()
    def advantages(self, prefixes: Sequence[Prefix], tokens: Tensor) -> Tensor:
        assert self.critic is not None, "only a critic has advantages"
        return self.critic.advantages(self.hidden(prefixes), tokens)

    @torch.inference_mode()
    def hidden(self, prefixes: Sequence[Prefix]) -> Tensor:
        """Last-layer states [prefixes, width]."""
        self.run(prefixes)
        return self.cache.stores["hidden"][self._tensor([prefix.slots[self.cache] for prefix in prefixes]), 0]

    @torch.inference_mode()
    def likeness(self, prefixes: Sequence[Prefix]) -> Tensor:
        states = F.normalize(self.hidden(prefixes), dim=1)
        tree, hidden = self._tree_pass(prefixes), self.cache.stores["hidden"]
        reader = tree.plan(None, 1, hidden).paths
        norms = self.cache.stores["norm"][self._tensor(tree.paths), 0, 0]
        earlier = self._tensor(np.arange(tree.paths.shape[1]) < tree.lengths[:, None] - 1)
        best = (reader.dots(states[:, None], hidden)[:, 0] / norms).where(earlier, -1).amax(1)
        for kv, _, start, end in tree.spans:
            cosines = states[start:end] @ kv["hidden"].T / kv["norm"]
            best[start:end] = best[start:end].maximum(cosines.amax(1))
        return best.float()

    @torch.inference_mode()
    def run(self, prefixes: Sequence[Prefix]) -> None:
        """Read the prefixes, and those of their ancestors that have not been read, parents first."""
        cache = self.cache
        by_task: defaultdict[Task, list[Prefix]] = defaultdict(list)
        for leaf in prefixes:
            chain, prefix = [], leaf
            while prefix is not None and cache not in prefix.slots:
                chain.append(prefix)
                prefix = None if self.last_token_only and prefix.depth == 0 else prefix.parent  # type: ignore[assignment]
            parent = None if prefix is None else prefix.slots[cache]
            for prefix in reversed(chain):
                parent = prefix.slots[cache] = cache.take(parent)
                by_task[prefix.task].append(prefix)
        # A prompt's rows stay together, so that a pass cut in parts does not read its shared prefix in each.
        unread = [prefix for rows in by_task.values() for prefix in rows]
        if not unread:
            return
        cache.link(np.array([prefix.slots[cache] for prefix in unread]))
        longest = max(map(self._place, unread)) + 1 + int(_SHARED_WEIGHT * max(map(self._shared, by_task)))
        rows = min(sizes_for(self.device).tree_rows, max(_ROWS_TIMES_LENGTH // longest, 16))
        for part in even_slices(len(unread), rows):
            self._read(unread[part])

    def _read(self, prefixes: Sequence[Prefix]) -> None:
        tree = self._tree_pass(prefixes)
        tokens, positions = self._tensor([[prefix.token for prefix in prefixes], list(map(self._position, prefixes))])
        hidden = self._forward(tokens, positions, tree).transpose(0, 1)
        self.cache.write("hidden", tree.slots, hidden)
        self.cache.write("norm", tree.slots, hidden.norm(dim=2, keepdim=True))
        generated = sum(prefix.depth > 0 for prefix in prefixes)
        self.counters.generated += generated
        self.counters.prefill += len(prefixes) - generated

    def _prefill(self, task: Task) -> None:
        prefill = PrefillPass()
        hidden = self._forward(self._tensor(task.ids[: task.shared]), self._tensor(range(task.shared)), prefill)[0]
        self.cache.shared[task] = {**prefill.kv, "hidden": hidden, "norm": hidden.norm(dim=1)}
        self.counters.prefill += task.shared

    def _tree_pass(self, prefixes: Sequence[Prefix]) -> TreePass:
        spans, start = [], 0
        for task, same in groupby(prefixes, lambda prefix: prefix.task):
            end = start + len(list(same))
            if self._shared(task):
                if task not in self.cache.shared:
                    self._prefill(task)
                spans.append(Span(self.cache.shared[task], task.shared, start, end))
            start = end
        slots = [prefix.slots[self.cache] for prefix in prefixes]
        lengths = np.array([self._place(prefix) + 1 for prefix in prefixes])
        paths = self.cache.paths(np.array(slots), lengths)
        return TreePass(self.cache, self._tensor(slots), paths, lengths, spans)

    def _forward(self, tokens: Tensor, positions: Tensor, attention: Pass) -> Tensor:
        return _forward(self.body, tokens, positions, attention, self._windows)

    def _position(self, prefix: Prefix) -> int:
        return prefix.depth if self.last_token_only else len(prefix.task.ids) - 1 + prefix.depth

    def _place(self, prefix: Prefix) -> int:
        """Where it stands in its path, which starts after the shared prefix."""
        return self._position(prefix) - self._shared(prefix.task)

    def _shared(self, task: Task) -> int:
        return 0 if self.last_token_only else task.shared

    def _tensor(self, values: Any) -> Tensor:
        return torch.from_numpy(np.asarray(values)).to(self.device)


def read_texts(model: Any, texts: Sequence[Sequence[int]]) -> Tensor:
    """Last hidden states [tokens, width] of texts end to end, with gradients. The model keeps our attention."""
    body = backbone(model)
    body.config._attn_implementation = IMPLEMENTATION
    tokens = torch.tensor([token for text in texts for token in text], device=body.get_input_embeddings().weight.device)
    attention = TextsPass([len(text) for text in texts], tokens.device)
    return _forward(body, tokens, attention.positions, attention, _layer_windows(body.config))[0]


def _forward(body: Any, tokens: Tensor, positions: Tensor, attention: Pass, windows: list[int | None]) -> Tensor:
    return body(
        input_ids=tokens[None], position_ids=positions[None], use_cache=False, tree_pass=attention, tree_windows=windows
    ).last_hidden_state


def _layer_windows(config: Any) -> list[int | None]:
    """How far back each layer looks."""
    if config.is_encoder_decoder or not getattr(config, "is_causal", True) or not hasattr(config, "num_hidden_layers"):
        raise NotImplementedError("it is not a plain causal decoder")
    rope = getattr(config, "rope_parameters", None) or {}
    if any(
        each.get("rope_type") in ("dynamic", "longrope") for each in (rope, *rope.values()) if isinstance(each, dict)
    ):
        raise NotImplementedError(
            "its rotary embedding changes with the length of the text, so its KV cannot be shared"
        )
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    strange = set(kinds) - {"full_attention", "sliding_attention"}
    if strange:
        raise NotImplementedError(f"it has {', '.join(sorted(strange))} layers")
    return [window or None if kind == "sliding_attention" else None for kind in kinds]


def _refusal(model: Any, reason: str) -> ValuetreeError:
    model = unwrapped(model)
    return ValuetreeError(f"the engine cannot run {type(model).__name__} ({model.config.model_type}): {reason}")


@torch.inference_mode()
def verified(model: Any, critic: Critic | None = None) -> TreeRunner:
    """A runner that has been seen to equal the model's own forward pass, on two branches in two passes."""
    runner = TreeRunner(model, critic)
    root = Node.root(Task([3, 1, 4], 3))
    leaves = [root.child(1).child(5).prefix, root.child(2).child(6).prefix]
    runner.run([root.prefix])
    stock = unwrapped(twin(model))
    if getattr(stock.config, "attn_logit_softcapping", None):
        stock.config._attn_implementation = "eager"  # SDPA leaves the cap out.
    ids = torch.tensor([[3, 1, 4, 1, 5], [3, 1, 4, 2, 6]], device=runner.device)
    if critic is None:
        ours, theirs = runner.logits(leaves), stock(input_ids=ids, use_cache=False).logits[:, -1]
    else:
        ours, theirs = runner.hidden(leaves), stock.base_model(input_ids=ids, use_cache=False).last_hidden_state[:, -1]
    tolerance = 2e-3 if stock.get_input_embeddings().weight.dtype == torch.float32 else 0.15
    if not theirs.isfinite().all():
        raise ValuetreeError(f"{type(stock).__name__} gives NaN or infinity: check its weights, or try --dtype float32")
    if not (ours.float() - theirs).norm() <= tolerance * theirs.float().norm() + 1e-6:
        raise _refusal(model, "its output on a test tree differs from its own forward pass")
    runner.clear()
    return runner
