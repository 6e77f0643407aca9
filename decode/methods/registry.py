"""The decoding methods by name. Listing one here makes its fields flags and config keys."""

import hashlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from valuetree.decode.methods.base import Method
from valuetree.decode.methods.best_of_n import BestOfN
from valuetree.decode.methods.block_search import BlockSearch
from valuetree.decode.methods.contrastive_decoding import ContrastiveDecoding
from valuetree.decode.methods.contrastive_search import ContrastiveSearch
from valuetree.decode.methods.guided import Guided
from valuetree.decode.methods.mcts import Mcts
from valuetree.decode.methods.sample import Greedy, Sample
from valuetree.decode.methods.stepwise_value import StepwiseValue
from valuetree.decode.methods.vote import Vote
from valuetree.errors import ValuetreeError, suggest
from valuetree.runtime.user_code import load_attribute

METHODS: dict[str, type[Method]] = {
    "greedy": Greedy,
    "sample": Sample,
    "best-of-n": BestOfN,
    "stepwise-value": StepwiseValue,
    "mcts": Mcts,
    "guided": Guided,
    "block-search": BlockSearch,
    "vote": Vote,
    "contrastive-decoding": ContrastiveDecoding,
    "contrastive-search": ContrastiveSearch,
}
_RESERVED = {"method", "methods", "name", "baseline", "published", "config", "help"}
_own: dict[str, tuple[str, type[Method]]] = {}
"""Users' methods by FILE.py:Class, each with a digest of the file as it was loaded."""


def known_methods() -> dict[str, type[Method]]:
    """Ours, and users' that have been named so far."""
    return {name: method for name, (_, method) in _own.items()} | METHODS


def method_keys() -> set[str]:
    """The names of all known methods' settings."""
    return {key for method in known_methods().values() for key in method.model_fields}


def identity_of(name: str) -> str:
    """What a resume compares. A user's method is known by its code, wherever that lies."""
    return f"{name.rpartition(':')[2]} {_own[name][0]}" if name in _own else name


def method_class(name: Any) -> type[Method]:
    """One of ours by its name, or a user's by FILE.py:Class or as the class itself."""
    if isinstance(name, type):
        return _checked(name)
    name = str(name)
    if name in METHODS:
        return METHODS[name]
    file, _, title = name.rpartition(":")
    if not file.endswith(".py"):
        known = f"{', '.join(METHODS)}, or FILE.py:Class"
        hint = suggest(name, METHODS)
        raise ValuetreeError(f"unknown method {name}{hint}; the methods are {known}")
    path = Path(file).expanduser().resolve()
    digest = hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path.is_file() else ""
    if name not in _own or _own[name][0] != digest:
        _own[name] = digest, _checked(load_attribute(path, title, "method"))
    return _own[name][1]


def _checked(method: Any) -> type[Method]:
    """A user's class, if it is a method."""
    is_method = isinstance(method, type) and issubclass(method, Method)
    if not is_method or inspect.isabstract(method):
        name = getattr(method, "__name__", method)
        raise ValuetreeError(f"{name} must be a valuetree.Method with a decode method")
    for name in sorted(_RESERVED & method.model_fields.keys()):
        raise ValuetreeError(
            f"{method.__name__} has a field {name}, a name that configs need: rename it"
        )
    return method


def build_method(name: str | type[Method], values: Mapping[str, Any]) -> Method:
    """The method with these settings. Another method's setting is an error."""
    method = method_class(name)
    title = name if isinstance(name, str) else name.__name__
    for key in (values.keys() & method_keys()) - method.model_fields.keys():
        users = [other for other, each in known_methods().items() if key in each.model_fields]
        raise ValuetreeError(
            f"--method {title} ignores --{key}, which is for {', '.join(users)}: drop it"
        )
    return method.parse(values)
