"""Rewards from sequence classifiers: a label's probability, a scalar, or a zero-shot choice."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import BatchEncoding

from valuetree.data.text import refuse_half_characters
from valuetree.errors import ValuetreeError
from valuetree.models.classifiers import last_token_logits, load_classifier
from valuetree.models.cpu import narrow_last_layer, speed_up
from valuetree.models.loading import load_tokenizer
from valuetree.models.overflow import Overflow
from valuetree.models.structure import digest, scorer_window
from valuetree.models.tokenization import render_chat
from valuetree.rewards.reward import RewardInput, Score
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


class _Classifier:
    def __init__(self, name: str, model: str, runtime: Runtime) -> None:
        self.name = name
        self.rows = 0
        self._warned = False
        self.tokenizer = load_tokenizer(model, runtime)
        self.tokenizer.truncation_side = "left"  # The completion is at the end.
        self.model = load_classifier(model, runtime)
        self.fingerprint = digest(self.model)
        self.signature = digest(self.model, dtype=torch.bfloat16)
        speed_up(self.model)
        if "ForSequenceClassification" in type(self.model).__name__:
            narrow_last_layer(self.model)
        self.window = scorer_window(self.model, self.tokenizer)
        self.overflow = Overflow(f"the reward {name}", self.window)
        # A decoder finds its last token by the pad id. Without one, a batch's texts are one length.
        config = self.model.config.get_text_config()
        self.pad = getattr(config, "pad_token_id", None)
        if self.pad is None:
            config.pad_token_id = -1

    def label_index(self, label: str) -> int:
        names = self.model.config.id2label
        indices = {name.lower(): int(index) for index, name in names.items()}
        if label.lower() not in indices:
            known = ", ".join(names.values())
            raise ValuetreeError(
                f"the reward {self.name} has no label {label!r}; its labels are {known}"
            )
        return indices[label.lower()]

    @torch.inference_mode()
    def logits(
        self, samples: Sequence[RewardInput], hypothesis: str | None = None
    ) -> tuple[Tensor, list[bool]]:
        """Logits [samples, labels], and which texts were cut."""
        encoded = [self._encode(sample, hypothesis) for sample in samples]
        lengths = [len(each.input_ids) for each in encoded]
        device = self.model.device
        logits = torch.empty(len(samples), self.model.config.num_labels)
        for batch in self._batches(lengths):
            inputs = padded([encoded[i].input_ids for i in batch], device, self.pad or 0)
            if "token_type_ids" in encoded[0]:
                kinds = [encoded[i].token_type_ids for i in batch]
                inputs["token_type_ids"] = padded(kinds, device)["input_ids"]
            logits[batch] = last_token_logits(self.model, inputs).float().cpu()
        if not logits.isfinite().all():
            raise ValuetreeError(
                f"the reward {self.name} returned NaN or infinity; try --dtype float32"
            )
        self.rows += sum(lengths)
        return logits, list(map(was_cut, encoded))

    def _batches(self, lengths: list[int]) -> list[list[int]]:
        batches = by_length(lengths, self.model.device)
        if self.pad is not None:
            return batches
        return [list(same) for batch in batches for _, same in groupby(batch, lengths.__getitem__)]

    def _encode(self, sample: RewardInput, hypothesis: str | None) -> BatchEncoding:
        content = sample.prompt.content
        is_plain = isinstance(content, str) and content
        if is_plain and self.tokenizer.chat_template and not self._warned:
            self._warned = True
            warn(
                f"the reward {self.name} has a chat template, which plain prompts do not go "
                "through: see --chat"
            )
        whose = f"the reward {self.name}'s"
        return encode_text(self.tokenizer, self.window, sample, hypothesis, whose)


class LabelReward(_Classifier):
    """One label's output, read as the model's `problem_type` defines it."""

    def __init__(self, name: str, model: str, label: str, runtime: Runtime) -> None:
        super().__init__(name, model, runtime)
        self.index = self.label_index(label)

    def __call__(self, samples: Sequence[RewardInput]) -> list[Score]:
        """A rating as it is, an independent label's sigmoid, or a class's share of the softmax."""
        logits, cut = self.logits(samples)
        self.overflow.count(cut)
        own = logits[:, self.index]
        problem = self.model.config.problem_type
        if problem == "regression":
            return _ratings(own, cut)
        if problem == "multi_label_classification" or logits.shape[1] == 1:
            return _class_scores(torch.stack([own, torch.zeros_like(own)], dim=1), 0, cut)
        return _class_scores(logits, self.index, cut)


class ScalarReward(_Classifier):
    """The one output of a reward model."""

    def __init__(self, name: str, model: str, runtime: Runtime) -> None:
        super().__init__(name, model, runtime)
        if self.model.config.num_labels != 1:
            labels = ", ".join(self.model.config.id2label.values())
            raise ValuetreeError(
                f"{model} has the labels {labels}: choose one with classifier:{model}:LABEL"
            )

    def __call__(self, samples: Sequence[RewardInput]) -> list[Score]:
        """Score each text. There are no classes, and so there is no goal."""
        logits, cut = self.logits(samples)
        self.overflow.count(cut)
        return _ratings(logits[:, 0], cut)


class ZeroShotReward(_Classifier):
    """The probability of the first of some labels, by an entailment model."""

    def __init__(self, name: str, model: str, labels: Sequence[str], runtime: Runtime) -> None:
        super().__init__(name, model, runtime)
        self.hypotheses = [f"This example is {label}." for label in labels]
        self.entailment = self.label_index("entailment")

    def __call__(self, samples: Sequence[RewardInput]) -> list[Score]:
        """A softmax over how strongly each text implies each label."""
        results = [self.logits(samples, hypothesis) for hypothesis in self.hypotheses]
        entailments = torch.stack([logits[:, self.entailment] for logits, _ in results], dim=1)
        _, cut = results[0]
        self.overflow.count(cut)
        return _class_scores(entailments, 0, cut)


def _ratings(values: Tensor, cut: Sequence[bool]) -> list[Score]:
    pairs = zip(values.tolist(), cut, strict=True)
    return [Score(value, cut=is_cut) for value, is_cut in pairs]


def _class_scores(logits: Tensor, index: int, cut: Sequence[bool]) -> list[Score]:
    chances = logits.softmax(1)[:, index].tolist()
    goals = (logits.argmax(1) == index).tolist()
    return list(map(Score, chances, goals, cut))
