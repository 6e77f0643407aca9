"""A training's folder: what a resume must match, the log of steps, and the checkpoints."""

import hashlib
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from valuetree.errors import ValuetreeError
from valuetree.models.structure import digest
from valuetree.rewards.reward import without_folders
from valuetree.runtime import files
from valuetree.runtime.console import warn
from valuetree.runtime.settings import ChatSettings
from valuetree.runtime.tracking import Tracker
from valuetree.storage import checkpoints
from valuetree.train import held_out
from valuetree.train.optimization import Schedule
from valuetree.train.rollouts import Episode, logged_samples
from valuetree.train.settings import FREE_ON_RESUME
from valuetree.train.trainer import Trainer


class RunDirectory:
    """Only the main process writes to it."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.settings, self.path = trainer, trainer.settings, Path(trainer.settings.output_dir)
        self.history: list[dict[str, Any]] = []
        self.tracker: Tracker | None = None
        self._id, self._replacing = uuid.uuid4().hex[:12], False

    def open(self) -> checkpoints.Checkpoint | None:
        """Bring the folder to the state of its latest checkpoint, and return that."""
        settings, run = self.settings, self.path
        checkpoints.refuse_to_clobber(run, settings.resume, settings.overwrite)
        self._replacing = settings.overwrite and bool(checkpoints.checkpoints_in(run))
        latest = checkpoints.open_checkpoint(run) if checkpoints.checkpoints_in(run) and not self._replacing else None
        if latest:
            stored, step = files.read_json(run / "run.json"), latest.manifest.step
            self._id = stored["wandb_id"]
            self._refuse_changes(stored["identity"], self._identity())
            if step >= settings.last_step:
                return latest
            self._check_resumable(latest)
            self.history = [row for row in files.appended_lines(run / "metrics.jsonl") if row["step"] <= step]
        if not self._replacing:
            self._write_files()
        self.tracker = Tracker(run, settings.wandb_project, "train", settings.model_dump(), self._id)
        return latest

    def _write_files(self) -> None:
        config = self.settings.model_dump(exclude={"resume", "overwrite"}) | {"device": "auto"}
        if config.get("critic"):  # At the top of a config, it would be decoding's critic.
            config["train"] = {"critic": config.pop("critic")}
        files.write_json(self.path / "run.json", {"wandb_id": self._id, "identity": self._identity()})
        files.write_atomically(self.path / "config.yaml", [yaml.safe_dump(config)])
        files.write_atomically(self.path / "metrics.jsonl", map(files.json_line, self.history))

    def _make_way(self) -> None:
        """A run that is being overwritten stands untouched until the new one's first checkpoint is whole."""
        if self._replacing:
            checkpoints.remove_run(self.path, keep=self.trainer.start.base_model)
            self._write_files()
            self._replacing = False
        files.sync(self.path / "metrics.jsonl")  # A checkpoint never stands without its rows.

    def _check_resumable(self, latest: checkpoints.Checkpoint) -> None:
        manifest = latest.manifest
        if not (latest.path / "trainer.safetensors").exists():
            raise ValuetreeError(f"{latest.path} has no trainer.safetensors, so it can decode but not resume")
        if self.settings.steps != (manifest.policy_steps or max(self.settings.steps, manifest.step)):
            trained = manifest.policy_steps or manifest.step
            raise ValuetreeError(
                f"the critic steps of {self.path} follow its policy's {trained} steps: pass --steps {trained}, "
                f"or train further in another run, with --model {latest.policy}"
            )
        if manifest.reward_signature not in (None, self.trainer.start.reward.signature):
            warn(
                f"the reward {manifest.reward} has changed since step {manifest.step}. It goes on with the earlier "
                "scale and critic, which suits only a mended fault: for a new reward, start a new run"
            )
        if manifest.schedule is None:  # Format 1 has its schedule in the config.
            with suppress(OSError, yaml.YAMLError, KeyError):
                manifest.schedule = (1, yaml.safe_load((self.path / "config.yaml").read_bytes())["steps"], 1.0)

    def record(self, row: dict[str, Any], episodes: Sequence[Episode]) -> None:
        self.history.append(row | {"samples": logged_samples(episodes)})
        if not self._replacing:
            files.append_line(self.path / "metrics.jsonl", self.history[-1])
        _warn_of_collapse(self.history)
        if self.tracker:
            tables = {key: value for key, value in self.history[-1].items() if key.endswith("samples")}
            self.tracker.log({key: value for key, value in row.items() if key not in tables}, **tables)

    def is_best(self) -> bool:
        """Whether the last step recorded has a held-out reward above every checkpoint's."""
        reward = self._held_out_reward()
        earlier = None if self._replacing else checkpoints.best_checkpoint(self.path, held_out.identity(self.trainer))
        return reward is not None and (earlier is None or reward > earlier[1])

    def _held_out_reward(self) -> float | None:
        """That of the policy as it stands. Critic steps keep the last PPO step's, so they replace it as the best."""
        if self.trainer.policy is None:
            return None
        return self.history[min(len(self.history), self.settings.steps) - 1].get("eval/reward")

    def save(self, schedule: Schedule) -> None:
        """A checkpoint of the last step recorded. Every process must call this, if the models are sharded."""
        export = self.trainer.exporter()
        if self.trainer.world.is_main:
            self._write(schedule, export)

    def _write(self, schedule: Schedule, export: Callable[[Path], None]) -> None:
        trainer, settings, start = self.trainer, self.settings, self.trainer.start
        step = self.history[-1]["step"]
        manifest = checkpoints.Manifest(
            step=step,
            policy_steps=settings.steps if step > settings.steps else None,
            schedule=schedule,
            base_model=start.base_model,
            reference_model=start.reference_model,
            reward=start.reward.name,
            reward_mean=trainer.scale.parts[0].mean,
            reward_std=trainer.scale.parts[0].std,
            reward_parts=list(trainer.scale.parts),
            reward_signature=start.reward.signature,
            kl_coef=getattr(settings, "kl_coef", start.kl_coef),
            gamma=getattr(settings, "gamma", 1.0),
            ban_eos=settings.ban_eos,
            max_new_tokens=settings.max_new_tokens,
            turn=ChatSettings.pick(settings.model_dump()),
            critic_base_model=start.critic_base_model,
            goal_threshold=settings.goal_threshold,
            eval_reward=self._held_out_reward(),
            eval_identity=held_out.identity(trainer),
            load_in_4bit=bool(settings.load_in_4bit),
            device=settings.device,
            dtype=settings.dtype,
            train_seconds=round(sum(row["seconds"] for row in self.history), 1),
        )
        checkpoints.write_checkpoint(self.path, manifest, export, settings.keep_checkpoints, self._make_way)

    def close(self) -> None:
        if self.tracker:
            self.tracker.close()

    def _identity(self) -> dict[str, Any]:
        start, undated = self.trainer.start, self.trainer.start.tokenization.undated
        prompts = repr([(undated(task.prompt, task.ids), task.prompt.columns) for task in self.trainer.tasks])
        return self.settings.model_dump(exclude={*FREE_ON_RESUME, "model", "checkpoint", "reward", "critic"}) | {
            "critic": digest(start.critic.model) if start.critic and getattr(self.settings, "critic", None) else None,
            "prompts": hashlib.sha256(prompts.encode()).hexdigest()[:16],
            "model": digest(start.model),
            "reward": without_folders(start.reward.name),
        }

    def _refuse_changes(self, stored: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
        fields = type(self.settings).model_fields  # A setting that an earlier release lacked was at its default.
        stored = {key: fields[key].default for key in identity if key in fields} | dict(stored)
        changed = [key for key, value in stored.items() if identity.get(key) != value]
        if changed:
            was = ", ".join(
                key if key in ("prompts", "model", "critic") else f"{key} (was {stored[key]})" for key in changed
            )
            raise ValuetreeError(
                f"{self.path} was trained with a different {was}: restore that, or use another --output_dir"
            )


def _warn_of_collapse(history: Sequence[dict[str, Any]]) -> None:
    """Once, on the step that crosses the line."""
    collapsed = [row["empty_or_looping"] >= 50 for row in history]
    if collapsed[-1] and not any(collapsed[:-1]):
        warn(
            f"at step {history[-1]['step']}, {history[-1]['empty_or_looping']:.0f}% of completions are empty or "
            "repeat themselves. The reward may favour that: read the samples, and raise --kl_coef or use --ban_eos"
        )
