"""First contact with --server: which model it has, which tokenizer, and how much it gives."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from os.path import isdir
from secrets import token_hex
from typing import Any, NamedTuple

from pydantic import NonNegativeInt
from transformers import GenerationConfig, PreTrainedConfig

from valuetree.config.settings import ModelSettings
from valuetree.data.prompts import Prompt
from valuetree.decode.policies.remote.dialects import HABITS, Habits, LlamaServer, Server
from valuetree.decode.policies.remote.policy import RemotePolicy, TokenPolicy
from valuetree.decode.policies.remote.responses import Card, cards_in, field
from valuetree.decode.policies.remote.text_only import OllamaPolicy, TextPolicy, chat_fields
from valuetree.errors import ValuetreeError
from valuetree.models.loading import load_generation_config, load_tokenizer
from valuetree.models.tokenization import Tokenization
from valuetree.runtime.endpoint import Endpoint, ForbiddenError, RefusedError

_PROBE = "the quick brown fox jumps over a sleeping lighthouse keeper, unbelievably."
_ONLY_TEXT = (
    "it gives only text: decode with sample, best-of-n, block-search or vote, or serve the model "
    "with vLLM, llama-server or `valuetree serve`"
)


class Connection(NamedTuple):
    """A model on a server."""

    policy: RemotePolicy
    name: str
    fingerprint: str
    """What the server says of the weights. It leaves out the address, which may change."""
    tokenization: Tokenization | None
    """The model's own, if it is known."""
    weights: str | list[float] | None
    """What tells two sets of weights under one name apart: a digest, or else the largest
    log-probabilities after a test sentence, which rounding changes a little each time."""


def connect(settings: ModelSettings, tokenizer: Any, guesses: Sequence[str]) -> Connection:
    """`tokenizer` is one in memory, or None. `guesses` name those of the proxy and the critic."""
    endpoint = Endpoint(
        str(settings.server), settings.concurrency, settings.server_timeout, settings.server_retries
    )
    card = _card(endpoint, settings.model)
    name = settings.model or card.id
    server = _server(endpoint, name, card)
    fingerprint = " ".join(str(each) for each in (name, card.root, card.size) if each)
    is_ollama = card.owned_by == "ollama"
    weights = f"changed at {card.created}" if is_ollama else card.system_fingerprint

    named = None
    why = "its tokenizer is not known: give --tokenizer ID"
    for own, generation, is_named in _tokenizers(settings, card, tokenizer, guesses):
        config = PreTrainedConfig(max_position_embeddings=card.max_model_len or card.n_ctx)
        rows = max(own.get_vocab().values()) + 1
        tokenization = Tokenization.from_configs(
            own, config, generation or GenerationConfig(), rows
        )
        named = named or (tokenization if is_named else None)
        ours = own(_PROBE, add_special_tokens=False).input_ids
        try:
            theirs = server.tokenize(_PROBE)
        except (RefusedError, ForbiddenError) as error:
            why = f"{_ONLY_TEXT} ({error})" if isinstance(error, RefusedError) else str(error)
            break
        if any(theirs[start : start + len(ours)] == ours for start in range(len(theirs))):
            if not is_named:
                own.chat_template = "the server's"
                own.apply_chat_template = partial(_in_servers_template, server, own)
            policy = TokenPolicy(server, tokenization.size)
            return Connection(
                policy, name, fingerprint, tokenization, weights or _top(server, ours)
            )
        if tokenizer or settings.tokenizer:
            raise ValuetreeError(f"--tokenizer is not that of the server's {name}: name its own")

    text_policy = (OllamaPolicy if is_ollama else TextPolicy)(server, named, why)
    if settings.proxy:
        raise text_policy.no_tokens("--proxy")
    return Connection(text_policy, name, fingerprint, named, weights)


def _card(endpoint: Endpoint, name: str | None) -> Card:
    """What the server says of the model. It may take names that it does not list."""
    try:
        cards = endpoint.ask("models", cards_in)
    except (RefusedError, ForbiddenError) as error:  # A key may open completions alone.
        if name is None and isinstance(error, ForbiddenError):
            raise
        cards = []
    # Ours lists the model's own name first, and then its methods.
    has_one_model = len(cards) == 1 or bool(cards and cards[0].owned_by == "valuetree")
    if name is None and not has_one_model:
        listed = ", ".join(card.id for card in cards[:5])
        raise ValuetreeError(f"give --model NAME, since {endpoint.url} lists {listed or 'none'}")
    own = [card for card in cards if card.id in (name, f"{name}:latest")]
    card = own[0] if own else cards[0] if has_one_model else Card(id=str(name))
    # Ollama does not name itself, but each of its models has a tag.
    if cards and all(":" in each.id for each in cards) and card.owned_by not in HABITS:
        with suppress(RefusedError, ForbiddenError):
            if endpoint.ask("/api/version", partial(field, "version", Any)):
                card.owned_by = "ollama"
    return card


def _server(endpoint: Endpoint, name: str, card: Card) -> Server:
    habits = HABITS.get(card.owned_by or "", Habits(neutral={}))
    if card.owned_by == "valuetree":  # Or it might read each whole text again for every token.
        salted = habits._replace(neutral={**habits.neutral, "cache_salt": token_hex(16)})
        return Server(endpoint, name, salted, card.system_fingerprint)
    if card.owned_by != "llamacpp":
        return Server(endpoint, name, habits)
    with suppress(RefusedError):  # It would do that with more texts than slots.
        slots = endpoint.ask("/props", partial(field, "total_slots", NonNegativeInt | None))
        endpoint.concurrency = min(endpoint.concurrency, slots or endpoint.concurrency)
    return LlamaServer(endpoint, name, habits)


def _top(server: Server, ids: list[int]) -> list[float] | None:
    """The five largest log-probabilities after a text."""
    try:
        [found] = server.likeliest([ids], 5)
    except RefusedError:
        return None
    return sorted((round(logprob, 3) for logprob in found.values()), reverse=True)[:5]


def _in_servers_template(
    server: Server, tokenizer: Any, messages: Any, tokenize: bool, **options: Any
) -> str:
    """A small model may share the large one's vocabulary, and yet have another chat template."""
    turn = ("add_generation_prompt", "continue_final_message")
    flags = {name: options.pop(name, False) for name in turn}
    try:
        ids = server.tokenize_chat(chat_fields(Prompt(messages, template_options=options)) | flags)
    except RefusedError as error:
        raise RefusedError(f"give --tokenizer ID, since {error}") from None
    text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    if tokenizer(text, add_special_tokens=False, verbose=False).input_ids != ids:
        raise RefusedError("give --tokenizer ID, since the small model's cannot spell the chat")
    return text


def _tokenizers(
    settings: ModelSettings, card: Card, given: Any, guesses: Sequence[str]
) -> Iterator[tuple[Any, Any, bool]]:
    """Those that may be the server's, each with its generation config and whether it is named.

    One that is not named, by --tokenizer or as the model, is borrowed from a small model.
    """
    if given:
        yield given, None, True
    elif name := settings.tokenizer:
        yield load_tokenizer(name, settings), load_generation_config(name), True
    else:
        # The server must not get to choose code that runs here.
        untrusting = settings.model_copy(update={"trust_remote_code": False})
        models = {settings.model or "": settings}
        models.setdefault(card.root or card.id, untrusting)
        named = [each for each in models if isdir(each) or _is_on_hub(each)]
        for number, name in enumerate([*named, *guesses]):
            with suppress(ValuetreeError):
                tokenizer = load_tokenizer(name, models.get(name, settings))
                yield tokenizer, load_generation_config(name), number < len(named)


def _is_on_hub(name: str) -> bool:
    return "/" in name and not name.endswith(".gguf")
