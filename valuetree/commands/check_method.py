"""`valuetree check-method`: does a method keep the engine's rules?"""

from valuetree.commands import Values
from valuetree.decode.methods.registry import build_method
from valuetree.runtime.console import printable


def main(config: Values, flags: Values) -> None:
    """Run it on formulas in place of models."""
    name = flags.pop("method")
    method = build_method(name, flags)

    from valuetree.decode.methods.check import check_rules

    check_rules(method)
    print(printable(f"{name} keeps the rules"))
