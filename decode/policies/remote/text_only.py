"""A policy on a server that gives only text."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from valuetree.data.chats import as_openai
from valuetree.data.prompts import Prompt
from valuetree.decode.next_tokens import Block, BlockQuery, Options, OptionsQuery, Query
from valuetree.decode.policies.base import PolicyAbility
from valuetree.decode.policies.remote import stand_in_tokens
from valuetree.decode.policies.remote.dialects import Server
from valuetree.decode.policies.remote.policy import RemotePolicy
from valuetree.decode.policies.remote.responses import OllamaCompletion, has_ended
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Prefix
from valuetree.errors import ValuetreeError
from valuetree.models.tokenization import Tokenization, render_chat
from valuetree.runtime.endpoint import Json, RefusedError

_MOST_STOP_TEXTS = 4  # OpenAI's limit.


class TextPolicy(RemotePolicy):
    """Any OpenAI-compatible server. Its tasks come from `stand_in_tokens.text_task`."""

    abilities: frozenset[PolicyAbility] = frozenset({"blocks"})

    def __init__(self, server: Server, tokenization: Tokenization | None, why: str) -> None:
        """`why` says why it gives only text, and what to do."""
        super().__init__(server)
        self._tokenization = tokenization
        self._why = why

    def no_tokens(self, what: str) -> ValuetreeError:
        """The error for something that needs more than text."""
        return ValuetreeError(f"{what} needs the server's tokens, but {self._why}")

    def check(self, query: Query | None, tasks: Sequence[Task], banned: frozenset[int]) -> None:
        """It can only sample, and it can go on from within an answer only by a chat template."""
        super().check(query, tasks, banned)
        if isinstance(query, OptionsQuery) or banned:
            raise self.no_tokens("--ban_eos" if banned else "this method")
        for task in tasks:
            if (query and query.length) or task.prompt.ends_with_assistant:
                self._as_text(task.prompt)

    def options(self, prefixes: Sequence[Prefix], queries: Sequence[OptionsQuery]) -> list[Options]:
        """Refused, for a method that `check` has not caught."""
        raise self.no_tokens("this method")

    send_for = options

    def _call(
        self, prefix: Prefix, length: int, query: BlockQuery, seed: int
    ) -> Callable[[], Block]:
        task = prefix.task
        needed, spare = self.server.sampling(query.params, seed)
        if task.stop_texts:  # The search finds these itself too, and any others.
            spare["stop"] = list(task.stop_texts[:_MOST_STOP_TEXTS])
        prompt = task.prompt
        # Every block of an answer must stand in the same template.
        is_in_blocks = query.length or prefix.depth or prompt.ends_with_assistant
        if is_in_blocks or isinstance(prompt.content, str):
            prompt = Prompt(self._as_text(prompt) + stand_in_tokens.spell((), prefix.tokens()))
        return partial(self._write, prompt, length, needed, spare)

    def _write(self, prompt: Prompt, length: int, needed: Json, spare: Json) -> Block:
        def read(content: bytes) -> Block:
            response = self.server.completions(content)
            choice = response.choices[0]
            text = choice.message.text if choice.message else choice.text
            if text is None:
                raise ValueError("the response has no text")
            return _as_block(text, choice.finish_reason, response.tokens_written, length)

        body = {"max_tokens": length, **needed}
        if isinstance(prompt.content, str):
            return self.server.post("completions", body | {"prompt": prompt.content}, read, spare)
        return self.server.post("chat/completions", body | chat_fields(prompt), read, spare)

    def _as_text(self, prompt: Prompt) -> str:
        if isinstance(prompt.content, str):
            return prompt.content
        if self._tokenization is None:
            raise ValuetreeError(
                f"{prompt.where} is a chat, and going on from within its answer needs the "
                "model's chat template: give --tokenizer ID, or use best-of-n"
            )
        tokenizer = self._tokenization.tokenizer
        text = render_chat(tokenizer, prompt)
        server_adds_start = tokenizer("").input_ids[:1] == [tokenizer.bos_token_id]
        return text.removeprefix(tokenizer.bos_token) if server_adds_start else text


class OllamaPolicy(TextPolicy):
    """Ollama's own routes. Its OpenAI ones put any text in the chat template, and keep top-k on."""

    def _write(self, prompt: Prompt, length: int, needed: Json, spare: Json) -> Block:
        def read(content: bytes) -> Block:
            found = OllamaCompletion.model_validate_json(content)
            text = found.response or found.message.text
            return _as_block(text, found.done_reason, found.eval_count, length)

        body = {"stream": False, "options": {**spare, **needed, "num_predict": length}}
        if isinstance(prompt.content, str) or self._tokenization:
            text = {"prompt": self._as_text(prompt), "raw": True}
            return self.server.post("/api/generate", body | text, read)
        if prompt.template_options:
            raise ValuetreeError(
                f"{prompt.where} has tools or options for the chat template, which on Ollama need "
                "the model's own: give --tokenizer ID"
            )
        with suppress(RefusedError):  # A gateway before it may pass on only OpenAI's chats.
            return self.server.post("/api/chat", body | {"messages": prompt.content}, read)
        return super()._write(prompt, length, needed, spare)


def chat_fields(chat: Prompt) -> dict[str, Any]:
    """A chat's messages, tools and template options, as a request holds them."""
    assert not isinstance(chat.content, str), "a text goes as a prompt"
    fields: dict[str, Any] = {"messages": as_openai(chat.content)}
    options = dict(chat.template_options)
    if "tools" in options:
        fields["tools"] = options.pop("tools")
    return fields | ({"chat_template_kwargs": options} if options else {})


def _as_block(text: str, reason: str | None, written: int | None, length: int) -> Block:
    """A text of as many pieces as the server counted tokens, and then any end."""
    if not has_ended(reason, written, length):
        return Block(stand_in_tokens.split(text, length))
    count = max(min(written or stand_in_tokens.count_words(text), length - 1), 1) if text else 0
    return Block([*stand_in_tokens.split(text, count), stand_in_tokens.END])
