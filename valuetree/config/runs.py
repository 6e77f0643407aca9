"""The runs that a decoding names, and whether they give a method what it needs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from valuetree.config.proxies import refuse_a_sentence
from valuetree.config.settings import ModelSettings
from valuetree.decode.methods.base import Method
from valuetree.errors import ValuetreeError
from valuetree.rewards.specs import Spec, stored_terms, terms_to_store
from valuetree.runtime.files import refuse_missing_folder
from valuetree.storage.checkpoints import REFIT, Checkpoint, is_run, open_checkpoint
from valuetree.storage.manifest import Manifest

Planned = Mapping[Path, Checkpoint]
"""Stand-ins for the checkpoints of runs that are still to be trained, by their resolved folders."""
NONE_PLANNED: Planned = {}


class NoTokenHeadError(ValuetreeError):
    """The critic cannot do what `guided` asks."""


@dataclass(frozen=True)
class Runs:
    """The models as they were named, with the checkpoint of each that is a run of ours."""

    models: ModelSettings
    policy: Checkpoint | None = None
    proxies: Mapping[str, Checkpoint | None] = field(default_factory=dict)
    """The trained ones by name, runs before adapters. The first leads: its critic is `critic`."""
    critic: Checkpoint | None = None
    in_memory: Collection[str] = ()
    """The roles that a program has filled with objects of its own."""
    lacks_token_head: bool = False
    are_known: bool = False
    """Whether they have been trained and opened, so that what they store can be read."""

    @property
    def lead(self) -> str | None:
        """The name of the first trained proxy."""
        return next(iter(self.proxies), None)

    @property
    def proxy(self) -> Checkpoint | None:
        """The leading proxy, if it is a run."""
        return next(iter(self.proxies.values()), None)

    @property
    def trained(self) -> Checkpoint | None:
        """The run whose policy shapes the text: the model's own, or else its proxy's."""
        return self.policy or self.proxy

    @property
    def has_critic(self) -> bool:
        """Whether one was given, or comes with a run."""
        return bool("critic" in self.in_memory or self.models.critic or self.critic)

    def reward(self, run: Checkpoint | None = None) -> Spec:
        """The one that was named, or else the one that `run` stores: by default the trained run."""
        run = run or self.trained
        stored = (run.manifest.reward, run.manifest.reward_terms) if run else (None, None)
        return self.models.reward or stored_terms(*stored)

    def no_token_head(self) -> NoTokenHeadError:
        """The error, with the command that would fit such a head."""
        run = self.critic and self.critic.run
        fit = f"--checkpoint {run}" if run else "--model MODEL --reward REWARD --output_dir DIR"
        return NoTokenHeadError(
            f"this critic has no all-token head: fit one with `valuetree fit-critic {fit} "
            f"--prompts FILE`, then decode with --critic {run / REFIT if run else 'DIR'}"
        )

    def check(self, method: Method) -> None:
        """Refuse a method that these models cannot run, as far as is known before any loads."""
        models = self.models
        needs = method.needs() - set(self.in_memory)
        if models.server and needs & {"logits", "reference"}:
            what = (
                "this method looks inside"
                if "logits" in needs
                else "--kl_term needs the weights of"
            )
            raise ValuetreeError(f"{what} the model, so it cannot run with --server")
        if "critic" in needs and not self.has_critic:
            other = ", or use --guide reward" if "guide" in type(method).model_fields else ""
            flags = "--critic" if models.server else "a run as --checkpoint, or --critic"
            raise ValuetreeError(f"this method needs a critic: give {flags}{other}")
        if "reward" in needs:
            self.reward()
        if models.reward:
            terms_to_store(models.reward)
        if not self.policy and (models.untrained or ("reference" in needs and not self.proxy)):
            flag = "--untrained" if models.untrained else "--kl_term"
            raise ValuetreeError(
                f"{flag} needs --checkpoint, a run that names the model that training started from"
            )
        if "amateur" in needs and not getattr(method, "amateur", None):
            raise ValuetreeError(
                "this method needs --amateur ID, a smaller model with the same tokenizer"
            )
        if "logits" in needs and models.proxy:
            raise ValuetreeError(
                "this method looks inside the model, so it cannot run under --proxy"
            )
        if "token head" in needs and self.lacks_token_head:
            raise self.no_token_head()


def has_token_head(run: Checkpoint) -> bool:
    """Whether its critic can do what `guided` asks."""
    return (run.path / "critic/heads.safetensors").exists()


def stand_in(folder: Path, reward: str | None) -> Checkpoint:
    """For the checkpoint that a training is going to write."""
    known: dict[str, Any] = {"reward": reward}
    return Checkpoint(folder / "checkpoints/planned", Manifest.model_construct(**known))


def open_runs(
    models: ModelSettings, planned: Planned = NONE_PLANNED, in_memory: Collection[str] = ()
) -> Runs:
    """Read the manifests of the latest checkpoints. No weights are loaded."""

    def run_at(name: str | Path) -> Checkpoint | None:
        if Path(name).resolve() in planned:
            return planned[Path(name).resolve()]
        return open_checkpoint(name) if is_run(Path(name)) else None

    policy = None
    if models.checkpoint_name:
        policy = run_at(models.checkpoint_name) or open_checkpoint(models.checkpoint_name)
    trained = {
        name: each for name, each in models.proxies.items() if name not in models.instructions
    }
    for each in trained.values():
        if Path(each).resolve() not in planned:
            refuse_a_sentence(each)
    proxies = {name: run_at(each) for name, each in trained.items()}
    for name, run in proxies.items():
        if run is None:
            refuse_missing_folder(trained[name])
        elif run not in planned.values() and run.stored_policy is None:
            raise ValuetreeError(
                f"--proxy {trained[name]} holds a critic and no trained policy: give it as --critic"
            )
    proxies = dict(sorted(proxies.items(), key=lambda pair: pair[1] is None))
    proxy = next(iter(proxies.values()), None)

    critic = None if "critic" in in_memory else proxy or policy
    if models.critic:  # It may name a run inside another, as `refit` does.
        places = [*(run.run / models.critic for run in (proxy, policy) if run), Path(models.critic)]
        critic = next(filter(None, map(run_at, places)), None)
        if critic is None and models.critic == REFIT:
            raise ValuetreeError(
                "there is no refitted critic: make one with `valuetree fit-critic --checkpoint RUN`"
            )
    are_known = not any(run in planned.values() for run in (policy, critic, *proxies.values()))
    lacks_head = bool(critic and critic not in planned.values() and not has_token_head(critic))
    return Runs(models, policy, proxies, critic, in_memory, lacks_head, are_known)
