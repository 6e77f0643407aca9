"""The bodies of requests, and the errors that answer bad ones."""

import re
from inspect import signature
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, field_validator
from starlette.responses import JSONResponse
from transformers import PreTrainedTokenizerBase

from valuetree.errors import ValuetreeError, is_out_of_memory

Json = dict[str, Any]
ELSEWHERE = "For the rest of OpenAI's API, use vLLM with the plug-in valuetree.vllm:Guided"

# Clients send these whether or not they use them. Any other value would change the answer.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["min_tokens", "top_logprobs", "mirostat", "top_a", "n_probs"], (0,)),
    **dict.fromkeys(["repeat_penalty", "length_penalty", "best_of", "tfs_z"], (1,)),
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output"], (False,)),
    **dict.fromkeys(["early_stopping", "return_prompt_text", "return_text"], (False,)),
    **dict.fromkeys(["do_sample", "include_reasoning", "spaces_between_special_tokens"], (True,)),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    **dict.fromkeys(["suffix", "grammar"], ("",)),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id"}
_IGNORED |= {"prompt_cache_key", "prompt_cache_retention", "cache_prompt", "keep_alive"}
_IGNORED |= {"parallel_tool_calls", "prediction", "priority"}
# As an option for the template, any of these would go to the call that applies it.
_NOT_OPTIONS = {"messages", *signature(PreTrainedTokenizerBase.apply_chat_template).parameters}
_MOST_ENTRIES = 1024
_MOST_MESSAGES = 4096
_MOST_STOPS = 16
_LONGEST_STOP = 256
_LONGEST_MESSAGE = 500

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
"""An error for each bad item of a long list would take seconds, and much memory."""
Whole = Annotated[StrictInt, Field(ge=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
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

    def body(self) -> Json:
        """What the client is sent."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def response(self) -> JSONResponse:
        """With the headers that its status calls for."""
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return JSONResponse(self.body(), self.status, headers.get(self.status))


class StreamOptions(BaseModel):
    """When a stream reports how many tokens it has used."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ResponseFormat(BaseModel):
    """Text, any JSON object, or JSON that follows a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = None


class Body(BaseModel):
    """What both routes take. Fields that are not listed here are a method's settings."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None
    max_tokens: Whole | None = None
    max_completion_tokens: Whole | None = None
    n: Annotated[StrictInt, Field(ge=1)] | None = None
    seed: Annotated[StrictInt, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[Items[StopText], Field(max_length=_MOST_STOPS)] | None = None
    echo: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[StrictInt, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    logit_bias: dict[Annotated[int, Field(ge=0)], float] | None = None
    response_format: ResponseFormat | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    reasoning_effort: Annotated[str, Field(pattern="^[a-z]{1,16}$")] | None = None
    cache_salt: str | None = None
    server_defaults: bool | None = None
    return_kl: bool | None = None
    return_values: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("logit_bias", "chat_template_kwargs", mode="before", check_fields=False)
    @classmethod
    def _not_too_many(cls, value: Any) -> Any:
        if isinstance(value, dict) and len(value) > _MOST_ENTRIES:
            raise ValueError(f"give at most {_MOST_ENTRIES} entries")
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

    @property
    def length(self) -> int | None:
        """The most new tokens, by either of that limit's names."""
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def json_schema(self) -> Json | None:
        """What the answer must follow."""
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return {"type": "object"}
        schema = (wanted.json_schema or {}).get("schema")
        if not isinstance(schema, dict):
            raise ApiError("response_format needs json_schema.schema, an object", "response_format")
        return schema

    def method_settings(self) -> Json:
        """The fields that are not the API's own. One that is null or empty is as good as absent."""
        given = self.model_extra or {}
        extra = {key: value for key, value in given.items() if value not in (None, [], {})}
        for key in extra.keys() & _NEUTRAL.keys():
            if extra[key] not in _NEUTRAL[key]:
                raise ApiError(f"this server does not support this {key}. {ELSEWHERE}", key)
        return {key: extra[key] for key in extra if key not in _NEUTRAL and key not in _IGNORED}


class CompletionBody(Body):
    """Of /v1/completions."""

    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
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

    echo: Literal[False] | None = None
    messages: Annotated[Items[Json], Field(min_length=1, max_length=_MOST_MESSAGES)]
    tools: Annotated[Items[Json], Field(max_length=_MOST_ENTRIES)] | None = None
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
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to list beside each, if log-probabilities are wanted."""
        return (self.top_logprobs or 0) if self.logprobs or self.top_logprobs else None


class TokenizeBody(ChatBody):
    """Of /tokenize."""


AnyBody = CompletionBody | ChatBody
