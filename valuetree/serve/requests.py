"""From a request's body to jobs for the engine, with every limit checked."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from valuetree.config.serve import Limits
from valuetree.config.settings import GenerationSettings
from valuetree.data.chat_templates import DroppedError
from valuetree.data.prompts import Prompt, as_chats, to_prompt
from valuetree.decode.engine.jobs import Job
from valuetree.decode.text.from_prompts import end_tokens, with_instructions
from valuetree.decode.text.task import Constraint, Task
from valuetree.models.tokenization import Tokenization, render_chat
from valuetree.serve.job_settings import job_settings
from valuetree.serve.models import ServedModels
from valuetree.serve.schemas import AnyBody, ApiError, Body, ChatBody, TokenizeBody

_BAN = -100
_MOST_LOGPROBS = 500_000  # In one response.


class CheckedRequest(NamedTuple):
    """A job for each of a request's prompts."""

    body: AnyBody
    model: str
    fingerprint: str
    jobs: list[Job]


def check_request(
    body: AnyBody, models: ServedModels, limits: Limits, cache_salt: str | None
) -> CheckedRequest:
    """The request's jobs. Any thread may call this, since it runs no model."""
    name, model = models.find(body.model, body.server_defaults is not False)
    samples = range(body.n or 1)
    choices = samples.stop * (1 if isinstance(body, ChatBody) else len(body.prompts))
    if choices > limits.max_choices:
        message = f"n times the prompts is past this server's limit of {limits.max_choices}"
        raise ApiError(message, "n")
    if (body.alternatives or 0) > limits.max_logprobs:
        message = f"logprobs is past this server's limit of {limits.max_logprobs} (--max_logprobs)"
        raise ApiError(message, "logprobs")
    settings = job_settings(body, model, models, limits)
    window = models.window(settings.roles)
    vocabulary = min(cache.vocabulary for cache in settings.roles.readers)
    biases = {token: max(min(bias, -_BAN), _BAN) for token, bias in (body.logit_bias or {}).items()}
    if max(biases, default=0) >= vocabulary:
        raise ApiError(f"logit_bias takes the token ids from 0 to {vocabulary - 1}", "logit_bias")
    # A ban could leave JSON no way to go on, so there it is only a bias.
    is_free = body.json_schema is None
    banned = {token for token in biases if biases[token] == _BAN and is_free}
    biases = {token: bias for token, bias in biases.items() if bias and token not in banned}

    defaults = _defaults(body, model.decoding.generation)
    stops = (defaults.stop if is_free and body.stop is None else body.stop) or ()
    tokenization = models.tokenization
    instructions = models.loaded.settings.instructions if settings.roles.proxies else {}
    listed = 0 if body.alternatives is None else choices * (body.alternatives + 1)
    tasks = []
    for prompt, ids in _encoded(body, defaults, tokenization):
        if not ids or min(ids) < 0 or max(ids) >= vocabulary:
            message = f"a prompt needs at least one of the token ids from 0 to {vocabulary - 1}"
            raise ApiError(message, "messages" if isinstance(body, ChatBody) else "prompt")
        _length(body, defaults, len(ids), window, listed)  # Before any more work on a long one.
        prompt = prompt or Prompt(tokenization.completion([], ids, ends=()))
        ends = frozenset() if body.ignore_eos and is_free else tokenization.stop_after(prompt, ids)
        spell = partial(tokenization.completion, ends=ends)
        task = Task(ids, 0, ends, prompt, list(filter(None, stops)), spell, tokenization.silent)
        task = with_instructions(task, instructions, tokenization)
        length = _length(body, defaults, task.longest_prompt, window, listed)
        constraint = _constraint(body, task, biases, models)
        tasks.append(
            replace(task, max_new_tokens=length, cache_salt=cache_salt, constraint=constraint)
        )
    banned.update(end_tokens(tasks) if defaults.ban_eos and is_free else ())
    if len(banned) >= vocabulary:
        raise ApiError("logit_bias leaves no token to write", "logit_bias")
    padding = range(vocabulary, models.vocabulary)
    settings = replace(settings, banned=frozenset(banned).union(padding))
    jobs = [
        Job(settings, n, task, samples, None, bool(body.stream)) for n, task in enumerate(tasks)
    ]
    return CheckedRequest(body, name, model.fingerprint, jobs)


def tokenize(body: TokenizeBody, models: ServedModels) -> list[int]:
    """A chat's ids as the model would get them, or with its last answer closed."""
    chat = _chat(body, _defaults(body, models.find(body.model)[1].decoding.generation))
    tokenization = models.tokenization
    if chat.ends_with_assistant and not (body.add_generation_prompt or body.continue_final_message):
        text = render_chat(tokenization.tokenizer, chat, answer="")
        return tokenization.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    return _encoded_chat(body, chat, tokenization)[1]


def _defaults(body: Body, own: GenerationSettings) -> GenerationSettings:
    """The stop texts, system message and so on that the server was started with."""
    return GenerationSettings() if body.server_defaults is False else own


def _constraint(
    body: Body, task: Task, biases: dict[int, float], models: ServedModels
) -> Constraint | None:
    schema = body.json_schema
    presence = body.presence_penalty or 0.0
    frequency = body.frequency_penalty or 0.0
    repetition = body.repetition_penalty or 1.0
    if schema is None and not (biases or presence or frequency) and repetition == 1:
        return None
    grammar = None if schema is None else models.grammars.matcher(schema, task.stop)
    return Constraint(task.ids, biases, presence, frequency, repetition, grammar)


def _encoded(
    body: AnyBody, defaults: GenerationSettings, tokenization: Tokenization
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
    if body.reasoning_effort == "none" or body.json_schema is not None:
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
    fitting = {"add_generation_prompt": not goes_on, "continue_final_message": goes_on}
    for name in fitting:
        if getattr(body, name) not in (None, fitting[name]):
            rule = "the model goes on from an assistant's last message, and answers any other"
            raise ApiError(f"{rule}: leave out {name}", name)
    try:
        return chat, tokenization.ids(chat)
    except DroppedError as error:
        if error.field != "tools" or body.server_defaults is False:
            raise
    # Some clients offer tools in every chat, and a model is free to answer without them.
    options = {key: value for key, value in chat.template_options.items() if key != "tools"}
    chat = replace(chat, template_options=options)
    return chat, tokenization.ids(chat)


def _length(body: Body, defaults: GenerationSettings, prompt: int, window: int, listed: int) -> int:
    """A default shrinks to fit, and a length that was asked for must fit.

    The prompt has `prompt` tokens, and the response has `listed` log-probabilities for each place.
    """
    listable = _MOST_LOGPROBS // listed - bool(body.echo) * prompt if listed else window
    usual = min(defaults.max_new_tokens or window, window - prompt, listable)
    length = max(usual if body.length is None else body.length, 1)
    if prompt + length > window:
        message = (  # Clients such as LiteLLM know this error by its first words.
            f"This model's maximum context length is {window} tokens, but the prompt has "
            f"{prompt}, with {length} new ones: shorten it, or lower max_tokens"
        )
        raise ApiError(message, "max_tokens", code="context_length_exceeded")
    if length > listable:
        message = f"the response could pass {_MOST_LOGPROBS:,} log-probabilities: ask for fewer"
        raise ApiError(message, "logprobs")
    return length
