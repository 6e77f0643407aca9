"""`valuetree check-method`."""


from valuetree.commands import Values
from valuetree.decode.methods.registry import build_method
from valuetree.runtime.console import printable


def check(config: Values, flags: Values) -> tuple[Values, Values]:
    return config, flags


def run(checked: tuple[Values, Values]) -> None:
    config, flags = checked
    name = flags.pop("method")
    method = build_method(name, flags)

    from valuetree.workflows.method_check import check as check_rules

    check_rules(method)
    print(printable(f"{name} keeps the rules"))


