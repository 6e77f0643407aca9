"""The bodies of requests, and the errors that answer bad ones."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, field_validator

from valuetree.errors import ValuetreeError, is_out_of_memory

# Clients send these whether or not they use them. Any other value would change the answer.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "best_of": (1,),
    "min_tokens": (0,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}
_IGNORED = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "parallel_tool_calls",
    "cache_prompt",
}
_MOST_BANS = 1024
_MOST_STOPS = 16
_LONGEST_STOP = 256
_LONGEST_MESSAGE = 500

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
    stop: Annotated[list[StopText], Field(max_length=_MOST_STOPS)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[StrictInt, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    logit_bias: Annotated[dict[int, float], Field(max_length=_MOST_BANS)] | None = None
    ignore_eos: bool | None = None
    mix: list[Annotated[float, Field(ge=0)]] | None = None
    proxy_strength: Annotated[float, Field(ge=0)] | None = None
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

    @classmethod
    def read(cls, content: bytes) -> Self:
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
        """The fields that are not the API's own. As everywhere, null is the same as absent."""
        extra = {key: value for key, value in (self.model_extra or {}).items() if value is not None}
        for key in extra.keys() & _NEUTRAL.keys():
            if extra[key] not in _NEUTRAL[key]:
                raise ApiError(f"this server does not support {key}: leave it out", key)
        return {key: extra[key] for key in extra if key not in _NEUTRAL and key not in _IGNORED}


class CompletionBody(Body):
    """Of /v1/completions."""

    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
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


class TextPart(BaseModel):
    """A piece of a message. Only text is understood."""

    type: Literal["text"]
    text: str


class Message(BaseModel):
    """One turn of a chat."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value

    def plain(self) -> dict[str, Any]:
        """As a chat template takes it."""
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content or ())}


class ChatBody(Body):
    """Of /v1/chat/completions."""

    messages: Annotated[list[Message], Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: Whole | None = None

    @property
    def prompts(self) -> list[Any]:
        """Its one chat."""
        return [self.messages]

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to list beside each, if log-probabilities are wanted."""
        return (self.top_logprobs or 0) if self.logprobs or self.top_logprobs else None
