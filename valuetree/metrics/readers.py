"""The language model that reads finished texts, for perplexity and MAUVE's features."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from valuetree.metrics.scorecard import Measure
from valuetree.models.adapters import load_lm
from valuetree.models.encoders import Reader
from valuetree.models.loading import find_file
from valuetree.models.structure import project
from valuetree.runtime.batching import logit_slices
from valuetree.runtime.settings import Runtime
from valuetree.storage.generations import Generation


def model_stamp(model: str) -> str:
    """Changes when one of a model's files does, in its folder or on the hub."""
    config = find_file(model, "config.json") or find_file(model, "adapter_config.json")
    files = Path(config).parent.iterdir() if config else ()
    stats = {str(path): path.stat() for path in files if path.is_file()}
    listing = sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())
    return hashlib.sha256(repr(listing).encode()).hexdigest()[:16]


class _Text(NamedTuple):
    """A prompt and its completion, as much as fits the window."""

    ids: list[int]
    start: int
    """Where the completion's tokens begin. At least one token comes before."""
    cut: bool


class LanguageReader(Reader):
    """A causal model that scores texts and writes none."""

    def __init__(self, name: str, runtime: Runtime, batch_size: int | None = None) -> None:
        super().__init__(name, load_lm(name, runtime), runtime, batch_size)
        self._features: dict[tuple[int, ...], Tensor] = {}

    @torch.inference_mode()
    def perplexities(self, rows: Sequence[Generation]) -> Measure:
        """Of each completion given its prompt (None if it is empty), and how many were cut."""
        texts = [self._encode(row) for row in rows]
        found: list[float | None] = [None] * len(rows)
        for batch, output in self.states([text.ids for text in texts], "perplexity"):
            losses = self._losses([texts[index] for index in batch], output.last_hidden_state)
            for index, own in zip(batch, losses, strict=True):
                found[index] = float(own.mean().exp()) if len(own) else None
        return {"values": found, "cut": sum(text.cut for text in texts)}

    @torch.inference_mode()
    def features(self, texts: Sequence[Sequence[int]]) -> Tensor:
        """Each text's last hidden state. They are kept, as a table's rows share references."""
        new = [ids for ids in dict.fromkeys(map(tuple, texts)) if ids not in self._features]
        for batch, output in self.states(new, "mauve"):
            for states, index in zip(output.last_hidden_state, batch, strict=True):
                ids = new[index]
                self._features[ids] = states[len(ids) - 1].float().cpu().clone()
        return torch.stack([self._features[tuple(ids)] for ids in texts])

    def _encode(self, row: Generation) -> _Text:
        prompt = row.prompt.text
        whole = prompt + row.completion
        encoded = self.tokenizer(whole, return_offsets_mapping=True, verbose=False)
        ids = encoded.input_ids
        count = sum(end > len(prompt) for _, end in encoded.offset_mapping)
        if count == len(ids):  # Nothing comes before the completion.
            first = self.tokenizer.bos_token_id
            ids = [self.tokenizer.eos_token_id if first is None else first, *ids]
        kept = ids[-self.window :]
        return _Text(kept, max(len(kept) - count, 1), len(ids) > self.window)

    def _losses(self, texts: Sequence[_Text], states: Tensor) -> Sequence[Tensor]:
        """The loss of each completion's tokens, from `states` [texts, tokens, hidden]."""
        pairs = zip(states, texts, strict=True)
        hidden = torch.cat([own[text.start - 1 : len(text.ids) - 1] for own, text in pairs])
        tokens = [token for text in texts for token in text.ids[text.start :]]
        targets = torch.tensor(tokens, dtype=torch.long, device=hidden.device)
        losses = torch.empty(len(targets), dtype=torch.float64)
        for part in logit_slices(len(targets), hidden.device):
            logits = project(self.model, hidden[part])
            losses[part] = F.cross_entropy(logits, targets[part], reduction="none").cpu()
        return losses.split([len(text.ids) - text.start for text in texts])
