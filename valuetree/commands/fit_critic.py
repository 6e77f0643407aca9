"""`valuetree fit-critic`."""


from valuetree.commands import Values
from valuetree.config.layers import complete, layered, values_for
from valuetree.runtime.settings import show_settings
from valuetree.workflows.training import critic_settings, run_training


def check(config: Values, flags: Values) -> tuple[Values, Values]:
    return config, flags


def run(checked: tuple[Values, Values]) -> None:
    config, flags = checked
    run_training(critic_settings(complete(layered(values_for("fit-critic", config), flags))), announce=show_settings)


