"""`valuetree check-method`: does a method keep the engine's rules?"""

from valuetree.commands import Values
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.registry import build_method
from valuetree.runtime.console import printable


def check(config: Values, flags: Values) -> tuple[str, Method]:
    """The method's name, and the method with its settings."""
    name = flags.pop("method")
    return name, build_method(name, flags)


def run(checked: tuple[str, Method]) -> None:
    """Run it on formulas in place of models."""
    from valuetree.decode.methods.check import check_rules

    name, method = checked
    check_rules(method)
    print(printable(f"{name} keeps the rules"))
