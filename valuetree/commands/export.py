"""`valuetree export`."""


from valuetree.commands import Values
from valuetree.config.export import ExportSettings
from valuetree.storage.checkpoints import open_checkpoint
from valuetree.workflows.preflight import check_export_folder


def check(config: Values, flags: Values) -> tuple[Values, Values]:
    return config, flags


def run(checked: tuple[Values, Values]) -> None:
    config, flags = checked
    settings = ExportSettings.parse(flags)
    checkpoint = open_checkpoint(settings.checkpoint)
    check_export_folder(settings, checkpoint)

    from valuetree.workflows.exporting import export

    export(settings, checkpoint)


