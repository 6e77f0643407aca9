"""Deciding when a training may be saved, and saving it."""

from collections.abc import Iterator
from contextlib import contextmanager

from valuetree.errors import ValuetreeError
from valuetree.runtime.console import say
from valuetree.runtime.signals import Stopped
from valuetree.storage.checkpoints import Checkpoint
from valuetree.storage.manifest import Manifest
from valuetree.storage.ratings import Rating
from valuetree.train.held_out import Evaluation
from valuetree.train.run_directory import Row, RunDirectory
from valuetree.train.stage import Stage


class Checkpointer:
    """Keeps the finished steps, and knows whether the weights may be saved.

    They may from the end of one step's update until the next update begins. In between they
    belong to no step. Every process has a checkpointer, and calls the same methods.
    """

    def __init__(self, run: RunDirectory, latest: Checkpoint | None, history: list[Row]) -> None:
        self.run = run
        self.trainer = run.trainer
        self.world = run.trainer.world
        self.history = history
        self.saved_step = latest.manifest.step if latest else 0
        self._rating: Rating | None = latest.manifest.rating if latest else None
        """The policy's. Critic steps keep it, so they replace their policy's step as the best."""
        self._unsaved: Stage | None = None
        """The last step's stage, while the weights are that step's and no checkpoint has them."""

    def begin_update(self) -> None:
        """The weights are about to change."""
        self._unsaved = None

    @contextmanager
    def finished(self, stage: Stage, row: Row) -> Iterator[None]:
        """The update is whole. Its row is logged after the block, even if that is interrupted."""
        self.history.append(row)
        self._unsaved = stage
        if stage.trains_policy:
            self._rating = None
        try:
            yield
        finally:
            self.world.on_main(lambda: self.run.record(self.history))

    def add_evaluation(self, stage: Stage, evaluation: Evaluation) -> None:
        """Take an evaluation of the last finished step."""
        self.history[-1].update(evaluation.figures)
        if stage.trains_policy:
            self._rating = evaluation.rating

    def amend(self, latest: Checkpoint) -> None:
        """Store an evaluation that was added after its step had been saved."""
        self.world.on_main(lambda: self.run.amend(self.history, latest, self._rating))

    def save_if_due(self) -> None:
        """Save every `save_steps` steps, at the end, and whenever the policy is the best so far."""
        settings = self.trainer.settings
        step = self.history[-1]["step"]
        is_due = step % settings.save_steps == 0 or step == settings.last_step
        if is_due or self._is_best():
            self.world.each(self._save)

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """If the block fails or is stopped, save the last finished step where that is safe."""
        try:
            yield
        except BaseException as error:
            # Only these two errors reach every process.
            is_shared = isinstance(error, ValuetreeError | Stopped) and not self.world.broken
            if self._unsaved and is_shared:
                # All wait for the save: once one process exits, the launcher kills the rest.
                self.world.each(self._save)
            elif self._unsaved and not self.world.fsdp:  # Gathering shards would take them all.
                self._save()
            if self.saved_step:
                say(f"{self.run.path} is saved at step {self.saved_step}; --resume continues it")
            raise

    def _is_best(self) -> bool:
        rating = self._rating
        return rating is not None and self.world.on_main(lambda: self.run.would_be_best(rating))

    def _save(self) -> None:
        stage = self._unsaved
        assert stage is not None, "the weights belong to no step"
        self._unsaved = None  # A save that fails is not tried again.
        fill = self.trainer.writer(stage.policy.writer())
        manifest = self._manifest(stage)
        if self.world.is_main:
            self.run.save(self.history, manifest, fill)
        self.saved_step = manifest.step

    def _manifest(self, stage: Stage) -> Manifest:
        settings = self.trainer.settings
        inputs = self.trainer.inputs
        critic = stage.critic_record()
        step = self.history[-1]["step"]
        manifest = Manifest(
            step=step,
            policy_steps=settings.steps if step > settings.steps else None,
            schedule=stage.schedule,
            base_model=inputs.base_model,
            reference_model=inputs.reference_model,
            critic_base_model=inputs.critic_base_model,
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
            train_seconds=round(sum(row["seconds"] for row in self.history), 1),
        )
        return manifest.rated(self._rating)
