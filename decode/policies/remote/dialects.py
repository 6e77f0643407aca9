"""How servers take and give token ids, which OpenAI's API does not define."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from valuetree.decode.policies.remote.endpoint import Endpoint
from valuetree.decode.queries import BlockQuery

Likeliest = dict[int, float]
"""The log-probabilities of some tokens, at temperature 1 and before any is banned."""


class Completion(NamedTuple):
    """Sampled tokens."""

    tokens: list[int]
    has_ended: bool
    """Whether the model ended its text, rather than run out of tokens."""
    likeliest: list[Likeliest]
    """Before each token, if they were asked for. A server may leave some out."""


class Dialect(Protocol):
    """One kind of server."""

    @property
    def more_logprobs(self) -> str:
        """The server's flag that lets it list more tokens."""

    def tokenize(self, text: str) -> list[int]:
        """The server's ids for a text, perhaps with special tokens around them."""

    def likeliest(self, prompts: Sequence[Sequence[int]], count: int) -> list[Likeliest]:
        """The likeliest tokens after each prompt, by one request, so that they share a pass."""

    def complete(
        self, prompt: Sequence[int], length: int, query: BlockQuery, seed: int, listed: int
    ) -> Completion:
        """Up to `length` tokens, with the `listed` likeliest before each."""


@dataclass(frozen=True)
class VllmDialect:
    """vLLM's additions to OpenAI's completions, which `valuetree serve` has too."""

    endpoint: Endpoint
    model: str
    more_logprobs: str

    def tokenize(self, text: str) -> list[int]:
        """By a request that shows, too, whether the server has these additions."""
        body = self._body(text, 1, listed=0)
        return self.endpoint.post(
            "completions", body, lambda answer: list(answer["choices"][0]["prompt_token_ids"])
        )

    def likeliest(self, prompts: Sequence[Sequence[int]], count: int) -> list[Likeliest]:
        """Those before a token that is then thrown away."""

        def read(answer: Any) -> list[Likeliest]:
            choices = {choice["index"]: choice for choice in answer["choices"]}
            return [self._listed(choices[index])[0] for index in range(len(prompts))]

        body = self._body(prompts, 1, count) | {"temperature": 0}
        return self.endpoint.post("completions", body, read)

    def complete(
        self, prompt: Sequence[int], length: int, query: BlockQuery, seed: int, listed: int
    ) -> Completion:
        """Neutral settings are sent too, or the model's own generation config would apply."""

        def read(answer: Any) -> Completion:
            [choice] = answer["choices"]
            has_ended = choice["finish_reason"] != "length"
            likeliest = self._listed(choice) if listed else []
            return Completion(list(choice["token_ids"]), has_ended, likeliest)

        params = query.params
        body = self._body(prompt, length, listed) | {"seed": seed, "repetition_penalty": 1.0}
        body |= {name: getattr(params, name) for name in ("temperature", "top_k", "top_p", "min_p")}
        if params.typical_p < 1:
            body["typical_p"] = params.typical_p
        if query.banned:
            body["logit_bias"] = dict.fromkeys(map(str, sorted(query.banned)), -100)
        return self.endpoint.post("completions", body, read)

    def _body(self, prompt: Any, length: int, listed: int) -> dict[str, Any]:
        body = {"model": self.model, "prompt": prompt, "max_tokens": length}
        body["return_token_ids"] = True
        if listed:
            body |= {"logprobs": listed, "return_tokens_as_token_ids": True}
        return body

    @staticmethod
    def _listed(choice: Any) -> list[Likeliest]:
        return [
            {int(name.removeprefix("token_id:")): float(value) for name, value in top.items()}
            for top in choice["logprobs"]["top_logprobs"]
        ]


@dataclass(frozen=True)
class LlamaDialect:
    """llama-server's own routes, since its OpenAI ones lose the ids of parts of characters."""

    endpoint: Endpoint
    model: str
    plain_token: int
    """Any token that is a whole character."""
    more_logprobs: str = ""

    def tokenize(self, text: str) -> list[int]:
        """Without special tokens."""
        body = {"model": self.model, "content": text}
        return self.endpoint.post("/tokenize", body, lambda answer: list(answer["tokens"]))

    def likeliest(self, prompts: Sequence[Sequence[int]], count: int) -> list[Likeliest]:
        """It lists none if it samples part of a character, so it is made to take a whole one."""

        def read(answer: Any) -> list[Likeliest]:
            results = {each["index"]: each for each in (answer if len(prompts) > 1 else [answer])}
            return [self._listed(results[index])[0] for index in range(len(prompts))]

        forced = {"samplers": ["top_k"], "top_k": 1, "logit_bias": [[self.plain_token, 1000]]}
        return self.endpoint.post("/completion", self._body(prompts, 1, count) | forced, read)

    def complete(
        self, prompt: Sequence[int], length: int, query: BlockQuery, seed: int, listed: int
    ) -> Completion:
        """Its samplers are put in the order of ours. By default, its temperature comes last."""

        def read(answer: Any) -> Completion:
            likeliest = self._listed(answer) if listed else []
            return Completion(list(answer["tokens"]), answer["stop_type"] == "eos", likeliest)

        names = ("temperature", "top_k", "top_p", "min_p", "typical_p")
        body = self._body(prompt, length, listed) | {
            **{name: getattr(query.params, name) for name in names},
            "samplers": ["temperature", "top_k", "top_p", "min_p", "typ_p"],
            "seed": seed,
            "logit_bias": [[token, False] for token in sorted(query.banned)],
            "ignore_eos": bool(query.banned),  # It may know of more end tokens than we do.
        }
        return self.endpoint.post("/completion", body, read)

    def _body(self, prompt: Any, length: int, listed: int) -> dict[str, Any]:
        return {
            "model": self.model,
            "prompt": prompt,
            "n_predict": length,
            "n_probs": listed,
            "cache_prompt": True,
            "return_tokens": True,
            "response_fields": ["index", "tokens", "stop_type", "completion_probabilities"],
        }

    @staticmethod
    def _listed(result: Any) -> list[Likeliest]:
        return [
            {int(each["id"]): float(each["logprob"]) for each in place["top_logprobs"]}
            for place in result.get("completion_probabilities", ())
        ]
