"""Models that read whole texts in batches, and sentence encoders among them."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModel

from valuetree.errors import ValuetreeError
from valuetree.models.cpu import speed_up
from valuetree.models.loading import find_file, load_model, load_tokenizer
from valuetree.models.overflow import Overflow
from valuetree.models.structure import backbone, digest, scorer_window, unwrapped
from valuetree.runtime.batching import by_length, padded
from valuetree.runtime.console import progress
from valuetree.runtime.settings import Runtime

_POOLINGS = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "mean": lambda states: states.mean(0),
    "max": lambda states: states.amax(0),
}


class Reader:
    """A frozen model, which it takes over, and its tokenizer. `rows` counts the tokens read."""

    def __init__(
        self, name: str, model: Any, runtime: Runtime, batch_size: int | None = None
    ) -> None:
        self.name = name
        self.batch_size = batch_size
        self.rows = 0
        self.fingerprint = digest(model)
        self.signature = digest(model, dtype=torch.bfloat16)
        self.tokenizer = load_tokenizer(name, runtime)
        self.model = unwrapped(model)
        speed_up(self.model)
        self.window = scorer_window(self.model, self.tokenizer)

    @cached_property
    def overflow(self) -> Overflow:
        """Where its user counts the texts that were cut."""
        return Overflow(self.name, self.window)

    def states(
        self, texts: Sequence[Sequence[int]], label: str | None
    ) -> Iterator[tuple[list[int], Any]]:
        """Batches of indices into `texts`, each with the model's output. `label` shows progress."""
        lengths = [len(text) for text in texts]
        self.rows += sum(lengths)
        shown = progress(label, len(texts)) if label else nullcontext(lambda done: None)
        with shown as advance:
            for batch in by_length(lengths, self.model.device, self.batch_size):
                inputs = padded([texts[index] for index in batch], self.model.device)
                yield batch, backbone(self.model)(**inputs, use_cache=False)
                advance(len(batch))


class SentenceEncoder(Reader):
    """Embeds a text as one vector, pooled as the encoder was trained to."""

    def __init__(self, name: str, runtime: Runtime, batch_size: int | None = None) -> None:
        super().__init__(name, load_model(name, runtime, AutoModel), runtime, batch_size)
        own_window = _stored(name, "sentence_bert_config.json").get("max_seq_length")
        self.window = min(self.window, own_window or self.window)
        self.pooling = _pooling_of(name)

    @torch.inference_mode()
    def cosines(
        self, pairs: Sequence[tuple[str, str]], label: str | None = None
    ) -> tuple[list[float], list[bool]]:
        """The cosine of each pair of texts, and whether either was cut."""
        texts = list(dict.fromkeys(text for pair in pairs for text in pair))
        encoded = self.tokenizer(texts, truncation=True, max_length=self.window)
        encodings = zip(texts, encoded.encodings or [], strict=False)
        cut = {text for text, encoding in encodings if encoding.overflowing}
        vectors = {}
        for batch, output in self.states(encoded.input_ids, label):
            for row, index in enumerate(batch):
                pooled = self._pooled(output, row, len(encoded.input_ids[index]))
                vectors[texts[index]] = pooled.float().cpu()
        cosines = [F.cosine_similarity(vectors[one], vectors[other], dim=0) for one, other in pairs]
        return list(map(float, cosines)), [not cut.isdisjoint(pair) for pair in pairs]

    def _pooled(self, output: Any, row: int, length: int) -> torch.Tensor:
        if self.pooling == "pooler":
            return output.pooler_output[row]
        return _POOLINGS[self.pooling](output.last_hidden_state[row, :length])


def _stored(name: str, filename: str) -> Any:
    path = find_file(name, filename)
    return json.loads(Path(path).read_text()) if path else {}


def _pooling_of(name: str) -> str:
    """As its sentence-transformers config says. Without one: SimCSE's pooler, or the mean."""
    stored = _stored(name, "1_Pooling/config.json")
    flagged = [key.removeprefix("pooling_mode_") for key, on in stored.items() if on is True]
    modes = [re.sub("_tokens?$", "", key) for key in flagged if key != "include_prompt"]
    mode = stored.get("pooling_mode") or " and ".join(modes)
    layers = {module["type"].rpartition(".")[2] for module in _stored(name, "modules.json")}
    unknown = sorted(layers - {"Transformer", "Pooling", "Normalize"})
    if mode and str(mode) not in _POOLINGS:
        unknown.append(f"{mode} pooling")
    if unknown:
        raise ValuetreeError(f"{name} uses {unknown[0]}, which is not supported: choose another")
    return mode or ("pooler" if "simcse" in name.lower() else "mean")
