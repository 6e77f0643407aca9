"""From the engine's events to OpenAI's responses, and the chunks of its streams.

This runs on the engine's thread, while the models still have the tokens' states in their caches.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import cast
from uuid import uuid4

import torch

from valuetree.decode.critics.part_weights import mixed_values
from valuetree.decode.engine.jobs import Decided, Finished, Job, JobSettings
from valuetree.decode.policies.local import LocalPolicy
from valuetree.decode.text.streaming import TextStream
from valuetree.decode.tree import Prefix
from valuetree.serve import logprobs
from valuetree.serve.messages import MessageParser
from valuetree.serve.requests import CheckedRequest
from valuetree.serve.schemas import AnyBody, ChatBody, Json, StreamOptions
from valuetree.serve.spelling import Spelling


class ResponseBuilder:
    """The answer to one request. Without a stream, each choice comes whole in one event."""

    def __init__(self, request: CheckedRequest, spelling: Spelling) -> None:
        self._body = body = request.body
        self._spelling = spelling
        is_chat = isinstance(body, ChatBody)
        chat = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid4().hex}",
            "object": chat if is_chat else "text_completion",
            "created": int(time.time()),
            "model": request.model,
            "system_fingerprint": request.fingerprint,
        }
        self._builders: dict[int, _ChoiceBuilder] = {}
        self._choices: dict[int, Json] = {}
        self._unfinished = sum(len(job.samples) for job in request.jobs)
        self.tokens = {"prompt": sum(len(job.task.ids) for job in request.jobs), "completion": 0}

    def add(self, event: Decided | Finished, path: Sequence[Prefix]) -> Iterator[Json | None]:
        """What can be sent after this event. None follows a stream's last chunk."""
        index = event.job.number * len(event.job.samples) + event.sample
        if index not in self._builders:
            self._builders[index] = _ChoiceBuilder(self._body, event.job, self._spelling)
        builder = self._builders[index]
        before = len(builder.tokens)
        self._choices[index] = {"index": index} | builder.add(event, path)
        self.tokens["completion"] += len(builder.tokens) - before
        self._unfinished -= isinstance(event, Finished)
        options = self._body.stream_options or StreamOptions()
        if self._body.stream:
            yield self._response([index], bool(options.continuous_usage_stats))
        if self._unfinished:
            return
        if not self._body.stream:
            yield self._response(sorted(self._choices))
        elif options.include_usage:
            yield self._response([])
        yield None

    def _response(self, indices: Sequence[int], has_usage: bool = True) -> Json:
        response = self._head | {"choices": [self._choices[index] for index in indices]}
        counts = self.tokens | {"total": sum(self.tokens.values())}
        usage = {f"{kind}_tokens": count for kind, count in counts.items()}
        return response | {"usage": usage} if has_usage else response


class _ChoiceBuilder:
    """One completion. A chat keeps its template's markers, so that its parts can be told apart."""

    def __init__(self, body: AnyBody, job: Job, spelling: Spelling) -> None:
        task = job.task
        is_chat = isinstance(body, ChatBody)
        is_raw = body.skip_special_tokens is False
        is_json = body.json_schema is not None
        has_parts = is_chat and not (is_raw or body.server_defaults is False or is_json)
        if is_raw or has_parts:
            shown = spelling.special if is_raw else spelling.markers
            task = replace(task, spell=partial(spelling.showing, shown, task.stop))
        self._body = body
        self._spelling = spelling
        self._parser = MessageParser(spelling if has_parts else None, task) if is_chat else None
        self._echo = task.prompt.text if body.echo else ""
        self._text = TextStream(task)
        self._sent = len(self._echo)
        self._listing = logprobs.Listing(task, self._sent)
        self._listed = 0
        self._is_first = True
        self.tokens: list[int] = []

    def add(self, event: Decided | Finished, path: Sequence[Prefix]) -> Json:
        """What the event adds to the choice. With a length of 0, its one token is not reported."""
        body = self._body
        known = len(self.tokens)
        new = path[known:] if body.length != 0 else []
        self.tokens += [prefix.token for prefix in new]
        is_last = isinstance(event, Finished)
        reason = event.reason if isinstance(event, Finished) else None
        is_first, self._is_first = self._is_first, False
        piece = self._text.piece(self.tokens, is_last)
        self._sent += len(piece)

        choice: Json = {"finish_reason": reason, "logprobs": None}
        if is_last and body.length == 0:
            choice["finish_reason"] = "length"
        if self._parser is None:
            choice["text"] = self._echo + piece if is_first else piece
        else:
            role = {"role": "assistant"} if is_first else {}
            message = role | self._parser.fields(piece, is_last)
            choice |= (
                {"delta": message} if body.stream else {"message": message | {"refusal": None}}
            )
            if reason == "stop" and self._parser.calls:
                choice["finish_reason"] = "tool_calls"
        model = cast(LocalPolicy, event.job.settings.roles.policy.base)
        listed = [logprobs.Listed(prefix.token) for prefix in new if body.return_kl]
        if body.alternatives is not None:
            listed = logprobs.scored(model, new, body.alternatives)
        listed = self._listing.add(listed, self._sent, is_last)
        if body.return_kl:
            choice["tokens"] = [each.text for each in listed]
            choice["log_ratios"] = event.log_ratios[self._listed :][: len(listed)]
            self._listed += len(listed)
            if isinstance(event, Finished) and event.divergence:
                choice["kl"], choice["kl_is_bound"], _ = event.divergence
        if body.alternatives is not None:
            if body.echo and is_first:
                root = cast(Prefix, path[0].parent)
                listed = logprobs.echoed(model, root, body.alternatives, self._spelling) + listed
            form = logprobs.of_a_chat if self._parser else logprobs.of_a_completion
            choice["logprobs"] = form(listed, self._spelling, bool(body.return_tokens_as_token_ids))
        if body.return_values:
            choice["values"] = _values(event.job.settings, new) if new else []
        if body.return_token_ids:
            choice["token_ids"] = self.tokens[known:]
            choice["prompt_token_ids"] = event.job.task.ids if is_first else None
        return choice


@torch.inference_mode()
def _values(settings: JobSettings, path: Sequence[Prefix]) -> list[float]:
    """The critic's value of the text up to each position."""
    critic = settings.roles.critic
    assert critic is not None, "a request for values has a critic"
    return mixed_values(critic, path, [settings.mix] * len(path))
