"""`valuetree export`: a checkpoint as a folder that needs nothing else of this machine."""

import posixpath
import shutil
from contextlib import suppress
from itertools import product
from pathlib import Path

from valuetree.commands import Values
from valuetree.errors import ValuetreeError
from valuetree.report.card import model_card
from valuetree.rewards.reward import without_folders
from valuetree.rewards.specs import shareable
from valuetree.runtime import files
from valuetree.runtime.console import say, warn
from valuetree.runtime.settings import Runtime, show_settings
from valuetree.storage import exports, hub, upgrade
from valuetree.storage.checkpoints import Checkpoint, open_checkpoint
from valuetree.storage.exports import copy_model
from valuetree.storage.manifest import MODEL_KEYS, Manifest

_RUNS_NEARBY = ("checkpoints/step-*", "*/checkpoints/step-*", "*/*/checkpoints/step-*")


class ExportSettings(Runtime):
    """Write a folder that stands alone, with the policy, the critic and a model card."""

    checkpoint: str
    """A run directory, or one of its checkpoints, such as RUN/best."""
    output_dir: str
    """The folder to write. Other commands open it with --checkpoint."""
    merge: bool = False
    """Merge the adapters into whole models, which transformers loads without peft."""
    push_to_hub: str | None = None
    """Also upload the export to this repository, such as YOU/NAME."""
    public: bool = False
    """Let everyone see it. A new repository is otherwise private, and a public one refused."""
    overwrite: bool = False
    """Replace an earlier export instead of refusing."""


def main(config: Values, flags: Values) -> None:
    """Write the export beside its folder, move it in once it is whole, and push it if asked."""
    settings = ExportSettings.parse(flags)
    checkpoint = open_checkpoint(settings.checkpoint)
    for model in _local_models(checkpoint):
        if not model.is_dir():
            raise ValuetreeError(
                f"the run needs the model folder {model}, which does not exist: "
                "put it back, or link to it from there"
            )
    folder = Path(settings.output_dir).expanduser().resolve()
    _refuse_to_clobber(folder, checkpoint, settings.overwrite)
    show_settings(settings)
    staging = folder.with_name(f".{folder.name}.writing")
    with files.locked(folder.with_name(f".{folder.name}.lock"), folder):
        shutil.rmtree(staging, ignore_errors=True)
        try:
            _write(settings, checkpoint, staging, settings.push_to_hub or folder.name)
            exports.install(staging, folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        say(f"wrote {settings.output_dir}")
        if settings.push_to_hub:
            names = exports.exported_files(folder)
            hub.push(folder, names, settings.push_to_hub, settings.public, settings.overwrite)
            say(f"pushed {settings.push_to_hub}")


def _local_models(checkpoint: Checkpoint) -> list[Path]:
    """The folders that a checkpoint needs. Its other models are on the hub."""
    paths = [Path(checkpoint.resolve(name)) for name in checkpoint.manifest.models]
    return [path for path in paths if path.is_absolute()]


def _refuse_to_clobber(folder: Path, exported: Checkpoint, overwrite: bool) -> None:
    if exported.path.resolve().is_relative_to(folder):
        raise ValuetreeError(f"{folder} holds the checkpoint itself: choose another --output_dir")
    if not folder.is_file() and not any(folder.glob("*")):
        return
    if not exports.is_export(folder):
        raise ValuetreeError(f"{folder} exists and is not an export: choose another --output_dir")
    files.refuse_existing([folder], overwrite)
    # A run may name an export as its base. The export does not know, so look where runs lie.
    checkpoints = [exported]
    for place, pattern in product({Path.cwd(), folder.parent, exported.run.parent}, _RUNS_NEARBY):
        for path in place.glob(pattern):
            with suppress(ValuetreeError, OSError):
                checkpoints.append(open_checkpoint(path))
    for checkpoint in checkpoints:
        if any(model.resolve().is_relative_to(folder) for model in _local_models(checkpoint)):
            raise ValuetreeError(
                f"the run {checkpoint.run} was trained from {folder}, and needs the weights "
                "that this export would replace: choose another --output_dir"
            )
    if upgrade.may_be_a_runs_only_base(folder):
        raise ValuetreeError(
            f"{folder} is from a release whose runs kept no copy of the export that they were "
            "trained from: choose another --output_dir, or delete it if no run needs it"
        )


def _write(settings: ExportSettings, checkpoint: Checkpoint, staging: Path, name: str) -> None:
    manifest = _shareable_manifest(checkpoint)
    _copy_tokenizer(checkpoint, staging)
    _copy_local_models(checkpoint, manifest, staging)
    if settings.merge:
        _write_merged(settings, checkpoint, staging)
        manifest.load_in_4bit = False
    else:
        copy_model(checkpoint.path / "critic", staging / "critic")
        if checkpoint.stored_policy:
            copy_model(checkpoint.stored_policy, staging)
    _copy_processor(checkpoint, staging)
    staged = Checkpoint(staging, manifest)
    use = _prepare_for_transformers(settings, checkpoint, staged)
    exports.forget_local_paths(staging)
    _point_adapters_at_their_bases(manifest, staging)
    manifest.files = exports.sizes_in(staging)
    files.write_json(staging / exports.MANIFEST, manifest.model_dump())
    use |= settings.model_dump(include={"push_to_hub", "trust_remote_code"})
    card = model_card(checkpoint, staged, name=name, **use)
    files.write_atomically(staging / exports.CARD, [card])


def _shareable_manifest(checkpoint: Checkpoint) -> Manifest:
    """The manifest, less the folders in its reward. The models' names are dealt with apart."""
    manifest = checkpoint.manifest.model_copy(deep=True, update={"exported": True})
    manifest.reward, manifest.reward_terms = shareable(manifest.reward, manifest.reward_terms)
    manifest.reward_signature = files.without_local_folders(manifest.reward_signature)
    for part in [*manifest.reward_parts, *manifest.critic.parts]:
        part.name = without_folders(part.name)
    return manifest


def _copy_tokenizer(checkpoint: Checkpoint, staging: Path) -> None:
    """With all that the run saved for it, since a rare tokenizer has files of its own kinds."""
    source = Path(checkpoint.tokenizer)
    listed = [name for name in checkpoint.manifest.files if name.startswith("tokenizer/")]
    saved = {name.removeprefix("tokenizer/") for name in listed if ".." not in name}
    exports.copy_files(source, exports.tokenizer_files(source) | saved, staging)


def _copy_local_models(checkpoint: Checkpoint, manifest: Manifest, staging: Path) -> None:
    """Even a merged export needs them: --kl_term, --untrained and --proxy read the reference."""
    copies: dict[Path, str] = {}
    for key in MODEL_KEYS:
        source = Path(checkpoint.resolve(getattr(manifest, key) or ""))
        if source.is_absolute():
            if source not in copies:
                copies[source] = f"./{key.removesuffix('_model')}"
                copy_model(source, staging / copies[source])
            setattr(manifest, key, copies[source])


def _write_merged(settings: Runtime, checkpoint: Checkpoint, staging: Path) -> None:
    """In fp32 unless --dtype says otherwise: half precision would round much of an adapter away."""
    from valuetree.models.exporting import save_merged_critic, save_merged_policy

    if checkpoint.manifest.load_in_4bit:
        warn(
            "the adapters were trained on 4-bit weights and are merged into the whole ones, "
            "so outputs differ a little"
        )
    dtype = "float32" if settings.dtype == "auto" else settings.dtype
    runtime = Runtime(device="cpu", dtype=dtype, trust_remote_code=settings.trust_remote_code)
    base = checkpoint.resolve(checkpoint.manifest.base_model)
    critic = checkpoint.path / "critic"
    save_merged_policy(checkpoint.policy, base, runtime, staging)
    save_merged_critic(str(critic), checkpoint.critic_base, runtime, staging / "critic")
    heads = [path.name for path in critic.glob("heads.safetensors")]
    exports.copy_files(critic, heads, staging / "critic")
    if checkpoint.manifest.exported:  # Its own end tokens are not its base model's.
        own = [path.name for path in checkpoint.path.glob("generation_config.json")]
        exports.copy_files(checkpoint.path, own, staging)


def _copy_processor(checkpoint: Checkpoint, staging: Path) -> None:
    """Servers open an image-and-text model with its processor, which training does not store."""
    from valuetree.models.loading import find_file

    base = checkpoint.resolve(checkpoint.manifest.base_model)
    has_template = (staging / "chat_template.jinja").exists()
    for name in exports.PROCESSOR_FILES:
        # A processor would prefer this file to the template that the run used.
        is_rival = name == "chat_template.json" and has_template
        source = None if is_rival or (staging / name).exists() else find_file(base, name)
        if source:
            shutil.copyfile(source, staging / name)


def _prepare_for_transformers(settings: Runtime, source: Checkpoint, staged: Checkpoint) -> Values:
    """Write the generation config, and return what the card's example needs to know."""
    from valuetree.models.exporting import prepare_generation

    turn = staged.manifest.turn
    is_chat = bool(turn.system) if turn.chat is None else turn.chat
    is_whole = (staged.path / "config.json").exists()
    whole_model = staged.resolve("." if is_whole else staged.manifest.base_model)
    log = files.appended_lines(source.run / "metrics.jsonl")
    prompts = (sample["prompt"] for step in log for sample in step.get("samples", []))
    ban_eos = staged.manifest.ban_eos
    try:
        return prepare_generation(whole_model, staged.path, settings, is_chat, prompts, ban_eos)
    except ValuetreeError as error:  # Adapters can be exported without their base at hand.
        warn(f"the export has no generation config of its own: {error}")
        return {"loader": "AutoModelForCausalLM", "is_chat": is_chat, "adds_tokens": False}


def _point_adapters_at_their_bases(manifest: Manifest, staging: Path) -> None:
    """A base that was copied in is named from the adapter's own folder, so the export can move."""
    for path in staging.rglob("adapter_config.json"):
        place = path.parent.relative_to(staging).as_posix()
        base = (place == "critic" and manifest.critic_base_model) or manifest.base_model
        if base.startswith("./") and place != ".":
            base = posixpath.relpath(base, place)
        name = base.partition("@")[0]
        files.write_json(path, files.read_json(path) | {"base_model_name_or_path": name})
