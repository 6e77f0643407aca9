"""What can be refused about a decoding before torch is imported or any model loads."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from valuetree.config.settings import DecodeSettings, Source
from valuetree.data.prompts import Prompt, read_prompts, to_prompt
from valuetree.decode.methods.base import Method
from valuetree.errors import ValuetreeError
from valuetree.rewards.specs import parse_spec, stored_reward
from valuetree.runtime.settings import PromptSelection
from valuetree.storage.checkpoints import REFIT, Checkpoint, is_run, open_checkpoint
from valuetree.storage.journal import Journal


def critic_run(source: Source, checkpoint: Checkpoint | None) -> Checkpoint | None:
    """The checkpoint that holds the critic, if one of ours does."""
    if source.critic is None:
        return checkpoint
    for place in ([checkpoint.run / source.critic] if checkpoint else []) + [Path(source.critic)]:
        if is_run(place):
            return open_checkpoint(place)
    if source.critic == REFIT:
        raise ValuetreeError("there is no refitted critic: make one with `valuetree fit-critic --checkpoint RUN`")
    return None


def no_token_head(run: Checkpoint | None) -> ValuetreeError:
    fit = f"--checkpoint {run.run}" if run else "--model MODEL --reward REWARD --output_dir DIR"
    return ValuetreeError(
        f"this critic has no all-token head: fit one with `valuetree fit-critic {fit} --prompts FILE`, "
        f"then decode with --critic {run.run / REFIT if run else 'DIR'}"
    )


def check_needs(source: Source, method: Method, in_memory: Collection[str] = ()) -> None:
    checkpoint = open_checkpoint(source.checkpoint) if source.checkpoint else None
    needs = method.needs() - set(in_memory)
    if "critic" in needs and not critic_run(source, checkpoint) and not source.critic:
        other = ", or use --guide reward" if "guide" in type(method).model_fields else ""
        raise ValuetreeError(f"this method needs a critic: give --checkpoint or --critic{other}")
    if "token head" in needs and "critic" in needs:
        run = critic_run(source, checkpoint)
        if run and not (run.path / "critic" / "heads.safetensors").exists():
            raise no_token_head(run)
    if "reward" in needs and not source.reward:
        stored_reward(checkpoint.manifest.reward if checkpoint else None)
    if not checkpoint and (source.untrained or "reference" in needs):
        flag = "--untrained" if source.untrained else "--kl_term"
        raise ValuetreeError(f"{flag} needs --checkpoint, which names the model that training started from")
    if "amateur" in needs and not getattr(method, "amateur", None):
        raise ValuetreeError("this method needs --amateur ID, a smaller model with the same tokenizer")


def read_inputs(settings: DecodeSettings, method: Method, read: dict[Any, list[Prompt]] | None = None) -> list[Prompt]:
    """The prompts, once all that can be checked without a model has been. Calls given one `read` read a file once."""
    check_needs(settings, method)
    if settings.reward:
        parse_spec(settings.reward)
    if settings.output:
        if settings.prompts and Path(settings.output).resolve() == Path(settings.prompts).resolve():
            raise ValuetreeError("--output is the prompt file: choose another")
        Journal(Path(settings.output)).refuse_to_clobber(settings.overwrite)
    if settings.prompts is None:
        return [to_prompt(("--prompt", {"prompt": settings.prompt}))]
    read = {} if read is None else read
    if (key := (settings.prompts, *(getattr(settings, name) for name in PromptSelection.model_fields))) not in read:
        read[key] = read_prompts(settings.prompts, settings)
    return read[key]
