"""Models that read whole texts in batches, and sentence encoders among them."""

import json
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from valuetree.models.inference import for_inference
from valuetree.models.loading import find_file, load_model, load_tokenizer
from valuetree.models.structure import backbone, digest, scorer_window
from valuetree.runtime.batching import by_length, padded
from valuetree.runtime.console import progress
from valuetree.runtime.settings import Runtime


class Reader:
    def __init__(self, name: str, model: Any, runtime: Runtime, batch_size: int | None) -> None:
        self.name, self.batch_size, self.rows = name, batch_size, 0
        self.signature = digest(model, dtype=torch.bfloat16)
        self.tokenizer, self.model = load_tokenizer(name, runtime), for_inference(model)
        self.window = scorer_window(self.model, self.tokenizer)

    def states(self, texts: Sequence[Sequence[int]], label: str | None) -> Iterator[tuple[list[int], Any]]:
        """Batches of indices into `texts`, each with the model's output."""
        self.rows += sum(map(len, texts))
        with progress(label, len(texts)) if label else nullcontext(lambda done: None) as advance:
            for batch in by_length(list(map(len, texts)), self.model.device, self.batch_size):
                inputs = padded([texts[i] for i in batch], self.model.device)
                yield batch, backbone(self.model)(**inputs, use_cache=False)
                advance(len(batch))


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
    def cosines(self, pairs: Sequence[tuple[str, str]], label: str | None = None) -> tuple[list[float], list[bool]]:
        """The cosine of each pair of texts, and whether either was cut."""
        texts = list(dict.fromkeys(text for pair in pairs for text in pair))
        encoded = self.tokenizer(texts, truncation=True, max_length=self.window)
        cut = {text for text, each in zip(texts, encoded.encodings or [], strict=False) if each.overflowing}
        embeddings = {}
        for batch, output in self.states(encoded.input_ids, label):
            for n, index in enumerate(batch):
                states = output.last_hidden_state[n, : 1 if self.pooling == "cls" else len(encoded.input_ids[index])]
                pooled = output.pooler_output[n] if self.pooling == "pooler" else states.mean(0)
                embeddings[texts[index]] = pooled.float().cpu()
        cosines = [float(F.cosine_similarity(embeddings[one], embeddings[other], dim=0)) for one, other in pairs]
        return cosines, [bool(cut & set(pair)) for pair in pairs]
