"""A training's folder: the log of its steps, and deciding when the weights may be saved."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from valuetree.errors import ValuetreeError
from valuetree.runtime import files
from valuetree.runtime.console import say
from valuetree.runtime.signals import Stopped
from valuetree.runtime.tracking import Tracker
from valuetree.storage import runs
from valuetree.storage.checkpoints import Checkpoint, checkpoints_in, open_checkpoint, ratings_in
from valuetree.storage.manifest import Manifest
from valuetree.storage.ratings import Rating, merits
from valuetree.train.run import resume
from valuetree.train.stages.base import Stage

Row = dict[str, Any]
"""One step's line of metrics.jsonl."""


class Checkpointer:
    """Keeps the finished steps. Every process has one, and only the main one touches the folder.

    The weights may be saved from the end of a step until the optimiser next moves them. After
    that they belong to no step.
    """

    def __init__(self, stage: Stage) -> None:
        self.settings = stage.settings
        self.path = Path(self.settings.output_dir)
        self._stage = stage
        """That of the last finished step."""
        self._world = stage.environment.world
        self._log = self.path / "metrics.jsonl"
        self._id = runs.new_run_id()
        self._tracker: Tracker | None = None
        self._replacing = False
        self._locks = ExitStack()
        self.latest, self.history = self._world.on_main(self._read)
        self.saved_step = self.latest.manifest.step if self.latest else 0
        self._rating = self.latest.manifest.rating if self.latest else None
        """The policy's. Critic steps keep it, so they replace their policy's step as the best."""
        self._unsaved_at: int | None = None
        """The optimiser's count of updates at the last finished step, if no checkpoint has it."""

    def _read(self) -> tuple[Checkpoint | None, list[Row]]:
        """The checkpoint to resume from, if there is one, and the log up to it."""
        overwrite = self.settings.output.overwrite
        runs.refuse_to_clobber(self.path, self.settings.resume, overwrite)
        if overwrite or not checkpoints_in(self.path):
            self._replacing = bool(checkpoints_in(self.path))
            return None, []
        latest = open_checkpoint(self.path)
        stored = files.read_json(self.path / "run.json")
        self._id = stored["wandb_id"]
        resume.refuse_changes(stored["identity"], latest.manifest, self._stage)
        rows = files.appended_lines(self._log)
        return latest, [row for row in rows if row["step"] <= latest.manifest.step]

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Bring the folder to the state of the finished steps, and track while the block runs.

        A run that is being overwritten stands untouched until the first new checkpoint is whole.
        """

        def begin() -> None:
            if self._replacing:
                self._locks.enter_context(runs.refits_locked(self.path))
            else:
                self._write_files()
            settings = self.settings
            self._tracker = Tracker(self.path, settings.output, "train", settings.flat(), self._id)
            stack.enter_context(closing(self._tracker))

        with ExitStack() as stack, self._locks:
            self._world.on_main(begin)
            yield

    def add(self, stage: Stage, row: Row) -> None:
        """Log a step whose update is whole, and save it if that is due.

        This comes before its evaluation, so that nothing which ends that can cost the weights.
        """
        self.history.append(row)
        self._stage = stage
        self._unsaved_at = stage.models.optimizer.count
        if stage.trains_policy:
            self._rating = None
        self._world.on_main(lambda: None if self._replacing else files.append_line(self._log, row))
        if row["step"] % self.settings.save_steps == 0 or row["step"] == self.settings.last_step:
            self._world.each(self._save)

    def add_evaluation(self, stage: Stage, figures: Row, rating: Rating | None) -> None:
        """Store an evaluation of the last step, and keep that step if its policy is the best."""
        self.history[-1].update(figures)
        if stage.trains_policy:
            self._rating = rating
        self._world.on_main(self._amend)
        if self._unsaved_at is not None and self._world.on_main(self._is_best):
            self._world.each(self._save)

    def track(self) -> None:
        """Send the last step's row, once it is complete."""
        if self._tracker:
            self._tracker.log(self.history[-1])

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """If the block fails or is stopped, save the last finished step where that is safe."""
        try:
            yield
        except BaseException as error:
            # Only these two errors reach every process.
            is_shared = isinstance(error, ValuetreeError | Stopped) and not self._world.broken
            may_save = self._unsaved_at == self._stage.models.optimizer.count
            if may_save and is_shared:
                # All wait for the save: once one process exits, the launcher kills the rest.
                self._world.each(self._save)
            elif may_save and not self._world.fsdp:  # Gathering shards would take them all.
                self._save()
            if self.saved_step:
                where = f"{self.path} is saved at step {self.saved_step}; --resume continues it"
                say(where)
                error.add_note(where)
            raise

    def _amend(self) -> None:
        if self._unsaved_at is None:
            latest = open_checkpoint(self.path)
            rated = latest.manifest.rated(self._rating)
            files.write_json(latest.path / "manifest.json", rated.model_dump())
            runs.prune(self.path, self.settings.keep_checkpoints)
        if not self._replacing:
            files.write_atomically(self._log, map(files.json_line, self.history))

    def _is_best(self) -> bool:
        """Whether the rating beats that of every checkpoint that was measured in the same way."""
        if self._rating is None:
            return False
        stored: list[Rating] = [] if self._replacing else [*ratings_in(self.path).values()]
        rivals = [each for each in stored if each.identity == self._rating.identity]
        own, *others = merits([self._rating, *rivals])
        return all(own > other for other in others)

    def _save(self) -> None:
        self._unsaved_at = None  # A save that fails is not tried again.
        fill = self._stage.models.writer()
        manifest = _manifest(self._stage, self.history).rated(self._rating)

        def make_way() -> None:
            if self._replacing:
                runs.remove_run(self.path, keep=manifest.models)
                self._write_files()
                self._replacing = False
                self._locks.close()
            files.sync(self._log)  # A checkpoint never stands without its rows.

        if self._world.is_main:
            keep = self.settings.keep_checkpoints
            runs.write_checkpoint(self.path, manifest, fill, keep, make_way)
        self.saved_step = manifest.step

    def _write_files(self) -> None:
        stored = {"wandb_id": self._id, "identity": resume.identity(self._stage)}
        files.write_json(self.path / "run.json", stored)
        files.write_atomically(self.path / "config.yaml", [resume.as_config(self.settings)])
        files.write_atomically(self._log, map(files.json_line, self.history))


def _manifest(stage: Stage, history: list[Row]) -> Manifest:
    settings = stage.settings
    inputs = stage.models.inputs
    critic = stage.critic_record()
    step = history[-1]["step"]
    return Manifest(
        step=step,
        policy_steps=settings.steps if step > settings.steps else None,
        schedule=stage.schedule,
        **inputs.names,
        reward=inputs.reward.name,
        reward_terms=inputs.reward.terms,
        reward_mean=critic.parts[0].mean,
        reward_std=critic.parts[0].std,
        reward_parts=critic.parts,
        reward_signature=inputs.reward.signature,
        kl_coef=critic.kl_coef,
        gamma=critic.gamma,
        ban_eos=settings.ban_eos,
        max_new_tokens=settings.max_new_tokens,
        turn=settings.chat,
        critic=critic,
        goal_threshold=settings.goal_threshold,
        load_in_4bit=bool(settings.loading.load_in_4bit),
        device=settings.loading.device,
        dtype=settings.loading.dtype,
        train_seconds=round(sum(row["seconds"] for row in history), 1),
    )
