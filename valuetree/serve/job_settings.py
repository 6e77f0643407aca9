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
from valuetree.serve.schemas import ApiError, Body

# Outside these sizes, a temperature or a strength overflows the logits.
_SMALLEST = 1e-6
_LARGEST = 1000
_LONGEST_BLOCK_END = 256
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
    given = _sampling(body, type(offered)) | own
    flags = given | _steering(body, model)
    decoding = model.decoding.with_flags(flags) if flags else model.decoding
    method = decoding.method
    for key in given:
        _check_limit(method, key, limits)
    if not method.needs() <= offered.needs():
        raise ApiError(f"{', '.join(own)} would need a model that this name does not use")

    roles = model.settings.roles
    if decoding.strengths != model.decoding.strengths or decoding.off != model.decoding.off:
        roles = replace(roles, policy=models.loaded.policy(decoding))
    if body.return_values:
        if models.critic is None:
            raise ApiError("this server has no critic to give values", "return_values")
        roles = replace(roles, critic=models.critic)
    if body.mix is not None and roles.critic is None:
        raise ApiError("this model asks no critic, so it would ignore mix", "mix")
    mix = decoding.mix or decoding.generation.mix if roles.critic else None  # For its values too.
    if roles.critic:
        check_mix(mix, len(roles.critic.weights))
    return replace(
        model.settings,
        method=Greedy() if type(method) is Sample and _is_cold(body) else method,
        roles=roles,
        mix=mix,
        kl_coef=decoding.kl_coef,
        seed=token_hex(16) if body.seed is None else body.seed,
        kv_budget_gb=models.kv_budget_gb,
        # Plain sampling goes first, so that it does not wait behind the many steps of a search.
        patience=1 if method.needs() else 0,
    )


def _steering(body: Body, model: ServedModel) -> dict[str, Any]:
    """The request's weights for the proxy and for the critic's parts."""
    flags: dict[str, Any] = {} if body.dial is None else {"dial": body.dial}
    if body.proxy_strength is not None:
        if not model.decoding.strengths:
            raise ApiError("this model has no proxy for proxy_strength to set", "proxy_strength")
        _check_size("proxy_strength", body.proxy_strength)
        flags["proxy_strength"] = body.proxy_strength
    if body.mix is not None:
        if not body.mix:
            raise ApiError("mix needs a weight for each part of the critic's reward", "mix")
        for weight in body.mix:
            _check_size("mix", weight)
        flags["mix"] = body.mix
    return flags


def _is_cold(body: Body) -> bool:
    return body.temperature is not None and body.temperature < _SMALLEST


def _sampling(body: Body, kind: type[Method]) -> dict[str, Any]:
    """Clients send these to any model, so a method takes those that it has."""
    asked = {
        "temperature": None if _is_cold(body) else body.temperature,
        "top_p": None if body.top_p is None else max(body.top_p, _SMALLEST),
        "top_k": None if body.top_k is None else max(body.top_k, 0),
        "min_p": body.min_p,
        "typical_p": body.typical_p,
    }
    fields = kind.model_fields
    taken = {key: value for key, value in asked.items() if value is not None and key in fields}
    cold = [(key, value) for key, value in _WITHOUT_CHANCE.items() if key in fields]
    return taken | dict(cold[:1] if _is_cold(body) else ())


def _check_setting(kind: type[Method], key: str, value: Any) -> None:
    """Text could name a file, a model or a reward, or be a pattern that never ends."""
    if key not in kind.model_fields:
        if key in method_keys():
            raise ApiError(f"this model's method has no {key}: drop it, or change model", key)
        hint = suggest(key[:100], [*kind.model_fields, *Body.model_fields])
        raise ApiError(f"a request cannot set {key[:100]}{hint}", key)
    if key == "block_end" and isinstance(value, str):
        if len(value) > _LONGEST_BLOCK_END:
            raise ApiError(f"block_end is past the limit of {_LONGEST_BLOCK_END} characters", key)
    elif kind.model_fields[key].annotation not in (int, float, bool, int | None, float | None):
        raise ApiError(f"only whoever starts the server can set {key}", key)


def _check_limit(method: Method, key: str, limits: Limits) -> None:
    value = getattr(method, key)
    if type(value) is int and key not in _NOT_WIDTHS:
        name = key
        if key in ("num_beams", "candidates") and hasattr(method, "block_tokens"):
            name = "num_beams times candidates"
            value = getattr(method, "num_beams", 1) * getattr(method, "candidates", 1)
        if abs(value) > limits.max_width:
            raise ApiError(f"{name} is past this server's limit of {limits.max_width}", key)
    elif type(value) in (int, float):
        _check_size(key, value)


def _check_size(key: str, value: float) -> None:
    if value and not _SMALLEST <= abs(value) <= _LARGEST:
        raise ApiError(f"{key} must be 0, or between {_SMALLEST:f} and {_LARGEST} in size", key)
