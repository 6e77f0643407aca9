"""`valuetree prompts`."""


from valuetree.commands import Values
from valuetree.config.layers import layered, values_for
from valuetree.config.prompts import PromptsSettings
from valuetree.runtime.console import printable


def check(config: Values, flags: Values) -> tuple[Values, Values]:
    return config, flags


def run(checked: tuple[Values, Values]) -> None:
    config, flags = checked
    settings = PromptsSettings.parse(layered(values_for("prompts", config), flags))

    from valuetree.workflows.prompt_sets import build_prompt_sets

    for path, count in build_prompt_sets(settings).items():
        print(f"{count:>7} {printable(path)}")


