"""`valuetree run`."""


from valuetree.commands import Values
from valuetree.commands.compare import run_comparison
from valuetree.config.pipeline import plan_run
from valuetree.workflows.running import check_stages, run_trainings


def check(config: Values, flags: Values) -> tuple[Values, Values]:
    return config, flags


def run(checked: tuple[Values, Values]) -> None:
    config, flags = checked
    trainings, comparison = plan_run(config, flags)
    check_stages(trainings, comparison)
    run_trainings(trainings)
    run_comparison(comparison)


