"""Rewards from sequence classifiers: a label's probability, a scalar, or a zero-shot choice."""

from collections.abc import Sequence
from itertools import groupby, repeat
from typing import Any

import torch
from torch import Tensor
from transformers import BatchEncoding

from valuetree.data.text import refuse_half_characters
from valuetree.errors import ValuetreeError
from valuetree.models.classifiers import load_classifier
from valuetree.models.cpu import narrow_last_layer
from valuetree.models.encoders import Reader
from valuetree.models.tokenization import render_chat
from valuetree.rewards.reward import RewardInput, Score
from valuetree.rewards.terms import Term
from valuetree.runtime.batching import by_length, padded
from valuetree.runtime.console import warn
from valuetree.runtime.settings import Runtime


def encode_text(
    tokenizer: Any,
    window: int,
    sample: RewardInput,
    hypothesis: str | None = None,
    whose: str = "the model's",
) -> BatchEncoding:
    """A text as a classifier reads it, in `fit-reward` and ever after."""
    prompt = sample.prompt
    refuse_half_characters(sample.completion, f"the completion of {prompt.where}")
    templated = bool(tokenizer.chat_template) and not isinstance(prompt.content, str)
    text = prompt.text + sample.completion
    if templated:
        text = render_chat(tokenizer, prompt, sample.completion, whose)
    encoded = tokenizer(
        text,
        hypothesis,
        truncation="only_first",
        max_length=window,
        add_special_tokens=not templated,
    )
    return encoded if encoded.input_ids else tokenizer(tokenizer.eos_token or " ")


def was_cut(encoded: BatchEncoding) -> bool:
    """Whether the text overflowed the window."""
    return bool(encoded.encodings and encoded.encodings[0].overflowing)


class Classifier(Reader):
    """`classifier:`, `zero-shot:` and `model:`, which differ in how they read the same logits."""

    def __init__(self, term: Term, runtime: Runtime) -> None:
        super().__init__(term.target, load_classifier(term.target, runtime), runtime)
        self.term = term
        self.tokenizer.truncation_side = "left"  # The completion is at the end.
        self._index = self._label_index()
        self._has_warned = False
        if "ForSequenceClassification" in type(self.model).__name__:
            narrow_last_layer(self.model)
        # A decoder finds its last token by the pad id. Without one, a batch's texts are one length.
        config = self.model.config.get_text_config()
        self._pad = getattr(config, "pad_token_id", None)
        if self._pad is None:
            config.pad_token_id = -1

    def __call__(self, samples: Sequence[RewardInput]) -> list[Score]:
        """A rating as it is, an independent label's sigmoid, or a class's share of the softmax."""
        self._warn_of_plain_prompts(samples)
        index = self._index
        problem = self.model.config.problem_type
        if self.term.kind == "zero-shot":  # The classes compete by how strongly each is implied.
            labels = map(str.strip, self.term.detail.split(","))
            results = [self._logits(samples, f"This example is {label}.") for label in labels]
            logits = torch.stack([each[:, index] for each, _ in results], dim=1)
            cut, index, problem = results[0][1], 0, None
        else:
            logits, cut = self._logits(samples)
        self.overflow.count(cut)
        own = logits[:, index]
        if self.term.kind == "model" or problem == "regression":
            return list(map(Score, own.tolist(), repeat(None), cut))
        if problem == "multi_label_classification" or logits.shape[1] == 1:
            return list(map(Score, own.sigmoid().tolist(), (own >= 0).tolist(), cut))
        goals = logits.argmax(1) == index
        return list(map(Score, logits.softmax(1)[:, index].tolist(), goals.tolist(), cut))

    def _label_index(self) -> int:
        names = self.model.config.id2label
        known = ", ".join(names.values())
        if self.term.kind == "model":
            if len(names) != 1:
                remedy = f"choose one with classifier:{self.name}:LABEL"
                raise ValuetreeError(f"{self.name} has the labels {known}: {remedy}")
            return 0
        label = "entailment" if self.term.kind == "zero-shot" else self.term.detail
        indices = {name.lower(): int(index) for index, name in names.items()}
        if label.lower() not in indices:
            raise ValuetreeError(f"{self.name} has no label {label!r}; its labels are {known}")
        return indices[label.lower()]

    def _warn_of_plain_prompts(self, samples: Sequence[RewardInput]) -> None:
        is_plain = any(isinstance(prompt.content, str) and prompt.content for prompt, *_ in samples)
        if is_plain and self.tokenizer.chat_template and not self._has_warned:
            self._has_warned = True
            warn(
                f"the reward {self.term.text} has a chat template, which plain prompts do not go "
                "through: see --chat"
            )

    @torch.inference_mode()
    def _logits(
        self, samples: Sequence[RewardInput], hypothesis: str | None = None
    ) -> tuple[Tensor, list[bool]]:
        """Logits [samples, labels], and which texts were cut."""
        whose = f"the reward {self.term.text}'s"
        encoded = [
            encode_text(self.tokenizer, self.window, each, hypothesis, whose) for each in samples
        ]
        lengths = [len(each.input_ids) for each in encoded]
        self.rows += sum(lengths)
        device = self.model.device
        batches = by_length(lengths, device)
        if self._pad is None:
            batches = [
                list(same) for mixed in batches for _, same in groupby(mixed, lengths.__getitem__)
            ]
        logits = torch.empty(len(samples), self.model.config.num_labels)
        for batch in batches:
            inputs = padded([encoded[i].input_ids for i in batch], device, self._pad or 0)
            if "token_type_ids" in encoded[0]:
                kinds = [encoded[i].token_type_ids for i in batch]
                inputs["token_type_ids"] = padded(kinds, device)["input_ids"]
            found = self.model(**inputs).logits
            if found.ndim == 3:  # A token classifier judges a text at its end.
                found = found[range(len(batch)), [lengths[i] - 1 for i in batch]]
            logits[batch] = found.float().cpu()
        if not logits.isfinite().all():
            raise ValuetreeError(f"{self.name} returned NaN or infinity; try --dtype float32")
        return logits, list(map(was_cut, encoded))
