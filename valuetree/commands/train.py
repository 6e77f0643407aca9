"""`valuetree train`."""


from valuetree.commands import Values
from valuetree.config.layers import complete, layered, values_for
from valuetree.runtime.settings import show_settings
from valuetree.train.settings import PpoSettings
from valuetree.workflows.training import run_training


def check(config: Values, flags: Values) -> tuple[Values, Values]:
    return config, flags


def run(checked: tuple[Values, Values]) -> None:
    config, flags = checked
    run_training(PpoSettings.parse(complete(layered(values_for("train", config), flags))), announce=show_settings)


