"""`valuetree export`: a checkpoint as a folder that needs nothing else of this machine."""

import shutil
from contextlib import suppress
from pathlib import Path

from valuetree.config.export import ExportSettings
from valuetree.config.settings import ModelSettings
from valuetree.errors import ValuetreeError
from valuetree.loader import ModelLoader
from valuetree.models.adapters import merged
from valuetree.models.critics import save_critic
from valuetree.report.card import model_card
from valuetree.rewards.reward import without_folders
from valuetree.runtime import files
from valuetree.runtime.console import say, warn
from valuetree.storage import hub
from valuetree.storage.checkpoints import FORMAT_VERSION, Checkpoint, Manifest, copy_model


def export(settings: ExportSettings, checkpoint: Checkpoint) -> None:
    folder = Path(settings.output_dir).expanduser().resolve()
    staging = folder.with_name(f".{folder.name}.writing")
    with files.locked(folder.with_name(f".{folder.name}.lock"), folder):
        shutil.rmtree(staging, ignore_errors=True)
        try:
            _write(settings, checkpoint, staging, folder)
            _replace(folder, staging)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    say(f"wrote {settings.output_dir}")
    if settings.push_to_hub:
        hub.push(folder, settings.push_to_hub, settings.public, settings.overwrite)
        say(f"pushed {settings.push_to_hub}")


def _write(settings: ExportSettings, checkpoint: Checkpoint, staging: Path, folder: Path) -> None:
    copy_model(Path(checkpoint.tokenizer), staging)
    manifest = _portable(checkpoint, staging)
    if settings.merge:
        _write_merged(settings, checkpoint, staging)
        manifest.load_in_4bit = False
    else:
        copy_model(checkpoint.path / "critic", staging / "critic")
        if checkpoint.stored_policy:
            copy_model(checkpoint.stored_policy, staging)
    for path in staging.rglob("adapter_config.json"):  # Stock peft finds a base by this name alone.
        base = manifest.critic_base_model if path.parent.name == "critic" else None
        base = (base or manifest.base_model).partition("@")[0]
        name = str(folder / base) if base.startswith(".") else base
        files.write_json(path, files.read_json(path) | {"base_model_name_or_path": name})
    manifest.files = {path.relative_to(staging).as_posix(): path.stat().st_size for path in _files(staging)}
    files.write_json(staging / "manifest.json", manifest.model_dump())
    name = settings.push_to_hub or folder.name
    has_adapter = (staging / "adapter_config.json").exists()
    files.write_atomically(staging / "README.md", [model_card(name, checkpoint, manifest, has_adapter)])


def _portable(checkpoint: Checkpoint, staging: Path) -> Manifest:
    """Models on the hub stay names. Those in local folders are copied in, and the reward's folders are left out."""
    manifest = checkpoint.manifest.model_copy(update={"exported": True, "format_version": FORMAT_VERSION}, deep=True)
    copies: dict[str, str] = {}
    for key in ("base_model", "reference_model", "critic_base_model"):
        source = checkpoint.resolve(getattr(manifest, key) or "")
        if source and Path(source).is_dir():
            if source not in copies:
                copies[source] = f"./{key.removesuffix('_model')}"
                copy_model(Path(source), staging / copies[source])
            setattr(manifest, key, copies[source])
    manifest.reward = without_folders(manifest.reward)
    for part in manifest.reward_parts:  # Format 1's one part has the reward's whole name.
        part.name = without_folders(part.name)
    return manifest


def _write_merged(settings: ExportSettings, checkpoint: Checkpoint, staging: Path) -> None:
    """In fp32 unless another dtype is asked for: half precision would round much of an adapter away."""
    if checkpoint.manifest.load_in_4bit:
        warn(
            "the adapters were trained on 4-bit weights and are merged into the whole ones, so outputs differ a little"
        )
    dtype = "float32" if settings.dtype == "auto" else settings.dtype
    place = {"checkpoint": str(checkpoint.path), "device": "cpu", "dtype": dtype, "load_in_4bit": False}
    loader = ModelLoader(ModelSettings.pick(settings.model_dump() | place))
    for path in staging.glob("adapter_*"):  # Where the checkpoint is itself an export.
        path.unlink()
    merged(loader.policy).save_pretrained(staging)
    save_critic(merged(loader.critic.model), loader.critic.head.weight, staging / "critic")
    for path in (checkpoint.path / "critic").glob("heads.safetensors"):
        shutil.copy(path, staging / "critic")


def _replace(folder: Path, staging: Path) -> None:
    """Of an earlier export only its own files go, and only now that the new one is whole."""
    with suppress(ValuetreeError):
        for name in files.read_json(folder / "manifest.json")["files"]:
            if (folder / name).resolve().is_relative_to(folder):
                (folder / name).unlink(missing_ok=True)
    for path in sorted(_files(staging), key=lambda path: path.name == "manifest.json"):
        target = folder / path.relative_to(staging)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]
