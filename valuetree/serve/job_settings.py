"""A model name's method with a request's own settings, of which only safe ones are taken."""

from dataclasses import replace
from secrets import token_hex
from typing import Any

from valuetree.config.resolve import check_mix
from valuetree.config.serve import Limits
from valuetree.decode.engine.jobs import JobSettings
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.registry import method_keys
from valuetree.decode.methods.sample import Greedy, Sample
from valuetree.errors import suggest
from valuetree.serve.models import ServedModel, ServedModels
from valuetree.serve.schemas import ELSEWHERE, ApiError, Body, Json

# Outside these sizes, a temperature or a strength overflows the logits.
_SMALLEST = 1e-6
_LARGEST = 1000
_LONGEST_SETTING = 1024
_EXPECTED_TOKENS = 256
_STEERING = ("dial", "mix", "proxy_strength")
_NUMBERS = (int, float, bool, int | None, float | None)
_NOT_WIDTHS = {"top_k", "block_tokens"}
# A temperature of 0 asks for the likeliest token. A method gets it by the first of these it has.
_WITHOUT_CHANCE = {"top_k": 1, "min_p": 1.0, "visit_temperature": 0.0, "temperature": _SMALLEST}


def job_settings(
    body: Body, model: ServedModel, models: ServedModels, limits: Limits
) -> JobSettings:
    """What the engine runs for this request. Nothing is loaded."""
    offered = model.decoding.method
    own = body.method_settings()
    for key, value in own.items():
        _check_setting(type(offered), key, value)
    is_cold = body.temperature is not None and body.temperature < _SMALLEST
    flags = _sampling(body, type(offered), is_cold) | own
    decoding = model.decoding.with_flags(flags) if flags else model.decoding
    method = decoding.method
    for key in flags:
        holder = method if hasattr(method, key) else decoding.generation
        _check_size(key, getattr(holder, key), limits)
    beams = getattr(method, "num_beams", 1) * getattr(method, "candidates", 1)
    if own.keys() & {"num_beams", "candidates"}:
        _check_size("num_beams times candidates", beams, limits)
    if not method.needs() <= offered.needs():
        raise ApiError(f"{', '.join(own)} would need a model that this name does not use")

    roles = model.settings.roles
    roles = replace(roles, untrained=roles.untrained if body.return_kl else None)
    if model.is_steered:
        roles = replace(roles, policy=models.networks.policy(decoding))
    elif refused := own.keys() & {"dial", "proxy_strength"}:
        raise ApiError(f"this model has no proxy for {min(refused)} to set", min(refused))
    if body.return_values:
        if models.critic is None:
            raise ApiError("this server has no critic to give values", "return_values")
        roles = replace(roles, critic=models.critic)
    mix = decoding.mix or decoding.generation.mix  # It weighs the reported values too.
    if roles.critic:
        check_mix(mix, len(roles.critic.weights))
    elif "mix" in own:
        raise ApiError("this model asks no critic, so it would ignore mix", "mix")
    return replace(
        model.settings,
        method=Greedy() if type(method) is Sample and is_cold else method,
        roles=roles,
        mix=mix if roles.critic else None,
        kl_coef=decoding.kl_coef,
        seed=token_hex(16) if body.seed is None else body.seed,
        measures_kl=bool(body.return_kl),
        notes_log_ratios=bool(body.return_kl),
        kv_budget_gb=models.kv_budget_gb,
        # Room for every answer to fill the window would let only a few run at once.
        expected_tokens=None if body.ignore_eos else _EXPECTED_TOKENS,
        # Plain sampling goes first, so that it does not wait behind the many steps of a search.
        patience=1 if method.needs() else 0,
    )


def _sampling(body: Body, kind: type[Method], is_cold: bool) -> Json:
    """Clients send these to any model, so a method takes those that it has."""
    asked = {
        "temperature": None if is_cold else body.temperature,
        "top_p": None if body.top_p is None else max(body.top_p, _SMALLEST),
        "top_k": None if body.top_k is None else max(body.top_k, 0),
        "min_p": body.min_p,
        "typical_p": body.typical_p,
    }
    fields = kind.model_fields
    taken = {key: value for key, value in asked.items() if value is not None and key in fields}
    cold = [(key, value) for key, value in _WITHOUT_CHANCE.items() if key in fields]
    return taken | dict(cold[:1] if is_cold else ())


def _check_setting(kind: type[Method], key: str, value: Any) -> None:
    """Text could name a file, a model or a reward, or be a pattern that never ends."""
    if key in kind.model_fields:
        if key != "block_end" and kind.model_fields[key].annotation not in _NUMBERS:
            raise ApiError(f"only whoever starts the server can set {key}", key)
    elif key in method_keys():
        raise ApiError(f"this model's method has no {key}: drop it, or change model", key)
    elif key not in _STEERING:
        hint = suggest(key[:100], [*kind.model_fields, *_STEERING, *Body.model_fields])
        raise ApiError(f"a request cannot set {key[:100]}{hint}. {ELSEWHERE}", key)
    if len(str(value)) > _LONGEST_SETTING:
        raise ApiError(f"{key} is past the limit of {_LONGEST_SETTING} characters", key)


def _check_size(key: str, value: Any, limits: Limits) -> None:
    if isinstance(value, tuple):
        for each in value:
            _check_size(key, each, limits)
    elif type(value) is int and key not in _NOT_WIDTHS and abs(value) > limits.max_width:
        raise ApiError(f"{key} is past this server's limit of {limits.max_width}", key)
    elif type(value) in (int, float) and value and not _SMALLEST <= abs(value) <= _LARGEST:
        raise ApiError(f"{key} must be 0, or between {_SMALLEST:f} and {_LARGEST} in size", key)
