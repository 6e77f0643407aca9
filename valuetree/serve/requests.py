"""From a request's body to jobs for the engine, with every limit checked."""

from dataclasses import dataclass, replace
from functools import partial

from valuetree.config.serve import Limits
from valuetree.config.settings import GenerationSettings
from valuetree.data.chat_templates import DroppedError
from valuetree.data.prompts import Prompt, as_chats, to_prompt
from valuetree.decode.engine.jobs import Job
from valuetree.decode.text.from_prompts import end_tokens, with_instructions
from valuetree.decode.text.task import Task
from valuetree.models.tokenization import Tokenization, render_chat
from valuetree.serve.job_settings import job_settings
from valuetree.serve.models import DEFAULT, ServedModel, ServedModels
from valuetree.serve.schemas import ApiError, Body, ChatBody, CompletionBody, TokenizeBody

_COMPLETION_TOKENS = 16  # OpenAI's default.
_CHAT_TOKENS = 1024
_BAN = -100
_MOST_LOGPROBS = 500_000  # In one response.


@dataclass(frozen=True, eq=False)
class CheckedRequest:
    """A job for each of a request's prompts."""

    body: CompletionBody | ChatBody
    model: str
    fingerprint: str
    jobs: list[Job]

    @property
    def echoes(self) -> bool:
        """Whether each choice begins with its prompt."""
        return isinstance(self.body, CompletionBody) and bool(self.body.echo)

    @property
    def generates(self) -> bool:
        """With a length of 0, a job still runs for one token, which is not reported."""
        return _asked_length(self.body) != 0


def check_request(
    body: CompletionBody | ChatBody, models: ServedModels, limits: Limits, cache_salt: str | None
) -> CheckedRequest:
    """The request's jobs. Any thread may call this, since it runs no model."""
    name = body.model or DEFAULT
    model = models.find(name)
    samples = range(body.n or 1)
    if len(body.prompts) * samples.stop > limits.max_choices:
        message = f"n times the prompts is past this server's limit of {limits.max_choices}"
        raise ApiError(message, "n")
    if (body.alternatives or 0) > limits.max_logprobs:
        message = f"logprobs is past this server's limit of {limits.max_logprobs} (--max_logprobs)"
        raise ApiError(message, "logprobs")
    settings = job_settings(body, model, models, limits)
    window = models.window(settings.roles)
    vocabulary = models.vocabulary(settings.roles)
    tokenization = models.tokenization
    defaults = _defaults(body, model)
    stops = [text for text in (defaults.stop if body.stop is None else body.stop) or () if text]
    tasks = []
    for prompt, ids in _encoded(body, defaults, tokenization):
        length = _length(body, defaults, len(ids), window)
        if not ids or min(ids) < 0 or max(ids) >= vocabulary:
            message = f"a prompt needs at least one of the token ids from 0 to {vocabulary - 1}"
            raise ApiError(message, "messages" if isinstance(body, ChatBody) else "prompt")
        prompt = prompt or Prompt(tokenization.completion([], ids, ends=()))
        ends = frozenset() if body.ignore_eos else tokenization.stop_after(prompt, ids)
        spell = partial(tokenization.completion, ends=ends)
        task = Task(ids, length, ends, prompt, stops, spell, tokenization.silent)
        task = with_instructions(task, model.decoding.runs.models.instructions, tokenization)
        length = _length(body, defaults, task.longest_prompt, window)
        tasks.append(replace(task, max_new_tokens=length, cache_salt=cache_salt))
    banned = _banned(body, end_tokens(tasks) if defaults.ban_eos else [], vocabulary)
    settings = replace(settings, banned=settings.banned | banned)
    streams = bool(body.stream)
    jobs = [Job(settings, n, task, samples, streams=streams) for n, task in enumerate(tasks)]
    request = CheckedRequest(body, name, model.fingerprint, jobs)
    _check_response_size(request)
    return request


def tokenize(body: TokenizeBody, models: ServedModels) -> list[int]:
    """A chat's ids as the model would get them, or with its last answer closed."""
    chat = _chat(body, _defaults(body, models.find(body.model or DEFAULT)))
    tokenization = models.tokenization
    if chat.ends_with_assistant and not (body.add_generation_prompt or body.continue_final_message):
        text = render_chat(tokenization.tokenizer, chat, answer="")
        return tokenization.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    return _encoded_chat(body, chat, tokenization)[1]


def _defaults(body: Body, model: ServedModel) -> GenerationSettings:
    """The stop texts, system message and so on that the server was started with."""
    return GenerationSettings() if body.server_defaults is False else model.generation


def _banned(body: Body, ends: list[int], vocabulary: int) -> frozenset[int]:
    biases = {token: bias for token, bias in (body.logit_bias or {}).items() if bias}
    if any(bias > _BAN or not 0 <= token < vocabulary for token, bias in biases.items()):
        message = f"logit_bias can only ban tokens: give {_BAN} to ids from 0 to {vocabulary - 1}"
        raise ApiError(message, "logit_bias")
    banned = frozenset([*biases, *ends])
    if len(banned) >= vocabulary:
        raise ApiError("logit_bias leaves no token to write", "logit_bias")
    return banned


def _encoded(
    body: CompletionBody | ChatBody, defaults: GenerationSettings, tokenization: Tokenization
) -> list[tuple[Prompt | None, list[int]]]:
    """Each prompt with its ids, or its ids alone if it came as those."""
    if isinstance(body, ChatBody):
        return [_encoded_chat(body, _chat(body, defaults), tokenization)]
    return [
        (Prompt(each), tokenization.ids(Prompt(each))) if isinstance(each, str) else (None, each)
        for each in body.prompts
    ]


def _chat(body: ChatBody, defaults: GenerationSettings) -> Prompt:
    options = body.chat_template_kwargs or {}
    if body.reasoning_effort == "none":
        options = {"enable_thinking": False} | options
    elif body.reasoning_effort:
        options = {"reasoning_effort": body.reasoning_effort} | options
    row = {"messages": body.messages, "chat_template_kwargs": options}
    if (body.model_extra or {}).get("tool_choice") != "none":
        row["tools"] = body.tools or []
    [chat] = as_chats([to_prompt(("the request", row))], defaults.model_copy(update={"chat": None}))
    return replace(chat, columns={})


def _encoded_chat(
    body: ChatBody, chat: Prompt, tokenization: Tokenization
) -> tuple[Prompt, list[int]]:
    goes_on = chat.ends_with_assistant
    for name, fitting in (
        ("add_generation_prompt", not goes_on),
        ("continue_final_message", goes_on),
    ):
        if getattr(body, name) not in (None, fitting):
            rule = "the model goes on from an assistant's last message, and answers any other"
            raise ApiError(f"{rule}: leave out {name}", name)
    try:
        return chat, tokenization.ids(chat)
    except DroppedError as error:
        if error.field != "tools" or body.server_defaults is False:
            raise
    # Some clients model tools in every chat, and a model is free to answer without them.
    options = {key: value for key, value in chat.template_options.items() if key != "tools"}
    chat = replace(chat, template_options=options)
    return chat, tokenization.ids(chat)


def _asked_length(body: Body) -> int | None:
    return body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens


def _length(body: Body, defaults: GenerationSettings, prompt_tokens: int, window: int) -> int:
    """A default shrinks to fit the window, and a length that was asked for must fit."""
    length = _asked_length(body)
    if length is None:
        usual = _CHAT_TOKENS if isinstance(body, ChatBody) else _COMPLETION_TOKENS
        length = min(defaults.max_new_tokens or usual, window - prompt_tokens)
    length = max(length, 1)
    if prompt_tokens + length > window:
        message = (  # Clients such as LiteLLM know this error by its first words.
            f"This model's maximum context length is {window} tokens, but the prompt has "
            f"{prompt_tokens}, with {length} new ones: shorten it, or lower max_tokens"
        )
        raise ApiError(message, "max_tokens", code="context_length_exceeded")
    return length


def _check_response_size(request: CheckedRequest) -> None:
    if request.body.alternatives is None:
        return
    tokens = sum(
        len(job.samples) * (job.task.max_new_tokens + request.echoes * len(job.task.ids))
        for job in request.jobs
    )
    if tokens * (request.body.alternatives + 1) > _MOST_LOGPROBS:
        message = f"the response could pass {_MOST_LOGPROBS:,} log-probabilities: ask for fewer"
        raise ApiError(message, "logprobs")
