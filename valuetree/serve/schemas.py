"""The bodies of requests, and the errors that answer bad ones."""

import re
from inspect import signature
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, field_validator
from transformers import PreTrainedTokenizerBase

from valuetree.errors import ValuetreeError, is_out_of_memory

# Clients send these whether or not they use them. Any other value would change the answer.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "min_tokens", "top_logprobs"], (0,)),
    **dict.fromkeys(["mirostat", "top_a", "n_probs", "priority"], (0,)),
    **dict.fromkeys(["repetition_penalty", "repeat_penalty", "length_penalty"], (1,)),
    **dict.fromkeys(["best_of", "tfs_z"], (1,)),
    **dict.fromkeys(["echo", "use_beam_search", "include_stop_str_in_output"], (False,)),
    **dict.fromkeys(["early_stopping", "return_prompt_text", "return_text"], (False,)),
    **dict.fromkeys(["do_sample", "include_reasoning", "spaces_between_special_tokens"], (True,)),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    **dict.fromkeys(["suffix", "grammar"], ("",)),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id"}
_IGNORED |= {"prompt_cache_key", "prompt_cache_retention", "cache_prompt", "keep_alive"}
_IGNORED |= {"parallel_tool_calls", "prediction"}
# As an option for the template, any of these would go to the call that applies it.
_NOT_OPTIONS = {"messages", *signature(PreTrainedTokenizerBase.apply_chat_template).parameters}
_MOST_BANS = 1024
_MOST_STOPS = 16
_LONGEST_STOP = 256
_LONGEST_MESSAGE = 500

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
"""An error for each bad item of a long list would take seconds, and much memory."""
Whole = Annotated[StrictInt, Field(ge=0)]
StopText = Annotated[str, Field(max_length=_LONGEST_STOP)]


class ApiError(Exception):
    """A refusal, in the form that OpenAI's clients read."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.param = param and param[:_LONGEST_MESSAGE]
        self.status = status
        self.code = code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Clients retry any 5xx, so whatever a user can mend is a 400."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ValuetreeError):
            return cls(re.sub(r"(?<!\S)--(?=[a-z])", "", str(error)))  # A request has no flags.
        if is_out_of_memory(error):
            return cls("the server ran out of memory: try again", status=503)
        return cls("the server failed, and its log says why", status=500)

    def body(self) -> dict[str, Any]:
        """What the client is sent."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


class StreamOptions(BaseModel):
    """When a stream reports how many tokens it has used."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(BaseModel):
    """What both routes take. Fields that are not listed here are a method's settings."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None
    max_tokens: Whole | None = None
    max_completion_tokens: Whole | None = None
    n: Annotated[StrictInt, Field(ge=1)] | None = None
    seed: Annotated[StrictInt, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[Items[StopText], Field(max_length=_MOST_STOPS)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[StrictInt, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    logit_bias: dict[int, float] | None = None
    ignore_eos: bool | None = None
    mix: Items[Annotated[float, Field(ge=0)]] | None = None
    dial: float | dict[str, float] | None = None
    proxy_strength: Annotated[float, Field(ge=0)] | None = None
    skip_special_tokens: bool | None = None
    reasoning_effort: Annotated[str, Field(pattern="^[a-z]{1,16}$")] | None = None
    cache_salt: str | None = None
    server_defaults: bool | None = None
    return_values: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("mix", mode="before")
    @classmethod
    def _as_the_flag_is_written(cls, value: Any) -> Any:
        return value.split(",") if isinstance(value, str) else value

    @field_validator("logit_bias", "chat_template_kwargs", mode="before", check_fields=False)
    @classmethod
    def _not_too_many(cls, value: Any) -> Any:
        if isinstance(value, dict) and len(value) > _MOST_BANS:
            raise ValueError(f"give at most {_MOST_BANS} entries")
        return value

    @classmethod
    def read(cls, content: bytes | bytearray) -> Self:
        """Validate JSON, turning the first problem into a one-line error."""
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
        param = str(problem["loc"][0]) if problem["loc"] else None
        place = param if param == "prompt" else ".".join(map(str, problem["loc"]))
        reason = (
            "give text, token ids, or a list of either" if place == "prompt" else problem["msg"]
        )
        raise ApiError(f"{place or 'the body'}: {reason}", param)

    def method_settings(self) -> dict[str, Any]:
        """The fields that are not the API's own. One that is null or empty is as good as absent."""
        given = self.model_extra or {}
        extra = {key: value for key, value in given.items() if value not in (None, [], {})}
        for key in extra.keys() & _NEUTRAL.keys():
            if extra[key] not in _NEUTRAL[key]:
                raise ApiError(f"this server does not support {key}: leave it out", key)
        return {key: extra[key] for key in extra if key not in _NEUTRAL and key not in _IGNORED}


class CompletionBody(Body):
    """Of /v1/completions."""

    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    echo: bool | None = None
    logprobs: Whole | None = None

    @property
    def prompts(self) -> list[Any]:
        """Each is text or token ids."""
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to list beside each, if log-probabilities are wanted."""
        return self.logprobs


class ChatBody(Body):
    """Of /v1/chat/completions."""

    messages: Annotated[Items[dict[str, Any]], Field(min_length=1)]
    tools: Items[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Whole | None = None

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_plain_options(cls, options: dict[str, Any] | None) -> dict[str, Any] | None:
        for key, value in (options or {}).items():
            if key in _NOT_OPTIONS or isinstance(value, list | dict):
                raise ValueError(f"a request cannot set {key[:100]}")
        return options

    @property
    def prompts(self) -> list[Any]:
        """Its one chat."""
        return [self.messages]

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to list beside each, if log-probabilities are wanted."""
        return (self.top_logprobs or 0) if self.logprobs or self.top_logprobs else None


class TokenizeBody(ChatBody):
    """Of /tokenize."""
