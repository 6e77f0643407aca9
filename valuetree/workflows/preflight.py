"""What can be refused about a decoding before torch is imported or any model loads."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from valuetree.config.export import ExportSettings
from valuetree.config.settings import DecodeSettings, ModelSettings
from valuetree.config.sweeps import Comparison
from valuetree.data.prompts import Prompt, read_prompts, to_prompt
from valuetree.decode.methods.base import Method
from valuetree.errors import ValuetreeError
from valuetree.rewards.specs import parse_spec, stored_reward
from valuetree.runtime.console import warn
from valuetree.runtime.files import read_json, refuse_existing
from valuetree.runtime.settings import MAX_GENERATIONS, PromptSelection
from valuetree.storage.checkpoints import REFIT, Checkpoint, is_run, open_checkpoint
from valuetree.storage.journal import Journal


def critic_run(source: ModelSettings, checkpoint: Checkpoint | None) -> Checkpoint | None:
    """The checkpoint that holds the critic, if one of ours does."""
    if source.critic is None:
        return checkpoint
    for place in ([checkpoint.run / source.critic] if checkpoint else []) + [Path(source.critic)]:
        if is_run(place):
            return open_checkpoint(place)
    if source.critic == REFIT:
        raise ValuetreeError("there is no refitted critic: make one with `valuetree fit-critic --checkpoint RUN`")
    return None


class NoTokenHeadError(ValuetreeError):
    pass


def no_token_head(run: Checkpoint | None) -> NoTokenHeadError:
    fit = f"--checkpoint {run.run}" if run else "--model MODEL --reward REWARD --output_dir DIR"
    return NoTokenHeadError(
        f"this critic has no all-token head: fit one with `valuetree fit-critic {fit} --prompts FILE`, "
        f"then decode with --critic {run.run / REFIT if run else 'DIR'}"
    )


def check_size(prompts: int, samples: int) -> None:
    if prompts * samples > MAX_GENERATIONS:
        raise ValuetreeError(f"{prompts:,} prompts times {samples:,} samples is past the limit of {MAX_GENERATIONS:,}")


def check_needs(source: ModelSettings, method: Method, checkpoint: Checkpoint | None, in_memory: Collection[str] = ()) -> None:
    """`checkpoint` is the source's, or stands for the one that a training will write."""
    needs = method.needs() - set(in_memory)
    if "critic" in needs and not checkpoint and not source.critic:
        other = ", or use --guide reward" if "guide" in type(method).model_fields else ""
        raise ValuetreeError(f"this method needs a critic: give --checkpoint or --critic{other}")
    if "reward" in needs and not source.reward:
        stored_reward(checkpoint.manifest.reward if checkpoint else None)
    if not checkpoint and (source.untrained or "reference" in needs):
        flag = "--untrained" if source.untrained else "--kl_term"
        raise ValuetreeError(f"{flag} needs --checkpoint, which names the model that training started from")
    if "amateur" in needs and not getattr(method, "amateur", None):
        raise ValuetreeError("this method needs --amateur ID, a smaller model with the same tokenizer")


def read_inputs(
    settings: DecodeSettings,
    method: Method,
    read: dict[Any, list[Prompt]] | None = None,
    planned: Mapping[Path, Checkpoint] = {},
) -> list[Prompt]:
    """The prompts, once all that can be checked without a model has been.

    Calls given one `read` read a file once. `planned` has the runs that do not exist yet, by their resolved folder.
    """
    checkpoint = None
    if settings.checkpoint_name:
        checkpoint = planned.get(Path(settings.checkpoint_name).resolve()) or open_checkpoint(settings.checkpoint_name)
    check_needs(settings, method, checkpoint)
    places = [
        Path(settings.critic or settings.checkpoint or ""),
        Path(settings.checkpoint or "", settings.critic or ""),
    ]
    if "critic" in method.needs() and not any(
        place.resolve() in planned for place in places[: 1 + bool(settings.critic)]
    ):
        run = critic_run(settings, checkpoint)
        if run and "token head" in method.needs() and not (run.path / "critic/heads.safetensors").exists():
            raise no_token_head(run)
    if settings.reward:
        parse_spec(settings.reward)
    if settings.output:
        if settings.prompts and Path(settings.output).resolve() == Path(settings.prompts).resolve():
            raise ValuetreeError("--output is the prompt file: choose another")
        Journal(Path(settings.output)).refuse_to_clobber(settings.overwrite)
    if settings.prompts is None:
        return [to_prompt(("--prompt", {"prompt": settings.prompt}))]
    read, key = {} if read is None else read, (settings.prompts, PromptSelection.pick(settings.model_dump()))
    if key not in read:
        read[key] = read_prompts(settings.prompts, settings)
    check_size(len(read[key]), settings.samples)
    return read[key]


def read_rows(comparison: Comparison, planned: Mapping[Path, Checkpoint] = {}) -> tuple[Comparison, list[list[Prompt]]]:
    """The rows that can run, with their prompts. A preset's `guided` row must not cost a format 1 run its table."""
    read: dict[Any, list[Prompt]] = {}
    entries, prompts = [], []
    for entry in comparison.entries:
        try:
            prompts.append(read_inputs(entry.decode, entry.method, read, planned))
            entries.append(entry)
        except NoTokenHeadError as error:
            none_left = not entries and entry is comparison.entries[-1]
            if none_left or any(other.baseline == entry.name for other in comparison.entries):
                raise
            warn(f"the row {entry.name} is left out, since {error}")
    return replace(comparison, entries=entries), prompts


def check_results_folder(folder: Path) -> None:
    """Even --overwrite replaces only a table and a report of ours."""
    for name, mark in (("results.json", b'"format_version"'), ("report.html", b'content="valuetree"')):
        if (folder / name).exists() and mark not in (folder / name).read_bytes()[:1000]:
            raise ValuetreeError(f"the comparison would replace your {folder / name}: choose another --output_dir")


def check_export_folder(settings: ExportSettings, checkpoint: Checkpoint) -> None:
    folder = Path(settings.output_dir)
    if checkpoint.path.resolve().is_relative_to(folder.resolve()):
        raise ValuetreeError(f"{folder} holds the checkpoint itself: choose another --output_dir")
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        if not (folder / "manifest.json").is_file() or not read_json(folder / "manifest.json").get("exported"):
            raise ValuetreeError(f"{folder} exists and is not an export: choose another --output_dir")
        refuse_existing([folder], settings.overwrite)
