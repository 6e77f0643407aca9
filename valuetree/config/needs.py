"""Whether a method has what it needs. This is known before torch is imported."""

from collections.abc import Collection
from pathlib import Path

from valuetree.config.settings import ModelSettings
from valuetree.decode.methods.base import Method
from valuetree.errors import ValuetreeError
from valuetree.rewards.specs import stored_terms
from valuetree.runtime.files import refuse_missing_folder
from valuetree.runtime.settings import MAX_GENERATIONS
from valuetree.storage.checkpoints import REFIT, Checkpoint, is_run, open_checkpoint


def proxy_run(models: ModelSettings) -> Checkpoint | None:
    """The checkpoint that holds the proxy, if one of ours does."""
    if models.proxy is None:
        return None
    if not is_run(Path(models.proxy)):
        refuse_missing_folder(models.proxy)
        return None
    checkpoint = open_checkpoint(models.proxy)
    if checkpoint.stored_policy is None:
        raise ValuetreeError(
            f"--proxy {models.proxy} holds a critic and no trained policy: give it as --critic"
        )
    return checkpoint


def critic_run(
    models: ModelSettings, checkpoint: Checkpoint | None, proxy: Checkpoint | None
) -> Checkpoint | None:
    """The checkpoint that holds the critic, if one of ours does."""
    if models.critic is None:
        return proxy or checkpoint
    inside = [run.run / models.critic for run in (proxy, checkpoint) if run]
    for place in [*inside, Path(models.critic)]:
        if is_run(place):
            return open_checkpoint(place)
    if models.critic == REFIT:
        raise ValuetreeError(
            "there is no refitted critic: make one with `valuetree fit-critic --checkpoint RUN`"
        )
    return None


class NoTokenHeadError(ValuetreeError):
    """The critic cannot do what `guided` asks."""


def no_token_head(run: Checkpoint | None) -> NoTokenHeadError:
    """The error, with the command that would fit such a head."""
    fit = f"--checkpoint {run.run}" if run else "--model MODEL --reward REWARD --output_dir DIR"
    return NoTokenHeadError(
        f"this critic has no all-token head: fit one with `valuetree fit-critic {fit} "
        f"--prompts FILE`, then decode with --critic {run.run / REFIT if run else 'DIR'}"
    )


def check_size(prompts: int, samples: int) -> None:
    """Refuse a job past the stated limit."""
    if prompts * samples > MAX_GENERATIONS:
        raise ValuetreeError(
            f"{prompts:,} prompts times {samples:,} samples is past the limit of "
            f"{MAX_GENERATIONS:,}"
        )


def check_needs(
    models: ModelSettings,
    method: Method,
    checkpoint: Checkpoint | None,
    proxy: Checkpoint | None,
    in_memory: Collection[str] = (),
) -> None:
    """The checkpoints are those that `models` names, or stand for ones still to be trained."""
    needs = method.needs() - set(in_memory)
    run = checkpoint or proxy
    if models.server and needs & {"logits", "reference"}:
        what = "this method looks inside" if "logits" in needs else "--kl_term needs the weights of"
        raise ValuetreeError(f"{what} the model, so it cannot run with --server")
    if "critic" in needs and not run and not models.critic:
        other = ", or use --guide reward" if "guide" in type(method).model_fields else ""
        flags = "--critic" if models.server else "--checkpoint or --critic"
        raise ValuetreeError(f"this method needs a critic: give {flags}{other}")
    if "reward" in needs and not models.reward:
        stored_terms(*(run.manifest.reward, run.manifest.reward_terms) if run else (None, None))
    if not checkpoint and (models.untrained or ("reference" in needs and not proxy)):
        flag = "--untrained" if models.untrained else "--kl_term"
        raise ValuetreeError(
            f"{flag} needs --checkpoint, which names the model that training started from"
        )
    if "amateur" in needs and not getattr(method, "amateur", None):
        raise ValuetreeError(
            "this method needs --amateur ID, a smaller model with the same tokenizer"
        )
    if "logits" in needs and models.proxy:
        raise ValuetreeError("this method looks inside the model, so it cannot run under --proxy")
