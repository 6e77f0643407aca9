"""First contact with --server: which model it has, which tokenizer, and how much it gives."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from os.path import isdir
from secrets import token_hex
from typing import Any, NamedTuple

from transformers import GenerationConfig, PreTrainedConfig

from valuetree.config.settings import ModelSettings
from valuetree.data.prompts import Prompt
from valuetree.decode.policies.remote import dialects
from valuetree.decode.policies.remote.dialects import Dialect, Server
from valuetree.decode.policies.remote.policy import RemotePolicy, TokenPolicy
from valuetree.decode.policies.remote.replies import Card, cards_in, fields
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


class _Candidate(NamedTuple):
    """A tokenizer that may be the server's."""

    tokenization: Tokenization
    is_named: bool
    """Whether it goes by the model's name or by --tokenizer, rather than being a small model's."""


def connect(settings: ModelSettings, tokenizer: Any, guesses: Sequence[str]) -> Connection:
    """`tokenizer` is one in memory, or None. `guesses` name those of the proxy and the critic."""
    endpoint = Endpoint(
        str(settings.server), settings.concurrency, settings.server_timeout, settings.server_retries
    )
    card = _card(endpoint, settings.model)
    name = settings.model or card.id
    server = _server(endpoint, name, card)
    fingerprint = " ".join(str(each) for each in (name, card.root, card.meta.size) if each)
    weights: str | list[float] | None = card.system_fingerprint
    if card.owned_by == "ollama":
        weights = f"changed at {card.created}"

    named = None
    why = "its tokenizer is not known: give --tokenizer ID"
    for tokenization, is_named in _candidates(settings, card, tokenizer, guesses):
        named = named or (tokenization if is_named else None)
        ours = tokenization.tokenizer(_PROBE, add_special_tokens=False).input_ids
        dialect: Dialect = dialects.VllmDialect(server)
        if card.owned_by == "llamacpp":
            dialect = dialects.LlamaDialect(server, plain_token=ours[-1])
        try:
            theirs = dialect.tokenize(_PROBE)
        except (RefusedError, ForbiddenError) as error:
            why = f"{_ONLY_TEXT} ({error})" if isinstance(error, RefusedError) else str(error)
            break
        if _holds(theirs, ours):
            if not is_named:
                borrowed = tokenization.tokenizer
                borrowed.chat_template = "the server's"
                borrowed.apply_chat_template = partial(_in_servers_template, dialect, borrowed)
            policy = TokenPolicy(server, dialect, tokenization.size)
            weights = weights or _after_probe(dialect, ours)
            return Connection(policy, name, fingerprint, tokenization, weights)
        if tokenizer or settings.tokenizer:
            raise ValuetreeError(f"--tokenizer is not that of the server's {name}: name its own")

    text_policy = (OllamaPolicy if card.owned_by == "ollama" else TextPolicy)(server, named, why)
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
    # Ours lists the unsteered model first, and then its methods.
    has_one_model = len(cards) == 1 or bool(cards and cards[0].owned_by == "valuetree")
    if name is None and not has_one_model:
        listed = ", ".join(card.id for card in cards[:5])
        raise ValuetreeError(f"give --model NAME, since {endpoint.url} lists {listed or 'none'}")
    own = [card for card in cards if card.id in (name, f"{name}:latest")]
    card = own[0] if own else cards[0] if has_one_model else Card(id=str(name))
    # Ollama does not name itself, but each of its models has a tag.
    if cards and all(":" in each.id for each in cards) and card.owned_by not in dialects.HABITS:
        with suppress(RefusedError, ForbiddenError):
            if "version" in endpoint.ask("/api/version", fields):
                card.owned_by = "ollama"
    return card


def _server(endpoint: Endpoint, name: str, card: Card) -> Server:
    habits = dialects.HABITS.get(card.owned_by or "", dialects.Habits(neutral={}))
    if card.owned_by == "valuetree":  # Or it might read each whole text again for every token.
        salted = habits._replace(neutral={**habits.neutral, "cache_salt": token_hex(16)})
        return Server(endpoint, name, salted, card.system_fingerprint)
    if card.owned_by == "llamacpp":  # It would do that with more texts than slots.
        with suppress(RefusedError):
            slots = endpoint.ask("/props", fields).get("total_slots")
            if isinstance(slots, int):
                endpoint.concurrency = min(endpoint.concurrency, max(slots, 1))
    return Server(endpoint, name, habits)


def _after_probe(dialect: Dialect, ids: list[int]) -> list[float] | None:
    try:
        found = dialect.likeliest([ids], 5)[0]
    except RefusedError:
        return None
    return sorted((round(logprob, 3) for logprob in found.values()), reverse=True)[:5]


def _in_servers_template(
    dialect: Dialect, tokenizer: Any, messages: Any, tokenize: bool, **options: Any
) -> str:
    """A small model may share the large one's vocabulary, and yet have another chat template."""
    turn = ("add_generation_prompt", "continue_final_message")
    flags = {name: options.pop(name, False) for name in turn}
    try:
        ids = dialect.tokenize_chat(chat_fields(Prompt(messages, template_options=options)) | flags)
    except RefusedError as error:
        raise RefusedError(f"give --tokenizer ID, since {error}") from None
    text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    if tokenizer(text, add_special_tokens=False, verbose=False).input_ids != ids:
        raise RefusedError("give --tokenizer ID, since the small model's cannot spell the chat")
    return text


def _candidates(
    settings: ModelSettings, card: Card, tokenizer: Any, guesses: Sequence[str]
) -> Iterator[_Candidate]:
    window = card.max_model_len or card.meta.n_ctx
    if tokenizer:
        yield _Candidate(_tokenization(tokenizer, None, window), True)
        return
    if settings.tokenizer:
        yield _Candidate(_load(settings.tokenizer, settings, window), True)
        return
    # The server must not get to choose code that runs here.
    untrusting = settings.model_copy(update={"trust_remote_code": False})
    names = {settings.model: settings}
    names.setdefault(card.root or card.id, untrusting)
    for name, loading in names.items():
        if name and (isdir(name) or ("/" in name and not name.endswith(".gguf"))):
            with suppress(ValuetreeError):
                yield _Candidate(_load(name, loading, window), True)
    for name in guesses:
        with suppress(ValuetreeError):
            yield _Candidate(_load(name, settings, window), False)


def _load(name: str, settings: ModelSettings, window: int | None) -> Tokenization:
    return _tokenization(load_tokenizer(name, settings), load_generation_config(name), window)


def _tokenization(tokenizer: Any, generation: Any, window: int | None) -> Tokenization:
    config = PreTrainedConfig(max_position_embeddings=window)
    rows = max(tokenizer.get_vocab().values()) + 1
    return Tokenization.from_configs(tokenizer, config, generation or GenerationConfig(), rows)


def _holds(whole: list[int], part: list[int]) -> bool:
    return any(whole[start : start + len(part)] == part for start in range(len(whole)))
