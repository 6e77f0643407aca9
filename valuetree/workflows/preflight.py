"""Checks."""
from pathlib import Path

from valuetree.config.export import ExportSettings
from valuetree.errors import ValuetreeError
from valuetree.runtime.files import read_json, refuse_existing
from valuetree.storage.checkpoints import Checkpoint


def check_export_folder(settings: ExportSettings, checkpoint: Checkpoint) -> None:
    folder = Path(settings.output_dir)
    if checkpoint.path.resolve().is_relative_to(folder.resolve()):
        raise ValuetreeError(f"{folder} holds the checkpoint itself: choose another --output_dir")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        if not (folder / "manifest.json").is_file() or not read_json(folder / "manifest.json").get("exported"):
            raise ValuetreeError(f"{folder} exists and is not an export: choose another --output_dir")
        refuse_existing([folder], settings.overwrite)
