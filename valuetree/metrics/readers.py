"""The models that read finished texts: for perplexity, coherence and MAUVE's features."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from valuetree.models.cpu import for_inference
from valuetree.models.loading import find_file, load_lm, load_model, load_tokenizer
from valuetree.models.structure import backbone, project, window_of
from valuetree.runtime.batching import by_length, logit_slices, padded
from valuetree.runtime.console import progress
from valuetree.runtime.settings import MAX_TOKENS, Runtime
from valuetree.storage.generations import Row


class Reader:
    def __init__(self, name: str, model: Any, runtime: Runtime, batch_size: int | None) -> None:
        self.name, self.batch_size = name, batch_size
        self.tokenizer, self.model = load_tokenizer(name, runtime), for_inference(model)
        self.window = window_of(model.config, self.tokenizer) or MAX_TOKENS

    def states(self, texts: Sequence[Sequence[int]], label: str) -> Iterator[tuple[list[int], Any]]:
        """Batches of indices into `texts`, each with the model's output."""
        with progress(label, len(texts)) as advance:
            for batch in by_length(list(map(len, texts)), self.model.device, self.batch_size):
                inputs = padded([texts[i] for i in batch], self.model.device)
                yield batch, backbone(self.model)(**inputs, use_cache=False)
                advance(len(batch))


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


class SentenceEncoder(Reader):
    """Pools as the encoder was trained to: by its sentence-transformers config, SimCSE's pooler, or the mean."""

    def __init__(self, name: str, runtime: Runtime, batch_size: int | None = None) -> None:
        super().__init__(name, load_model(name, runtime, "AutoModel"), runtime, batch_size)
        self.pooling = "pooler" if "simcse" in name.lower() else "mean"
        if config := find_file(name, "1_Pooling/config.json"):
            stored = json.loads(Path(config).read_text())
            self.pooling = (
                "cls" if stored.get("pooling_mode_cls_token") or stored.get("pooling_mode") == "cls" else "mean"
            )

    @torch.inference_mode()
    def coherences(self, rows: Sequence[Row]) -> dict[str, Any]:
        """The cosine of each prompt and completion, and how many texts were cut."""
        texts = list(dict.fromkeys(text for row in rows for text in (row.prompt.text, row.completion)))
        encoded = self.tokenizer(texts, truncation=True, max_length=self.window)
        embeddings = {}
        for batch, output in self.states(encoded.input_ids, "coherence"):
            for n, index in enumerate(batch):
                states = output.last_hidden_state[n, : 1 if self.pooling == "cls" else len(encoded.input_ids[index])]
                embeddings[texts[index]] = (
                    (output.pooler_output[n] if self.pooling == "pooler" else states.mean(0)).float().cpu()
                )
        cosines = [
            float(F.cosine_similarity(embeddings[row.prompt.text], embeddings[row.completion], dim=0)) for row in rows
        ]
        return {"values": cosines, "cut": sum(bool(each.overflowing) for each in encoded.encodings or [])}
