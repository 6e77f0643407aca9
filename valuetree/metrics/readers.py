"""The language model that reads finished texts, for perplexity and MAUVE's features."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from valuetree.models.adapters import load_lm
from valuetree.models.encoders import Reader
from valuetree.models.structure import project
from valuetree.runtime.batching import logit_slices
from valuetree.runtime.settings import Runtime
from valuetree.storage.generations import Row


class LanguageReader(Reader):
    def __init__(self, name: str, runtime: Runtime, batch_size: int | None = None) -> None:
        super().__init__(name, load_lm(name, runtime), runtime, batch_size)
        self._features: dict[tuple[int, ...], Tensor] = {}

    @torch.inference_mode()
    def perplexities(self, rows: Sequence[Row]) -> dict[str, Any]:
        """Of each completion given its prompt (None if it is empty), and how many texts were cut from the left."""
        texts, counts, cut = [], [], 0
        for row in rows:
            encoded = self.tokenizer(row.prompt.text + row.completion, return_offsets_mapping=True, verbose=False)
            ids, count = encoded.input_ids, sum(end > len(row.prompt.text) for _, end in encoded.offset_mapping)
            if count == len(ids):  # Nothing comes before the completion.
                start = self.tokenizer.bos_token_id
                ids = [self.tokenizer.eos_token_id if start is None else start, *ids]
            cut += len(ids) > self.window
            texts.append(ids[-self.window :])
            counts.append(min(count, len(texts[-1]) - 1))
        found: list[float | None] = [None] * len(rows)
        for batch, output in self.states(texts, "perplexity"):
            spans = [slice(len(texts[i]) - counts[i] - 1, len(texts[i]) - 1) for i in batch]
            hidden = torch.cat([states[span] for states, span in zip(output.last_hidden_state, spans, strict=True)])
            tokens = [token for i in batch for token in texts[i][len(texts[i]) - counts[i] :]]
            targets = torch.tensor(tokens, dtype=torch.long, device=hidden.device)
            losses = torch.empty(len(targets), dtype=torch.float64)
            for part in logit_slices(len(targets), hidden.device):
                losses[part] = F.cross_entropy(project(self.model, hidden[part]), targets[part], reduction="none").cpu()
            for index, own in zip(batch, losses.split([counts[i] for i in batch]), strict=True):
                found[index] = float(own.mean().exp()) if len(own) else None
        return {"values": found, "cut": cut}

    @torch.inference_mode()
    def features(self, texts: Sequence[Sequence[int]]) -> Tensor:
        """The last hidden state of each text. Remembered, since a table's rows share their references."""
        new = [ids for ids in dict.fromkeys(map(tuple, texts)) if ids not in self._features]
        for batch, output in self.states(new, "mauve"):
            for n, index in enumerate(batch):
                self._features[new[index]] = output.last_hidden_state[n, len(new[index]) - 1].float().cpu().clone()
        return torch.stack([self._features[tuple(ids)] for ids in texts])
