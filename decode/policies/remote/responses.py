"""What a server's responses must hold. One that does not fit is a failure, and never an answer."""

from typing import Annotated, Any

from pydantic import AliasPath, BaseModel, Field, NonNegativeInt, TypeAdapter

from valuetree.runtime.endpoint import BrokenError, RefusedError

Token = Annotated[int, Field(ge=0, lt=2**31)]
Logprob = Annotated[float, Field(le=0.01)]  # Rounding may take a certainty just past 0.

_ENDED = {"stop", "eos", "eos_token", "stop_sequence", "end_turn"}
_AT_LIMIT = {"length", "limit", "max_tokens", "model_length"}


def has_ended(reason: str | None, count: int | None, asked: int) -> bool:
    """Whether the model ended its text, rather than write all the tokens that were `asked` for.

    `count` is how many it wrote, if the server says. Any third outcome is raised.
    """
    known = (reason or "").lower()
    if known in _ENDED:
        return True
    if known in ("tool_calls", "function_call"):
        raise RefusedError("the server answered with a tool call, which is no text: drop the tools")
    if known not in _AT_LIMIT and (reason or (count or 0) < asked):
        raise BrokenError(f"it broke off a text, with the finish_reason {reason or 'null'}")
    if count is not None and count < asked:
        raise BrokenError(
            f"a limit of its own cut a text at {count} of {asked} tokens: lower --max_new_tokens"
        )
    return False


def _within(outer: str, name: str) -> Any:
    return Field(None, validation_alias=AliasPath(outer, name))


class Card(BaseModel, coerce_numbers_to_str=True):
    """What /v1/models says of a model."""

    id: str
    owned_by: str | None = None
    root: str | None = None
    created: Any = None
    max_model_len: NonNegativeInt | None = None
    n_ctx: NonNegativeInt | None = _within("meta", "n_ctx")
    size: int | None = _within("meta", "size")
    system_fingerprint: str | None = None


class _Cards(BaseModel):
    data: list[Card] | None = None
    error: None = None


def cards_in(content: bytes) -> list[Card]:
    """Of /v1/models, which some hosts answer with a bare list."""
    found = TypeAdapter[_Cards | list[Card]](_Cards | list[Card]).validate_json(content)
    return found if isinstance(found, list) else found.data or []


class _Part(BaseModel):
    text: str = ""


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text for part in self.content)
        return self.content or self.refusal or ""


class Choice(BaseModel):
    """One completion, with vLLM's additions."""

    index: int = 0
    finish_reason: str | None = None
    stop_reason: Any = None
    text: str | None = None
    message: _Message | None = None
    token_ids: list[Token] | None = None
    prompt_token_ids: list[Token] | None = None
    top_logprobs: list[dict[str, Logprob]] | None = _within("logprobs", "top_logprobs")


class Completions(BaseModel):
    """Of both of OpenAI's routes."""

    choices: Annotated[list[Choice], Field(min_length=1)]
    prompt_tokens: NonNegativeInt | None = _within("usage", "prompt_tokens")
    completion_tokens: NonNegativeInt | None = _within("usage", "completion_tokens")
    total_tokens: NonNegativeInt | None = _within("usage", "total_tokens")
    model: str | None = None
    system_fingerprint: str | None = None
    error: None = None

    @property
    def tokens_written(self) -> int | None:
        """Some servers count a model's thoughts only in the total, and some count nothing."""
        if self.prompt_tokens and self.total_tokens:
            return max(self.total_tokens - self.prompt_tokens, self.completion_tokens or 0)
        return self.completion_tokens or None


class _Listed(BaseModel):
    id: Token
    logprob: Logprob


class _Place(BaseModel):
    top_logprobs: list[_Listed]


class LlamaCompletion(BaseModel):
    """Of llama-server's /completion."""

    index: int = 0
    tokens: list[Token]
    stop_type: str
    completion_probabilities: list[_Place] = []


class OllamaCompletion(BaseModel):
    """Of Ollama's /api/generate and /api/chat."""

    response: str = ""
    message: _Message = _Message()
    done_reason: str | None = None
    eval_count: NonNegativeInt | None = None


def field(name: str, kind: Any, content: bytes) -> Any:
    """One field of a response, which must be of this type."""
    fields = TypeAdapter(dict[str, Any]).validate_json(content)
    return TypeAdapter(kind).validate_python(fields.get(name))
