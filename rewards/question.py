"""`ask:MODEL:QUESTION`: the chance that a language model answers yes to a question about a text."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from math import exp
from typing import Literal, NamedTuple

import torch
from pydantic import AliasPath, BaseModel, Field
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM

from valuetree.data.chats import as_text
from valuetree.data.prompts import Prompt
from valuetree.data.text import refuse_half_characters
from valuetree.errors import ValuetreeError
from valuetree.models.adapters import load_lm
from valuetree.models.encoders import Reader
from valuetree.models.loading import adapter_config, load_model, load_model_config
from valuetree.models.structure import backbone, project
from valuetree.models.tokenization import render_chat
from valuetree.rewards.reward import RewardInput, Score
from valuetree.rewards.terms import Term
from valuetree.runtime.batching import by_length, padded
from valuetree.runtime.console import warn
from valuetree.runtime.endpoint import Endpoint, RefusedError
from valuetree.runtime.settings import Runtime

_REQUEST = "Text: {text}\n\nQuestion: {question} Answer yes or no."
_NO_THOUGHTS = {"enable_thinking": False}  # Or a reasoning model's first token is <think>.
_CHOICE = ("choices", 0)
_ENOUGH_TO_COMPARE = 8
_LEAST_RANGE = 0.05


class _Answer(NamedTuple):
    """The first token of the model's answer."""

    yes: float
    no: float
    """Its chance of being each word, in any spelling."""
    likeliest: str
    cut: bool = False


def _word(token: str) -> str:
    """Without its case, and without the space before it, however a tokenizer writes that."""
    return token.lstrip("▁Ġ").strip().lower()


def _shown(sample: RewardInput) -> str:
    """The text that the question is about. A chat's turns are marked with their speakers."""
    prompt, completion, _ = sample
    refuse_half_characters(completion, f"the completion of {prompt.where}")
    if isinstance(prompt.content, str):
        return prompt.content + completion
    answer = [] if prompt.ends_with_assistant else [{"role": "assistant"}]
    *earlier, last = [(each["role"], as_text([each])) for each in [*prompt.content, *answer]]
    turns = [f"{role.title()}: {said.strip()}" for role, said in earlier if said.strip()]
    return "\n\n".join([*turns, f"Assistant: {last[1]}{completion}"])


class _Question(ABC):
    """Turns answers into scores, and warns once of each way in which they may be worthless."""

    def __init__(self, term: Term) -> None:
        self.name = term.text
        self.question = term.detail
        self.rows = 0
        self._first_scores: dict[str, float] = {}
        self._has_strayed = False

    @abstractmethod
    def _answers(self, texts: Sequence[str]) -> list[_Answer]: ...

    def __call__(self, samples: Sequence[RewardInput]) -> list[Score]:
        """P(yes) / (P(yes) + P(no)), or a half if the model gives neither any chance."""
        texts = list(map(_shown, samples))
        answers = self._answers(texts)
        chances = [yes / (yes + no) if yes + no else 0.5 for yes, no, *_ in answers]
        self._warn_of_other_answers(answers)
        self._warn_if_alike(dict(zip(texts, chances, strict=True)))
        pairs = zip(chances, answers, strict=True)
        return [Score(chance, chance > 0.5, answer.cut) for chance, answer in pairs]

    def _warn_of_other_answers(self, answers: Sequence[_Answer]) -> None:
        others = [each.likeliest for each in answers if _word(each.likeliest) not in ("yes", "no")]
        if 4 * len(others) > len(answers) and not self._has_strayed:
            self._has_strayed = True
            warn(
                f"the reward {self.name} answered neither yes nor no for {len(others)} of "
                f"{len(answers)} texts, but began with {others[0]!r}: reword the question, or ask "
                "a model that follows instructions"
            )

    def _warn_if_alike(self, scores: dict[str, float]) -> None:
        first = self._first_scores
        if len(first) >= _ENOUGH_TO_COMPARE:
            return
        first |= scores
        low, high = min(first.values(), default=0), max(first.values(), default=0)
        if len(first) >= _ENOUGH_TO_COMPARE and high - low < _LEAST_RANGE:
            warn(
                f"the reward {self.name} scored its first {len(first)} texts all alike, from "
                f"{low:.2f} to {high:.2f}: if they differ, reword the question or ask another model"
            )


class LocalQuestion(_Question, Reader):
    """Asks a chat model, or an encoder-decoder such as flan-t5."""

    def __init__(self, term: Term, runtime: Runtime) -> None:
        model = term.target
        if not adapter_config(model) and load_model_config(model, runtime).is_encoder_decoder:
            loaded = load_model(model, runtime, AutoModelForSeq2SeqLM)
        else:
            loaded = load_lm(model, runtime)
        Reader.__init__(self, model, loaded, runtime)
        _Question.__init__(self, term)
        words = {number: _word(token) for token, number in self.tokenizer.get_vocab().items()}
        self._yes = sorted(number for number in words if words[number] == "yes")
        self._no = sorted(number for number in words if words[number] == "no")
        if not self._yes or not self._no:
            raise ValuetreeError(f"{model} has no single tokens for yes and no: ask another model")
        self._before, self._after = self._frame()
        self._room = self.window - len(self._before) - len(self._after)
        if self._room < 1:
            raise ValuetreeError(f"the question fills the window of {model}: shorten it")

    def _frame(self) -> tuple[list[int], list[int]]:
        """The tokens before and after each text."""
        tokenizer = self.tokenizer
        request = _REQUEST.format(text="<TEXT>", question=self.question)
        added = tokenizer("").input_ids
        start = [token for token in added[:1] if token == tokenizer.bos_token_id]
        end = []
        if self.model.config.is_encoder_decoder:
            end = added[len(start) :]
        elif tokenizer.chat_template:
            chat = Prompt([{"role": "user", "content": request}], template_options=_NO_THOUGHTS)
            start, request = [], render_chat(tokenizer, chat)
        else:
            request += "\nAnswer:"
        before, after = tokenizer(request.split(" <TEXT>", 1), add_special_tokens=False).input_ids
        return start + before, after + end

    @torch.inference_mode()
    def _answers(self, texts: Sequence[str]) -> list[_Answer]:
        # A text that spells out a special token must not end its turn, and answer for the model.
        plainly = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        ids = [self.tokenizer(f" {text}", **plainly).input_ids for text in texts]
        cut = [len(each) > self._room for each in ids]
        self.overflow.count(cut)
        requests = [self._before + each[-self._room :] + self._after for each in ids]
        self.rows += sum(map(len, requests))
        answers = {}
        for batch in by_length(list(map(len, requests)), self.model.device):
            chances = self._first_logits([requests[n] for n in batch]).float().softmax(1).cpu()
            if not chances.isfinite().all():
                raise ValuetreeError(f"the reward {self.name} returned NaN; try --dtype float32")
            for n, row in zip(batch, chances, strict=True):
                yes, no = float(row[self._yes].sum()), float(row[self._no].sum())
                answers[n] = _Answer(yes, no, self.tokenizer.decode(row.argmax()), cut[n])
        return [answers[n] for n in range(len(texts))]

    def _first_logits(self, requests: Sequence[list[int]]) -> Tensor:
        """[requests, vocabulary], for the first token of each answer."""
        inputs = padded(requests, self.model.device)
        if self.model.config.is_encoder_decoder:
            start = self.model.generation_config.decoder_start_token_id
            starts = torch.full_like(inputs["input_ids"][:, :1], start)
            return self.model(**inputs, decoder_input_ids=starts, use_cache=False).logits[:, 0]
        states = backbone(self.model)(**inputs, use_cache=False).last_hidden_state
        last = [len(request) - 1 for request in requests]
        return project(self.model, states[range(len(requests)), last])


class _Token(BaseModel):
    token: str
    logprob: float = Field(le=0.01)


class _Reply(BaseModel):
    ending: Literal["length", "stop"] = Field(validation_alias=AliasPath(*_CHOICE, "finish_reason"))
    likeliest: list[_Token] = Field(
        [], validation_alias=AliasPath(*_CHOICE, "logprobs", "content", 0, "top_logprobs")
    )


class RemoteQuestion(_Question):
    """Asks a chat model on an OpenAI-compatible server, named as `NAME@URL`."""

    def __init__(self, term: Term) -> None:
        super().__init__(term)
        self.model, _, url = term.target.rpartition("@")
        self.endpoint = Endpoint(url, concurrency=16, timeout=300, retries=5)
        self.fingerprint = self.signature = self.model

    def _answers(self, texts: Sequence[str]) -> list[_Answer]:
        calls = [partial(self._answer, text) for text in texts]
        return [result.get() for result in self.endpoint.start(calls)]

    def _answer(self, text: str) -> _Answer:
        request = _REQUEST.format(text=text, question=self.question)
        body = {"model": self.model, "messages": [{"role": "user", "content": request}]}
        asked = {"max_tokens": 1, "logprobs": True, "top_logprobs": 20}
        spare = {"chat_template_kwargs": _NO_THOUGHTS}
        return self.endpoint.post("chat/completions", body | asked, self._read, spare)

    def _read(self, content: bytes) -> _Answer:
        tokens = _Reply.model_validate_json(content).likeliest
        if not tokens:
            raise RefusedError(
                f"the reward {self.name} needs top_logprobs, and its server gives none: use vLLM, "
                "llama-server or `valuetree serve`, or name a model to load here"
            )
        yes = sum(exp(each.logprob) for each in tokens if _word(each.token) == "yes")
        no = sum(exp(each.logprob) for each in tokens if _word(each.token) == "no")
        return _Answer(yes, no, max(tokens, key=lambda each: each.logprob).token)
