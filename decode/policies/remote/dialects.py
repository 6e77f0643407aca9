"""How servers differ: in their own defaults, and in how they take and give token ids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter

from valuetree.decode.draw_rule import SamplingParams
from valuetree.decode.next_tokens import BlockQuery
from valuetree.decode.policies.remote.responses import (
    Choice,
    Completions,
    LlamaCompletion,
    Token,
    field,
    has_ended,
)
from valuetree.errors import ValuetreeError
from valuetree.runtime.endpoint import BrokenError, Endpoint, Json, RefusedError

T = TypeVar("T")
Likeliest = dict[int, float]
"""The log-probabilities of some tokens, at temperature 1 and before any is banned."""
Sampled = tuple[list[int], bool, list[Likeliest]]
"""Some tokens, whether the model then ended its text, and the likeliest before each."""


class Habits(NamedTuple):
    """Of one kind of server."""

    neutral: Json
    """What turns off the filters that it may have on by default."""
    lacks: Sequence[str] = ()
    """The sampling settings that it would ignore in silence."""
    more_logprobs: str = ""
    """Its flag that lets it list more tokens."""


_VLLM = {"top_k": -1, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_LLAMA = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "typical_p": 1.0, "repeat_penalty": 1.0}
_LLAMA_SAMPLERS = ["temperature", "top_k", "top_p", "min_p", "typ_p"]  # In the order of ours.
HABITS = {
    "vllm": Habits(_VLLM, ["typical_p"], "--max-logprobs"),
    "sglang": Habits(_VLLM, ["typical_p"]),
    "valuetree": Habits(_VLLM | {"typical_p": 1.0, "server_defaults": False}, [], "--max_logprobs"),
    "llamacpp": Habits(
        _LLAMA | {"samplers": _LLAMA_SAMPLERS, "mirostat": 0, "stop": [], "ignore_eos": False}
    ),
    "ollama": Habits(_LLAMA | {"presence_penalty": 0.0, "frequency_penalty": 0.0}, ["typical_p"]),
}
_tokens = partial(field, "tokens", list[Token])
_llama_completions = TypeAdapter(list[LlamaCompletion]).validate_json


@dataclass
class Server:
    """One model on a server, which may have vLLM's additions to OpenAI's API for token ids."""

    endpoint: Endpoint
    model: str
    habits: Habits
    fingerprint: str | None = None
    """Of its weights, if every response states that."""
    _answering: str | None = None
    """The model that its first response named. A gateway may fall back on another."""

    def post(
        self, route: str, body: Json, read: Callable[[bytes], T], spare: Json | None = None
    ) -> T:
        """`Endpoint.post` for this model."""
        return self.endpoint.post(route, {"model": self.model, **body}, read, spare or {})

    def sampling(self, params: SamplingParams, seed: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """The fields that a request needs, and those that it can spare."""
        needed = params.model_dump(include=set(SamplingParams.model_fields), exclude_defaults=True)
        for name in needed.keys() & self.habits.lacks:
            raise ValuetreeError(f"this server has no --{name}: drop it")
        # Many hosts are colder by default than OpenAI is.
        return needed, {"temperature": 1.0, "seed": seed, **self.habits.neutral}

    def completions(self, content: bytes) -> Completions:
        """A response, provided that it comes from the same model as the earlier ones."""
        found = Completions.model_validate_json(content)
        self._answering = self._answering or found.model
        has_other_weights = self.fingerprint and found.system_fingerprint != self.fingerprint
        if has_other_weights or (found.model and found.model != self._answering):
            raise BrokenError("it now has other weights than at the start: restore those")
        return found

    def tokenize(self, text: str) -> list[int]:
        """Its ids for a text, perhaps among special ones. A server that gives none is refused."""

        def read(content: bytes) -> list[int]:
            choice = self.completions(content).choices[0]
            if choice.prompt_token_ids is None:
                has_ended(choice.finish_reason, 1, 1)  # A failure shows nothing.
                raise RefusedError("it ignores return_token_ids")
            return choice.prompt_token_ids

        return self.post("completions", self._body(text, 1, listed=0), read)

    def tokenize_chat(self, chat: Json) -> list[int]:
        """The ids of a chat in the server's template. `chat` is the body of vLLM's /tokenize."""
        spare = {key: False for key in self.habits.neutral if key == "server_defaults"}
        return self.post("/tokenize", chat, _tokens, spare)

    def likeliest(self, prompts: Sequence[Sequence[int]], count: int) -> list[Likeliest]:
        """The likeliest tokens after each prompt, by one request, so that they share a pass."""

        def read(content: bytes) -> list[Likeliest]:
            choices = {choice.index: choice for choice in self.completions(content).choices}
            return [_listed(choices[index])[0] for index in range(len(prompts))]

        body = self._body(prompts if len(prompts) > 1 else prompts[0], 1, count)
        return self.post("completions", body | {"temperature": 0}, read, self.habits.neutral)

    def complete(
        self, prompt: Sequence[int], length: int, query: BlockQuery, seed: int, listed: int
    ) -> Sampled:
        """Up to `length` tokens, with the `listed` likeliest before each."""

        def read(content: bytes) -> Sampled:
            [choice] = self.completions(content).choices
            tokens = choice.token_ids or []
            is_whole = has_ended(choice.finish_reason, len(tokens), length)
            if choice.token_ids is None or len(tokens) > length:
                raise ValueError("these are not the text's tokens")
            if is_whole and (query.banned or isinstance(choice.stop_reason, str)):
                raise BrokenError("it ended a text by a stop text or an end token of its own")
            return tokens, is_whole, _listed(choice) if listed else []

        needed, spare = self.sampling(query.params, seed)
        if query.banned:
            needed["logit_bias"] = dict.fromkeys(map(str, sorted(query.banned)), -100)
            spare["ignore_eos"] = True  # It may know of more end tokens than we do.
        body = self._body(prompt, length, listed) | needed
        return self.post("completions", body, read, _VLLM | spare)

    def _body(self, prompt: Any, length: int, listed: int) -> dict[str, Any]:
        body = {"prompt": prompt, "max_tokens": length, "return_token_ids": True}
        return body | ({"logprobs": listed, "return_tokens_as_token_ids": True} if listed else {})


def _listed(choice: Choice) -> list[Likeliest]:
    has_ended(choice.finish_reason, 1, 1)
    if choice.top_logprobs is None:
        raise RefusedError("it gives no log-probabilities")
    if not all(name.startswith("token_id:") for top in choice.top_logprobs for name in top):
        raise RefusedError("it names them by their text, and not by their ids")
    return [{int(name.partition(":")[2]): top[name] for name in top} for top in choice.top_logprobs]


class LlamaServer(Server):
    """llama-server's own routes, since its OpenAI ones lose the ids of parts of characters."""

    def tokenize(self, text: str) -> list[int]:
        """With the start token, if the model has one."""
        return self.post("/tokenize", {"content": text, "add_special": True}, _tokens)

    def tokenize_chat(self, chat: Json) -> list[int]:
        """It always goes on from an assistant's last message, so another must close that."""
        if not (chat.get("add_generation_prompt") or chat.get("continue_final_message")):
            chat = {**chat, "messages": [*chat["messages"], {"role": "user", "content": "."}]}
        return self.tokenize(self.post("/apply-template", chat, partial(field, "prompt", str)))

    def likeliest(self, prompts: Sequence[Sequence[int]], count: int) -> list[Likeliest]:
        """It lists none if it samples part of a character, so it is made to take a whole one."""

        def read(content: bytes) -> list[Likeliest]:
            found = _llama_completions(content if len(prompts) > 1 else b"[%b]" % content)
            results = {each.index: each for each in found}
            return [_llama_listed(results[index])[0] for index in range(len(prompts))]

        forced = {"samplers": ["top_k"], "top_k": 1, "logit_bias": [[self._full_stop, 1000]]}
        body = self._body(prompts, 1, count) | forced
        return self.post("/completion", body, read, self.habits.neutral)

    def complete(
        self, prompt: Sequence[int], length: int, query: BlockQuery, seed: int, listed: int
    ) -> Sampled:
        """Its samplers are put in the order of ours. By default, its temperature comes last."""

        def read(content: bytes) -> Sampled:
            found = LlamaCompletion.model_validate_json(content)
            is_whole = has_ended(found.stop_type, len(found.tokens), length)
            return found.tokens, is_whole, _llama_listed(found)

        needed, spare = self.sampling(query.params, seed)
        needed["logit_bias"] = [[token, False] for token in sorted(query.banned)]
        needed["ignore_eos"] = bool(query.banned)  # It may know of more end tokens than we do.
        return self.post("/completion", self._body(prompt, length, listed) | needed, read, spare)

    @cached_property
    def _full_stop(self) -> int:
        return self.post("/tokenize", {"content": "."}, _tokens)[-1]

    def _body(self, prompt: Any, length: int, listed: int) -> dict[str, Any]:
        body = {"prompt": prompt, "n_predict": length, "n_probs": listed, "cache_prompt": True}
        wanted = ["index", "tokens", "stop_type", "completion_probabilities"]
        return body | {"return_tokens": True, "response_fields": wanted}


def _llama_listed(result: LlamaCompletion) -> list[Likeliest]:
    places = result.completion_probabilities
    return [{each.id: each.logprob for each in place.top_logprobs} for place in places]
