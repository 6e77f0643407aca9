"""From a request's body to jobs for the engine, with every limit checked."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from valuetree.config.serve import Limits
from valuetree.data.prompts import Prompt, as_chats
from valuetree.decode.jobs import Job
from valuetree.decode.prefix import Task
from valuetree.decode.tasks import end_tokens
from valuetree.serve.catalog import DEFAULT, Catalog, Offer
from valuetree.serve.schemas import ApiError, ChatBody, CompletionBody
from valuetree.serve.steering import job_settings

_COMPLETION_TOKENS = 16  # OpenAI's default.
_CHAT_TOKENS = 1024
_BAN = -100
_MOST_LOGPROBS = 500_000  # In one response.


@dataclass(frozen=True, eq=False)
class Order:
    """A checked request: a job for each of its prompts."""

    body: CompletionBody | ChatBody
    model: str
    jobs: list[Job]

    @property
    def echoes(self) -> bool:
        """Whether each choice begins with its prompt."""
        return isinstance(self.body, CompletionBody) and bool(self.body.echo)

    @property
    def generates(self) -> bool:
        """With a length of 0, a job still runs for one token, which is not reported."""
        return _asked_length(self.body) != 0

    @property
    def choices(self) -> int:
        """How many completions it asks for."""
        return sum(len(job.samples) for job in self.jobs)


def take_order(body: CompletionBody | ChatBody, catalog: Catalog, limits: Limits) -> Order:
    """The request's jobs. Any thread may call this, since it runs no model."""
    name = body.model or DEFAULT
    offer = catalog.find(name)
    samples = range(body.n or 1)
    if len(body.prompts) * samples.stop > limits.max_choices:
        message = f"n times the prompts is past this server's limit of {limits.max_choices}"
        raise ApiError(message, "n")
    if (body.alternatives or 0) > limits.max_logprobs:
        message = f"logprobs is past this server's limit of {limits.max_logprobs} (--max_logprobs)"
        raise ApiError(message, "logprobs")
    settings = job_settings(body, offer, catalog, limits)
    window = catalog.window(settings.roles)
    vocabulary = catalog.vocabulary(settings.roles)
    tasks = []
    for content in body.prompts:
        prompt, ids = _encoded(content, body, offer, catalog, vocabulary)
        length = _length(body, offer, len(ids), window)
        tasks.append(_task(prompt, ids, length, body, offer, catalog))
    ends = end_tokens(tasks) if offer.generation.ban_eos else []
    settings = replace(settings, banned=settings.banned | _banned(body, ends, vocabulary))
    streams = bool(body.stream)
    jobs = [
        Job(settings, index, task, samples, streams=streams) for index, task in enumerate(tasks)
    ]
    order = Order(body, name, jobs)
    _check_response_size(order)
    return order


def _banned(body: CompletionBody | ChatBody, ends: list[int], vocabulary: int) -> frozenset[int]:
    biases = {token: bias for token, bias in (body.logit_bias or {}).items() if bias}
    if any(bias > _BAN or not 0 <= token < vocabulary for token, bias in biases.items()):
        message = f"logit_bias can only ban tokens: give {_BAN} to ids from 0 to {vocabulary - 1}"
        raise ApiError(message, "logit_bias")
    banned = frozenset([*biases, *ends])
    if len(banned) >= vocabulary:
        raise ApiError("logit_bias leaves no token to write", "logit_bias")
    return banned


def _encoded(
    content: Any, body: CompletionBody | ChatBody, offer: Offer, catalog: Catalog, vocabulary: int
) -> tuple[Prompt, list[int]]:
    tokenization = catalog.tokenization
    is_chat = isinstance(body, ChatBody)
    param = "messages" if is_chat else "prompt"
    prompt = None
    if is_chat:
        chat = Prompt([message.plain() for message in content])
        [prompt] = as_chats([chat], offer.generation.model_copy(update={"chat": None}))
    elif isinstance(content, str):
        prompt = Prompt(content)
    ids = tokenization.ids(prompt) if prompt else content
    if not ids:
        raise ApiError("a prompt of token ids needs at least one", param)
    if min(ids) < 0 or max(ids) >= vocabulary:
        raise ApiError(f"the prompt's token ids must be from 0 to {vocabulary - 1}", param)
    return prompt or Prompt(tokenization.completion([], ids, ends=())), ids


def _asked_length(body: CompletionBody | ChatBody) -> int | None:
    return body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens


def _length(body: CompletionBody | ChatBody, offer: Offer, prompt_tokens: int, window: int) -> int:
    """A default shrinks to fit the window, and a length that was asked for must fit."""
    length = _asked_length(body)
    if length is None:
        usual = _CHAT_TOKENS if isinstance(body, ChatBody) else _COMPLETION_TOKENS
        length = min(offer.generation.max_new_tokens or usual, window - prompt_tokens)
    length = max(length, 1)
    if prompt_tokens + length > window:
        message = (
            f"the prompt's {prompt_tokens} tokens and {length} new ones are past this model's "
            f"limit of {window}: shorten the prompt, or lower max_tokens"
        )
        raise ApiError(message, "max_tokens", code="context_length_exceeded")
    return length


def _task(
    prompt: Prompt,
    ids: list[int],
    length: int,
    body: CompletionBody | ChatBody,
    offer: Offer,
    catalog: Catalog,
) -> Task:
    tokenization = catalog.tokenization
    ends = frozenset() if body.ignore_eos else tokenization.stop_after(prompt, ids)
    stops = offer.generation.stop if body.stop is None else body.stop
    spell = partial(tokenization.completion, ends=ends)
    texts = [text for text in stops or () if text]
    return Task(ids, length, ends, prompt, texts, spell, tokenization.silent)


def _check_response_size(order: Order) -> None:
    if order.body.alternatives is None:
        return
    tokens = sum(
        len(job.samples) * (job.task.max_new_tokens + order.echoes * len(job.task.ids))
        for job in order.jobs
    )
    if tokens * (order.body.alternatives + 1) > _MOST_LOGPROBS:
        message = f"the response could pass {_MOST_LOGPROBS:,} log-probabilities: ask for fewer"
        raise ApiError(message, "logprobs")
