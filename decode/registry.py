"""The decoding methods by name. A method's fields become flags and YAML keys by being listed here."""

from collections.abc import Mapping
from typing import Any

from valuetree.core.errors import ValuetreeError, suggest
from valuetree.decode.best_of_n import BestOfN
from valuetree.decode.contrastive_decoding import ContrastiveDecoding
from valuetree.decode.contrastive_search import ContrastiveSearch
from valuetree.decode.mcts import Mcts
from valuetree.decode.method import Method
from valuetree.decode.sample import Greedy, Sample
from valuetree.decode.steer import Steer
from valuetree.decode.stepwise_value import StepwiseValue

METHODS: dict[str, type[Method]] = {
    "greedy": Greedy,
    "sample": Sample,
    "best-of-n": BestOfN,
    "stepwise-value": StepwiseValue,
    "mcts": Mcts,
    "steer": Steer,
    "contrastive-decoding": ContrastiveDecoding,
    "contrastive-search": ContrastiveSearch,
}
METHOD_KEYS = {key for method in METHODS.values() for key in method.model_fields}


def method_class(name: str) -> type[Method]:
    if name not in METHODS:
        raise ValuetreeError(f"unknown method {name}{suggest(name, METHODS)}; the methods are {', '.join(METHODS)}")
    return METHODS[name]


def build_method(name: str, values: Mapping[str, Any]) -> Method:
    method = method_class(name)
    for key in values:
        if key in METHOD_KEYS and key not in method.model_fields:
            users = ", ".join(other for other in METHODS if key in METHODS[other].model_fields)
            raise ValuetreeError(f"--method {name} ignores --{key}, which is for {users}: drop it")
    return method.parse(values)
