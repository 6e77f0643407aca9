"""A request's updates, as OpenAI's responses and the chunks of its streams."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

from valuetree.decode.text.streaming import TextStream
from valuetree.decode.text.task import Task
from valuetree.serve.requests import CheckedRequest
from valuetree.serve.schemas import ChatBody, StreamOptions
from valuetree.serve.scores import Chance
from valuetree.serve.text import Spelling, Thoughts
from valuetree.serve.updates import Update

Json = dict[str, Any]
_OPENING_TOKENS = 8  # With these last tokens of a prompt, a template may open the thoughts.


class _Listed(NamedTuple):
    """A token among the log-probabilities."""

    token: int
    chance: Chance | None
    text: str
    """What it adds to the choice's text. A split character goes to its last token."""
    offset: int
    is_cut: bool = False
    """Whether it lies past the text's end."""


class _Listing:
    """Finds each token's place in a text. A token waits there until its text has been sent."""

    def __init__(self, task: Task, start: int) -> None:
        self._stream = TextStream(replace(task, stop_texts=()))
        self._tokens: list[int] = []
        self._waiting: deque[_Listed] = deque()
        self._end = start

    def add(self, token: int, chance: Chance | None, is_last: bool) -> None:
        self._tokens.append(token)
        text = self._stream.piece(self._tokens, finished=is_last)
        self._waiting.append(_Listed(token, chance, text, self._end))
        self._end += len(text)

    def take(self, sent: int, finished: bool) -> list[_Listed]:
        """At the end, a stop text is cut from the tokens as it was from the text."""
        ready = []
        while self._waiting:
            token, chance, text, offset, _ = self._waiting[0]
            if offset + max(len(text), 1) > sent and not finished:
                break
            self._waiting.popleft()
            kept = text[: max(sent - offset, 0)]
            ready.append(_Listed(token, chance, kept, min(offset, sent), is_cut=offset >= sent))
        return ready


class _Choice:
    """One completion so far."""

    def __init__(self, task: Task, echoed: str, thoughts: Thoughts) -> None:
        self.tokens: list[int] = []
        self.text = TextStream(task)
        self.sent = len(echoed)
        self.listing = _Listing(task, self.sent)
        self.thoughts = thoughts


class ResponseBuilder:
    """The answer to one request. Without a stream, each choice comes whole in one update."""

    def __init__(self, request: CheckedRequest, spelling: Spelling) -> None:
        self._request = request
        self._body = request.body
        self._is_chat = isinstance(request.body, ChatBody)
        self._spelling = spelling
        chat = "chat.completion.chunk" if self._body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid4().hex}",
            "object": chat if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": request.model,
            "system_fingerprint": request.fingerprint,
        }
        self._choices: dict[int, _Choice] = {}
        self.stream_options = self._body.stream_options or StreamOptions()
        self.unfinished = sum(len(job.samples) for job in request.jobs)
        self.prompt_tokens = sum(len(job.task.ids) for job in request.jobs)
        self.completion_tokens = 0

    def choice(self, update: Update) -> Json:
        """What an update adds to its choice."""
        task = update.job.task
        index = update.job.number * len(update.job.samples) + update.sample
        is_first = index not in self._choices
        is_last = update.reason is not None
        echoed = task.prompt.text if self._request.echoes and is_first else ""
        if is_first:
            self._choices[index] = self._begin(task, echoed)
        so_far = self._choices[index]
        so_far.tokens += update.tokens
        self.completion_tokens += len(update.tokens)
        self.unfinished -= is_last
        piece = so_far.text.piece(so_far.tokens, finished=is_last)
        so_far.sent += len(piece)

        choice: Json = {"index": index, "finish_reason": update.reason, "logprobs": None}
        role = {"role": "assistant"} if is_first else {}
        if not self._is_chat:
            choice["text"] = echoed + piece
        elif self._body.stream:
            choice["delta"] = role | so_far.thoughts.fields(piece, is_last)
        else:
            choice["message"] = role | so_far.thoughts.fields(piece, is_last) | {"refusal": None}
        if self._body.alternatives is not None:
            for count, pair in enumerate(zip(update.tokens, update.chances, strict=True), 1):
                so_far.listing.add(*pair, is_last=is_last and count == len(update.tokens))
            listed = so_far.listing.take(so_far.sent, is_last)
            if self._request.echoes and is_first:
                listed = self._echo(task, update.prompt_chances) + listed
            choice["logprobs"] = self._logprobs(listed)
        if self._body.return_values:
            choice["values"] = update.values
        if self._body.return_token_ids:
            choice["token_ids"] = update.tokens
            choice["prompt_token_ids"] = task.ids if is_first else None
        return choice

    def around(self, choices: Sequence[Json]) -> Json:
        """The whole response, or an event of a stream. One with no choices is for the usage."""
        response = self._head | {"choices": sorted(choices, key=lambda choice: choice["index"])}
        if not self._body.stream or not choices or self.stream_options.continuous_usage_stats:
            response["usage"] = {
                "prompt_tokens": self.prompt_tokens,
                "completion_tokens": self.completion_tokens,
                "total_tokens": self.prompt_tokens + self.completion_tokens,
            }
        return response

    def _begin(self, task: Task, echoed: str) -> _Choice:
        """A chat keeps its template's markers, or thoughts and tool calls would run into it."""
        spelling = self._spelling
        thoughts = Thoughts((), "")
        if self._body.skip_special_tokens is False:
            task = replace(task, spell=partial(spelling.showing, spelling.special, task.stop))
        elif self._is_chat and self._body.server_defaults is not False:
            task = replace(task, spell=partial(spelling.showing, spelling.markers, task.stop))
            opening = spelling.showing(spelling.markers, (), (), task.ids[-_OPENING_TOKENS:])
            thoughts = Thoughts(spelling.thought_marks, opening)
        return _Choice(task, echoed, thoughts)

    def _echo(self, task: Task, chances: Sequence[Chance | None]) -> list[_Listed]:
        """A special token has text only where the prompt spelt it out."""
        stream = TextStream(
            replace(task, ids=(), stop=frozenset(), stop_texts=(), spell=self._bare)
        )
        prompt = task.prompt.text
        listed = []
        tokens: list[int] = []
        offset = 0
        for token, chance in zip(task.ids, chances, strict=True):
            tokens.append(token)
            piece = stream.piece(tokens, finished=len(tokens) == len(task.ids))
            name = self._spelling.special.get(token)
            if name and prompt.startswith(name, offset + len(piece)):
                piece += name
            listed.append(_Listed(token, chance, prompt[offset : offset + len(piece)], offset))
            offset += len(listed[-1].text)
        return listed

    def _bare(self, before: Sequence[int], tokens: Sequence[int]) -> str:
        return self._spelling.showing((), (), before, tokens)

    def _logprobs(self, listed: Sequence[_Listed]) -> Json:
        if self._is_chat:
            return {"content": list(map(self._chat_entry, listed)), "refusal": None}
        return {
            "tokens": [self._name(each.token, each.text) for each in listed],
            "token_logprobs": [each.chance and each.chance.logprob for each in listed],
            "top_logprobs": list(map(self._by_name, listed)),
            "text_offset": [each.offset for each in listed],
        }

    def _name(self, token: int, text: str | None = None) -> str:
        """`text` is that of a token that was chosen."""
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        if text is not None:
            return text
        if part := self._spelling.part(token):
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in part)
        return self._spelling.name(token)

    def _by_name(self, listed: _Listed) -> dict[str, float] | None:
        """The likeliest tokens and the chosen one. Of two that read alike, the likelier stays."""
        if listed.chance is None:
            return None
        named: dict[str, float] = {}
        for token, logprob in (listed.chance.likeliest | {listed.token: listed.chance[0]}).items():
            text = listed.text if token == listed.token else None
            named.setdefault(self._name(token, text), logprob)
        return named

    def _chat_entry(self, listed: _Listed) -> Json:
        token, chance, text, _, is_cut = listed
        assert chance is not None, "only a prompt's first token has none"
        likeliest = [self._entry(*pair) for pair in chance.likeliest.items()]
        entry = self._entry(token, chance.logprob, text) | {"top_logprobs": likeliest}
        return entry | {"bytes": []} if is_cut else entry

    def _entry(self, token: int, logprob: float, text: str | None = None) -> Json:
        # Earlier tokens have given the bytes of any broken character that its text starts with.
        whole = self._spelling.name(token) if text is None else text.lstrip("\ufffd")
        own = self._spelling.part(token) or whole.encode()
        return {"token": self._name(token, text), "logprob": logprob, "bytes": list(own)}
