"""First contact with --server: which model it has, which tokenizer, and how much it gives."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from transformers import GenerationConfig, PreTrainedConfig

from valuetree.config.settings import ModelSettings
from valuetree.decode.policies.remote.dialects import Dialect, LlamaDialect, VllmDialect
from valuetree.decode.policies.remote.endpoint import Endpoint, RefusedError
from valuetree.decode.policies.remote.policy import RemotePolicy, TokenPolicy
from valuetree.decode.policies.remote.text_only import TextPolicy
from valuetree.errors import ValuetreeError
from valuetree.models.loading import load_generation_config, load_tokenizer
from valuetree.models.tokenization import Tokenization

_PROBE = "the quick brown fox jumps over a sleeping lighthouse keeper, unbelievably."
_NEUTRAL = {
    "llamacpp": {"top_k": 0, "min_p": 0.0, "repeat_penalty": 1.0},
    "vllm": {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0},
}
"""By a model's `owned_by`: what turns off the filters that its server has on by default."""


class Connection(NamedTuple):
    """A model on a server."""

    policy: RemotePolicy
    name: str
    fingerprint: str
    """What the server says of the weights. It leaves out the address, which may change."""
    tokenization: Tokenization | None
    """The model's own, if it is known."""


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
    name = settings.model or card["id"]
    if card.get("owned_by") == "llamacpp":
        # With more texts than slots, it would read each whole text again for every token.
        with suppress(RefusedError):
            slots = endpoint.get("/props", lambda answer: int(answer["total_slots"]))
            endpoint.concurrency = min(endpoint.concurrency, max(slots, 1))
    size = (card.get("meta") or {}).get("size")
    fingerprint = " ".join(str(each) for each in (name, card.get("root"), size) if each)
    lacks = ["typical_p"] if card.get("owned_by") == "vllm" else []

    named = None
    why = "its tokenizer is not known: give --tokenizer ID"
    for tokenization, is_named in _candidates(settings, card, tokenizer, guesses):
        named = named or (tokenization if is_named else None)
        dialect = _dialect(endpoint, name, card, tokenization)
        try:
            theirs = dialect.tokenize(_PROBE)
        except RefusedError as error:
            why = (
                "it gives only text: decode with sample, best-of-n, block-search or vote, or serve "
                f"the model with vLLM, llama-server or `valuetree serve` ({error})"
            )
            break
        if _holds(theirs, tokenization.tokenizer(_PROBE, add_special_tokens=False).input_ids):
            policy = TokenPolicy(endpoint, lacks, dialect, tokenization.size)
            return Connection(policy, name, fingerprint, tokenization)
        if tokenizer or settings.tokenizer:
            raise ValuetreeError(f"--tokenizer is not that of the server's {name}: name its own")

    neutral = _NEUTRAL.get(card.get("owned_by", ""), {})
    text_policy = TextPolicy(endpoint, lacks, name, named, neutral, why)
    if settings.proxy:
        raise text_policy.no_tokens("--proxy")
    return Connection(text_policy, name, fingerprint, named)


def _card(endpoint: Endpoint, name: str | None) -> dict[str, Any]:
    """What the server says of the model. It may take names that it does not list."""
    cards = endpoint.models()
    # Ours lists the unsteered model first, and then its methods.
    has_one_model = len(cards) == 1 or bool(cards and cards[0].get("owned_by") == "valuetree")
    if name is None and not has_one_model:
        listed = ", ".join(card["id"] for card in cards[:5])
        raise ValuetreeError(f"give --model NAME, since {endpoint.url} lists {listed or 'none'}")
    own = [card for card in cards if card["id"] == name]
    return own[0] if own else cards[0] if has_one_model else {"id": name}


def _candidates(
    settings: ModelSettings, card: dict[str, Any], tokenizer: Any, guesses: Sequence[str]
) -> Iterator[_Candidate]:
    window = card.get("max_model_len") or (card.get("meta") or {}).get("n_ctx")
    if tokenizer:
        yield _Candidate(_tokenization(tokenizer, None, window), True)
        return
    if settings.tokenizer:
        yield _Candidate(_load(settings.tokenizer, settings, window), True)
        return
    # The server must not get to choose code that runs here.
    untrusting = settings.model_copy(update={"trust_remote_code": False})
    names = {settings.model: settings}
    names.setdefault(card.get("root") or card["id"], untrusting)
    for name, loading in names.items():
        if name and (Path(name).is_dir() or ("/" in name and not name.endswith(".gguf"))):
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


def _dialect(
    endpoint: Endpoint, name: str, card: dict[str, Any], tokenization: Tokenization
) -> Dialect:
    if card.get("owned_by") == "llamacpp":
        full_stop = tokenization.tokenizer(".", add_special_tokens=False).input_ids[-1]
        return LlamaDialect(endpoint, name, full_stop)
    is_ours = card.get("owned_by") == "valuetree"
    return VllmDialect(endpoint, name, "--max_logprobs" if is_ours else "--max-logprobs")


def _holds(whole: list[int], part: list[int]) -> bool:
    return any(whole[start : start + len(part)] == part for start in range(len(whole)))
