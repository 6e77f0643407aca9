"""The decoding methods by name. A method's fields become flags and YAML keys by being listed here."""

from collections.abc import Mapping
from typing import Any

from valuetree.decode.methods.base import Method
from valuetree.decode.methods.best_of_n import BestOfN
from valuetree.decode.methods.contrastive_decoding import ContrastiveDecoding
from valuetree.decode.methods.contrastive_search import ContrastiveSearch
from valuetree.decode.methods.guided import Guided
from valuetree.decode.methods.mcts import Mcts
from valuetree.decode.methods.sample import Greedy, Sample
from valuetree.decode.methods.steer import Steer
from valuetree.decode.methods.stepwise_value import StepwiseValue
from valuetree.errors import ValuetreeError, suggest

METHODS: dict[str, type[Method]] = {
    "greedy": Greedy,
    "sample": Sample,
    "best-of-n": BestOfN,
    "stepwise-value": StepwiseValue,
    "mcts": Mcts,
    "guided": Guided,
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
