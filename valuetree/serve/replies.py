"""The worker's updates, as OpenAI's responses and the chunks of its streams."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from uuid import uuid4

from valuetree.decode.prefix import Task
from valuetree.decode.streaming import TextStream
from valuetree.serve.orders import Order
from valuetree.serve.schemas import ChatBody, StreamOptions
from valuetree.serve.scores import Chance
from valuetree.serve.worker import Update

Json = dict[str, Any]


class _Offsets:
    """Where in a text each of its tokens starts, as they come."""

    def __init__(self, task: Task, start: int) -> None:
        self._stream = TextStream(replace(task, stop_texts=()))
        self._tokens: list[int] = []
        self._length = start

    def of(self, tokens: Sequence[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._length)
            self._tokens.append(token)
            self._length += len(self._stream.piece(self._tokens))
        return offsets


class _Choice:
    """One completion so far."""

    def __init__(self, task: Task, echoed: str) -> None:
        self.tokens: list[int] = []
        self.text = TextStream(task)
        self.offsets = _Offsets(task, len(echoed))


class Reply:
    """The answer to one order. Without a stream, each choice comes whole in one update."""

    def __init__(self, order: Order, spell: Callable[[int], str]) -> None:
        self._order = order
        self._body = order.body
        self._is_chat = isinstance(order.body, ChatBody)
        self._spell = spell
        self._id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid4().hex}"
        self._created = int(time.time())
        self._choices: dict[int, _Choice] = {}
        self.unfinished = order.choices
        self.prompt_tokens = sum(len(job.task.ids) for job in order.jobs)
        self.completion_tokens = 0

    def choice(self, update: Update) -> Json:
        """What an update adds to its choice."""
        task = update.job.task
        index = update.job.number * len(update.job.samples) + update.sample
        is_first = index not in self._choices
        echoed = task.prompt.text if self._order.echoes and is_first else ""
        if is_first:
            self._choices[index] = _Choice(task, echoed)
        so_far = self._choices[index]
        so_far.tokens += update.tokens
        self.completion_tokens += len(update.tokens)
        self.unfinished -= update.reason is not None
        text = echoed + so_far.text.piece(so_far.tokens, finished=update.reason is not None)

        choice: Json = {"index": index, "finish_reason": update.reason, "logprobs": None}
        if not self._is_chat:
            choice["text"] = text
        elif not self._body.stream:
            choice["message"] = {"role": "assistant", "content": text, "refusal": None}
        else:
            choice["delta"] = ({"role": "assistant"} if is_first else {}) | {"content": text}
        if self._body.alternatives is not None and self._is_chat:
            choice["logprobs"] = self._chat_logprobs(update)
        elif self._body.alternatives is not None:
            choice["logprobs"] = self._text_logprobs(update, so_far, is_first)
        if self._body.return_values:
            choice["values"] = update.values
        if self._body.return_token_ids:
            choice["token_ids"] = update.tokens
            choice["prompt_token_ids"] = task.ids if is_first else None
        return choice

    def whole(self, choices: Sequence[Json]) -> Json:
        """The response that is not a stream."""
        ordered = sorted(choices, key=lambda choice: choice["index"])
        return self._around(ordered) | {"usage": self._usage()}

    def chunk(self, choices: Sequence[Json]) -> Json:
        """One event of a stream. The last, with no choices, is for the usage."""
        options = self._body.stream_options or StreamOptions()
        has_usage = options.continuous_usage_stats or not choices
        return self._around(choices) | ({"usage": self._usage()} if has_usage else {})

    @property
    def ends_with_usage(self) -> bool:
        """Whether the stream has such a last chunk."""
        return bool(self._body.stream_options and self._body.stream_options.include_usage)

    def _around(self, choices: Sequence[Json]) -> Json:
        chat = "chat.completion.chunk" if self._body.stream else "chat.completion"
        return {
            "id": self._id,
            "object": chat if self._is_chat else "text_completion",
            "created": self._created,
            "model": self._order.model,
            "choices": choices,
        }

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._body.return_tokens_as_token_ids else self._spell(token)

    def _text_logprobs(self, update: Update, so_far: _Choice, is_first: bool) -> Json:
        task = update.job.task
        tokens = update.tokens
        chances: Sequence[Chance | None] = update.chances
        offsets = so_far.offsets.of(tokens)
        if self._order.echoes and is_first:
            tokens = [*task.ids, *tokens]
            chances = [*update.prompt_chances, *chances]
            offsets = _Offsets(replace(task, ids=()), 0).of(task.ids) + offsets
        return {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": [chance and chance.logprob for chance in chances],
            "top_logprobs": list(map(self._by_name, tokens, chances)),
            "text_offset": offsets,
        }

    def _by_name(self, token: int, chance: Chance | None) -> dict[str, float] | None:
        """The likeliest tokens and the chosen one. Of two that read alike, the likelier stays."""
        if chance is None:
            return None
        named: dict[str, float] = {}
        for each, logprob in [*chance.likeliest.items(), (token, chance.logprob)]:
            named.setdefault(self._name(each), logprob)
        return named

    def _chat_logprobs(self, update: Update) -> Json:
        content = []
        for token, chance in zip(update.tokens, update.chances, strict=True):
            likeliest = [self._entry(*pair) for pair in chance.likeliest.items()]
            content.append(self._entry(token, chance.logprob) | {"top_logprobs": likeliest})
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._spell(token)
        is_whole = "\ufffd" not in text  # A part of a character does not spell its own bytes.
        as_bytes = list(text.encode()) if is_whole else None
        return {"token": self._name(token), "logprob": logprob, "bytes": as_bytes}
