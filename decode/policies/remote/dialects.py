"""How servers differ: in their own defaults, and in how they take and give token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from valuetree.decode.policies.remote import replies
from valuetree.decode.policies.remote.replies import Choice, Completions, LlamaCompletion, Tokens
from valuetree.decode.queries import BlockQuery, SamplingParams
from valuetree.errors import ValuetreeError
from valuetree.runtime.endpoint import BrokenError, Endpoint, Json, RefusedError

Likeliest = dict[int, float]
"""The log-probabilities of some tokens, at temperature 1 and before any is banned."""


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
    "valuetree": Habits(_VLLM | {"server_defaults": False}, [], "--max_logprobs"),
    "llamacpp": Habits(
        _LLAMA | {"samplers": _LLAMA_SAMPLERS, "mirostat": 0, "stop": [], "ignore_eos": False}
    ),
    "ollama": Habits(_LLAMA | {"presence_penalty": 0.0, "frequency_penalty": 0.0}, ["typical_p"]),
}


@dataclass
class Server:
    """One model on a server."""

    endpoint: Endpoint
    model: str
    habits: Habits
    fingerprint: str | None = None
    """Of its weights, if every reply states that."""
    _answering: str | None = None
    """The model that its first reply named. A gateway may fall back on another."""

    def sampling(self, params: SamplingParams, seed: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """The fields that a request needs, and those that it can spare."""
        needed = params.model_dump(include=set(SamplingParams.model_fields), exclude_defaults=True)
        for name in needed.keys() & self.habits.lacks:
            raise ValuetreeError(f"this server has no --{name}: drop it")
        # Many hosts are colder by default than OpenAI is.
        return needed, {"temperature": 1.0, "seed": seed, **self.habits.neutral}

    def completions(self, content: bytes) -> Completions:
        """A reply, provided that it comes from the same model as the earlier ones."""
        reply = Completions.model_validate_json(content)
        self._answering = self._answering or reply.model
        has_other_weights = self.fingerprint and reply.system_fingerprint != self.fingerprint
        if has_other_weights or (reply.model and reply.model != self._answering):
            raise BrokenError("it now has other weights than at the start: restore those")
        return reply


class Completion(NamedTuple):
    """Sampled tokens."""

    tokens: list[int]
    has_ended: bool
    """Whether the model ended its text, rather than run out of tokens."""
    likeliest: list[Likeliest]
    """Before each token, if they were asked for. A server may leave some out."""


class Dialect(Protocol):
    """A way to take and give token ids, which OpenAI's API does not define."""

    def tokenize(self, text: str) -> list[int]:
        """The server's ids for a text, perhaps with special tokens around them."""

    def tokenize_chat(self, chat: Json) -> list[int]:
        """The ids of a chat in the server's template. `chat` is the body of vLLM's /tokenize."""

    def likeliest(self, prompts: Sequence[Sequence[int]], count: int) -> list[Likeliest]:
        """The likeliest tokens after each prompt, by one request, so that they share a pass."""

    def complete(
        self, prompt: Sequence[int], length: int, query: BlockQuery, seed: int, listed: int
    ) -> Completion:
        """Up to `length` tokens, with the `listed` likeliest before each."""


@dataclass(frozen=True)
class VllmDialect:
    """vLLM's additions to OpenAI's completions, which `valuetree serve` and SGLang have too."""

    server: Server

    def tokenize(self, text: str) -> list[int]:
        """By a request that shows, too, whether the server has these additions."""

        def read(content: bytes) -> list[int]:
            choice = self.server.completions(content).choices[0]
            if choice.prompt_token_ids is None:
                replies.has_ended(choice.finish_reason, 1, 1)  # A failure shows nothing.
                raise RefusedError("it ignores return_token_ids")
            return choice.prompt_token_ids

        return self.server.endpoint.ask("completions", read, self._body(text, 1, listed=0))

    def tokenize_chat(self, chat: Json) -> list[int]:
        """No model runs for this."""
        body = {"model": self.server.model, **chat}
        spare = {key: False for key in self.server.habits.neutral if key == "server_defaults"}
        return self.server.endpoint.post("/tokenize", body, _tokens, spare)

    def likeliest(self, prompts: Sequence[Sequence[int]], count: int) -> list[Likeliest]:
        """Those before a token that is then thrown away."""

        def read(content: bytes) -> list[Likeliest]:
            choices = {choice.index: choice for choice in self.server.completions(content).choices}
            return [self._listed(choices[index])[0] for index in range(len(prompts))]

        body = self._body(prompts if len(prompts) > 1 else prompts[0], 1, count) | {
            "temperature": 0
        }
        return self.server.endpoint.post("completions", body, read, self.server.habits.neutral)

    def complete(
        self, prompt: Sequence[int], length: int, query: BlockQuery, seed: int, listed: int
    ) -> Completion:
        """Neutral settings are sent too, or the model's own generation config would apply."""

        def read(content: bytes) -> Completion:
            [choice] = self.server.completions(content).choices
            tokens = choice.token_ids or []
            has_ended = replies.has_ended(choice.finish_reason, len(tokens), length)
            if choice.token_ids is None or len(tokens) > length:
                raise ValueError("these are not the text's tokens")
            if has_ended and (query.banned or isinstance(choice.stop_reason, str)):
                raise BrokenError("it ended a text by a stop text or an end token of its own")
            return Completion(tokens, has_ended, self._listed(choice) if listed else [])

        needed, spare = self.server.sampling(query.params, seed)
        if query.banned:
            needed["logit_bias"] = dict.fromkeys(map(str, sorted(query.banned)), -100)
            spare["ignore_eos"] = True  # It may know of more end tokens than we do.
        body = self._body(prompt, length, listed) | needed
        return self.server.endpoint.post("completions", body, read, _VLLM | spare)

    def _body(self, prompt: Any, length: int, listed: int) -> dict[str, Any]:
        body = {"model": self.server.model, "prompt": prompt, "max_tokens": length}
        body["return_token_ids"] = True
        if listed:
            body |= {"logprobs": listed, "return_tokens_as_token_ids": True}
        return body

    @staticmethod
    def _listed(choice: Choice) -> list[Likeliest]:
        replies.has_ended(choice.finish_reason, 1, 1)
        places = choice.logprobs.top_logprobs if choice.logprobs else None
        if places is None:
            raise RefusedError("it gives no log-probabilities")
        if not all(name.startswith("token_id:") for top in places for name in top):
            raise RefusedError("it names them by their text, and not by their ids")
        return [{_id(name): value for name, value in top.items()} for top in places]


@dataclass(frozen=True)
class LlamaDialect:
    """llama-server's own routes, since its OpenAI ones lose the ids of parts of characters."""

    server: Server
    plain_token: int
    """Any token that is a whole character."""

    def tokenize(self, text: str) -> list[int]:
        """With the start token, if the model has one."""
        body = {"model": self.server.model, "content": text, "add_special": True}
        return self.server.endpoint.ask("/tokenize", _tokens, body)

    def tokenize_chat(self, chat: Json) -> list[int]:
        """It always goes on from an assistant's last message, so another must close that."""
        body = {"model": self.server.model, **chat}
        if not (chat.get("add_generation_prompt") or chat.get("continue_final_message")):
            body["messages"] = [*chat["messages"], {"role": "user", "content": "."}]
        text = self.server.endpoint.ask("/apply-template", replies.rendered, body)
        return self.tokenize(text)

    def likeliest(self, prompts: Sequence[Sequence[int]], count: int) -> list[Likeliest]:
        """It lists none if it samples part of a character, so it is made to take a whole one."""

        def read(content: bytes) -> list[Likeliest]:
            found = replies.llama_completions(content if len(prompts) > 1 else b"[%b]" % content)
            results = {each.index: each for each in found}
            return [self._listed(results[index])[0] for index in range(len(prompts))]

        forced = {"samplers": ["top_k"], "top_k": 1, "logit_bias": [[self.plain_token, 1000]]}
        body = self._body(prompts, 1, count) | forced
        return self.server.endpoint.post("/completion", body, read, self.server.habits.neutral)

    def complete(
        self, prompt: Sequence[int], length: int, query: BlockQuery, seed: int, listed: int
    ) -> Completion:
        """Its samplers are put in the order of ours. By default, its temperature comes last."""

        def read(content: bytes) -> Completion:
            found = LlamaCompletion.model_validate_json(content)
            has_ended = replies.has_ended(found.stop_type, len(found.tokens), length)
            return Completion(found.tokens, has_ended, self._listed(found))

        needed, spare = self.server.sampling(query.params, seed)
        needed["logit_bias"] = [[token, False] for token in sorted(query.banned)]
        needed["ignore_eos"] = bool(query.banned)  # It may know of more end tokens than we do.
        body = self._body(prompt, length, listed) | needed
        return self.server.endpoint.post("/completion", body, read, spare)

    def _body(self, prompt: Any, length: int, listed: int) -> dict[str, Any]:
        return {
            "model": self.server.model,
            "prompt": prompt,
            "n_predict": length,
            "n_probs": listed,
            "cache_prompt": True,
            "return_tokens": True,
            "response_fields": ["index", "tokens", "stop_type", "completion_probabilities"],
        }

    @staticmethod
    def _listed(result: LlamaCompletion) -> list[Likeliest]:
        places = result.completion_probabilities
        return [{each.id: each.logprob for each in place.top_logprobs} for place in places]


def _tokens(content: bytes) -> list[int]:
    return Tokens.model_validate_json(content).tokens


def _id(name: str) -> int:
    token = int(name.removeprefix("token_id:"))
    if token < 0:
        raise ValueError("no token has this id")
    return token
