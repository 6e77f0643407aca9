"""A policy on a server that gives only text."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from valuetree.decode.policies.base import PolicyAbility
from valuetree.decode.policies.remote import pieces
from valuetree.decode.policies.remote.endpoint import Endpoint
from valuetree.decode.policies.remote.policy import RemotePolicy, is_set
from valuetree.decode.prefix import Prefix, Task
from valuetree.decode.queries import (
    Block,
    BlockQuery,
    Options,
    OptionsQuery,
    Query,
)
from valuetree.errors import ValuetreeError
from valuetree.models.tokenization import Tokenization, render_chat

_MOST_STOP_TEXTS = 4  # OpenAI's limit.


class TextPolicy(RemotePolicy):
    """Any OpenAI-compatible server. Its tasks come from `pieces.text_task`."""

    abilities: frozenset[PolicyAbility] = frozenset({"blocks"})

    def __init__(
        self,
        endpoint: Endpoint,
        lacks: Collection[str],
        model: str,
        tokenization: Tokenization | None,
        defaults: Mapping[str, Any],
        why: str,
    ) -> None:
        """`defaults` go in every request. `why` says why it gives only text, and what to do."""
        super().__init__(endpoint, lacks)
        self._model = model
        self._tokenization = tokenization
        self._defaults = defaults
        self._why = why

    def no_tokens(self, what: str = "this method") -> ValuetreeError:
        """The error for something that needs more than text."""
        return ValuetreeError(f"{what} needs the server's tokens, but {self._why}")

    def check(self, asked: Sequence[Query], tasks: Sequence[Task], banned: frozenset[int]) -> None:
        """It can only sample, and it can go on from within an answer only by a chat template."""
        super().check(asked, tasks, banned)
        if any(isinstance(query, OptionsQuery) for query in asked):
            raise self.no_tokens()
        if banned:
            raise self.no_tokens("--ban_eos")
        pauses = any(getattr(query, "length", 1) for query in asked)
        for task in tasks:
            if pauses or task.prompt.ends_with_assistant:
                self._as_text(task)

    def can_measure_kl(self) -> bool:
        """It cannot."""
        return False

    def send_for(self, prefixes: Sequence[Prefix], queries: Sequence[OptionsQuery]) -> None:
        """Refused, for a method that `check` has not caught."""
        raise self.no_tokens()

    def options(self, prefixes: Sequence[Prefix], queries: Sequence[OptionsQuery]) -> list[Options]:
        """Refused, for a method that `check` has not caught."""
        raise self.no_tokens()

    def _call(
        self, prefix: Prefix, length: int, query: BlockQuery, seed: int
    ) -> Callable[[], Block]:
        task = prefix.task
        params = query.params
        body = {**self._defaults, "model": self._model, "max_tokens": length, "seed": seed}
        body |= {"temperature": params.temperature, "top_p": params.top_p}
        for name in ("top_k", "min_p", "typical_p"):  # OpenAI refuses these, even if neutral.
            if is_set(params, name):
                body[name] = getattr(params, name)
        if task.stop_texts:  # The search finds any others itself.
            body["stop"] = list(task.stop_texts[:_MOST_STOP_TEXTS])
        read = partial(_as_block, length)
        prompt = task.prompt
        if isinstance(prompt.content, str) or prefix.depth or prompt.ends_with_assistant:
            body["prompt"] = self._as_text(task) + pieces.spell((), prefix.tokens())
            return partial(self.endpoint.post, "completions", body, read)
        body["messages"] = prompt.content
        options = dict(prompt.template_options)
        if "tools" in options:
            body["tools"] = options.pop("tools")
        if options:
            body["chat_template_kwargs"] = options
        return partial(self.endpoint.post, "chat/completions", body, read)

    def _as_text(self, task: Task) -> str:
        if isinstance(task.prompt.content, str):
            return task.prompt.content
        if self._tokenization is None:
            raise ValuetreeError(
                f"{task.prompt.where} is a chat, and going on from within its answer needs the "
                "model's chat template: give --tokenizer ID, or use best-of-n"
            )
        tokenizer = self._tokenization.tokenizer
        text = render_chat(tokenizer, task.prompt)
        server_adds_start = tokenizer("").input_ids[:1] == [tokenizer.bos_token_id]
        return text.removeprefix(tokenizer.bos_token) if server_adds_start else text


def _as_block(length: int, answer: Any) -> Block:
    """A text of as many pieces as the server counted tokens, and then any end."""
    choice = answer["choices"][0]
    text = (choice["message"].get("content") if "message" in choice else choice["text"]) or ""
    counted = (answer.get("usage") or {}).get("completion_tokens") or pieces.count_words(text)
    reason = choice.get("finish_reason") or ("length" if counted >= length else "stop")
    if reason == "length":
        return Block(pieces.split(text, length))
    count = max(min(counted, length - 1), 1) if text else 0
    return Block([*pieces.split(text, count), pieces.END])
