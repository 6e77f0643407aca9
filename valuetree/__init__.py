"""Train with PPO, keep the critic, and search with it while decoding.

The names in `__all__` are the public API. Every module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from valuetree.errors import ValuetreeError
from valuetree.version import __version__ as __version__

if TYPE_CHECKING:
    from valuetree.api import Decoder, check_method, evaluate, fit_critic, train_ppo
    from valuetree.decode.methods.base import Method

__all__ = [
    "Decoder",
    "Method",
    "ValuetreeError",
    "check_method",
    "evaluate",
    "fit_critic",
    "train_ppo",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and `valuetree --help` must not wait for it.
    if name in __all__:
        module = "valuetree.decode.methods.base" if name == "Method" else "valuetree.api"
        return getattr(import_module(module), name)
    raise AttributeError(f"module 'valuetree' has no attribute {name!r}")
