"""What a server's replies must hold. One that does not fit is a failure, and never an answer."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, TypeAdapter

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


class _Sizes(BaseModel):
    size: int | None = None
    n_ctx: NonNegativeInt | None = None


class Card(BaseModel, coerce_numbers_to_str=True):
    """What /v1/models says of a model."""

    id: str
    owned_by: str | None = None
    root: str | None = None
    created: Any = None
    max_model_len: NonNegativeInt | None = None
    meta: Annotated[_Sizes, BeforeValidator(lambda given: given or {})] = _Sizes()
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


class _Logprobs(BaseModel):
    top_logprobs: list[dict[str, Logprob]] | None = None


class Choice(BaseModel):
    """One completion, with vLLM's additions."""

    index: int = 0
    finish_reason: str | None = None
    stop_reason: Any = None
    text: str | None = None
    message: _Message | None = None
    token_ids: list[Token] | None = None
    prompt_token_ids: list[Token] | None = None
    logprobs: _Logprobs | None = None


class _Usage(BaseModel):
    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None
    total_tokens: NonNegativeInt | None = None


class Completions(BaseModel):
    """Of both of OpenAI's routes."""

    choices: Annotated[list[Choice], Field(min_length=1)]
    usage: _Usage | None = None
    model: str | None = None
    system_fingerprint: str | None = None
    error: None = None

    @property
    def tokens_written(self) -> int | None:
        """Some servers count a model's thoughts only in the total, and some count nothing."""
        usage = self.usage or _Usage()
        if usage.prompt_tokens and usage.total_tokens:
            return max(usage.total_tokens - usage.prompt_tokens, usage.completion_tokens or 0)
        return usage.completion_tokens or None


class Tokens(BaseModel):
    """Of /tokenize."""

    tokens: list[Token]


class _Listed(BaseModel):
    id: Token
    logprob: Logprob


class _Place(BaseModel):
    top_logprobs: list[_Listed]


class LlamaCompletion(Tokens):
    """Of llama-server's /completion."""

    index: int = 0
    stop_type: str
    completion_probabilities: list[_Place] = []


class OllamaCompletion(BaseModel):
    """Of Ollama's /api/generate and /api/chat."""

    response: str = ""
    message: _Message = _Message()
    done_reason: str | None = None
    eval_count: NonNegativeInt | None = None


class _Rendered(BaseModel):
    prompt: str


def rendered(content: bytes) -> str:
    """Of llama-server's /apply-template."""
    return _Rendered.model_validate_json(content).prompt


llama_completions = TypeAdapter(list[LlamaCompletion]).validate_json
fields = TypeAdapter(dict[str, Any]).validate_json
