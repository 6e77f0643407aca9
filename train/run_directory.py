"""A training's folder: its settings, the log of its steps, and its checkpoints."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import yaml

from valuetree.runtime import files
from valuetree.runtime.console import warn
from valuetree.runtime.tracking import Tracker
from valuetree.storage import runs
from valuetree.storage.checkpoints import Checkpoint, checkpoints_in, open_checkpoint, ratings_in
from valuetree.storage.manifest import Manifest
from valuetree.storage.ratings import Rating, merits
from valuetree.train import resuming
from valuetree.train.settings import PpoSettings
from valuetree.train.trainer import Trainer

Row = dict[str, Any]
"""One step's line of metrics.jsonl."""


class RunDirectory:
    """Reads and writes a training's folder. Only the main process calls its methods."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.settings = trainer.settings
        self.path = Path(trainer.settings.output_dir)
        self._log = self.path / "metrics.jsonl"
        self._id = runs.new_run_id()
        self._tracker: Tracker | None = None
        self._replacing = False
        self._locks = ExitStack()

    def read(self) -> tuple[Checkpoint | None, list[Row]]:
        """The checkpoint to resume from, if there is one, and the log up to it."""
        overwrite = self.settings.output.overwrite
        runs.refuse_to_clobber(self.path, self.settings.resume, overwrite)
        if not checkpoints_in(self.path):
            return None, []
        if overwrite:
            self._replacing = True
            return None, []
        latest = open_checkpoint(self.path)
        stored = files.read_json(self.path / "run.json")
        self._id = stored["wandb_id"]
        manifest = latest.manifest
        resuming.refuse_changes(stored["identity"], manifest, self.trainer)
        rows = files.appended_lines(self._log)
        return latest, [row for row in rows if row["step"] <= manifest.step]

    def begin(self, history: Sequence[Row]) -> None:
        """Bring the folder to the state of these steps, and start tracking.

        A run that is being overwritten stands untouched until the first new checkpoint is whole.
        """
        if self._replacing:
            self._locks.enter_context(runs.refits_locked(self.path))
        else:
            self._write_files(history)
        settings = self.settings
        self._tracker = Tracker(self.path, settings.output, "train", settings.flat(), self._id)

    def record(self, history: Sequence[Row]) -> None:
        """Log the last of these steps."""
        row = history[-1]
        if not self._replacing:
            files.append_line(self._log, row)
        _warn_of_collapse(history)
        self._track(row)

    def amend(self, history: Sequence[Row], latest: Checkpoint, rating: Rating | None) -> None:
        """Store a late evaluation of the last of these steps, whose checkpoint is `latest`."""
        files.write_json(latest.path / "manifest.json", latest.manifest.rated(rating).model_dump())
        files.write_atomically(self._log, map(files.json_line, history))
        self._track(history[-1])

    def would_be_best(self, rating: Rating) -> bool:
        """Whether a rating beats that of every checkpoint that was measured in the same way."""
        stored = [] if self._replacing else ratings_in(self.path).values()
        rivals = [each for each in stored if each.identity == rating.identity]
        own, *others = merits([rating, *rivals])
        return all(own > other for other in others)

    def save(
        self, history: Sequence[Row], manifest: Manifest, fill: Callable[[Path], None]
    ) -> None:
        """Add a checkpoint of the last of these steps."""

        def make_way() -> None:
            if self._replacing:
                runs.remove_run(self.path, keep=manifest.models)
                self._write_files(history)
                self._replacing = False
                self._locks.close()
            files.sync(self._log)  # A checkpoint never stands without its rows.

        runs.write_checkpoint(self.path, manifest, fill, self.settings.keep_checkpoints, make_way)

    def close(self) -> None:
        """Finish tracking. Any process may call this."""
        self._locks.close()
        if self._tracker:
            self._tracker.close()

    def _write_files(self, history: Sequence[Row]) -> None:
        config: dict[str, Any] = self.settings.flat() | {"device": "auto"}
        del config["resume"], config["overwrite"]
        for key in ("critic", "proxy_strength"):  # At the top, decoding would take these too.
            if config.get(key) is not None:
                command = "train" if isinstance(self.settings, PpoSettings) else "fit-critic"
                config.setdefault(command, {})[key] = config.pop(key)
        identity = resuming.identity(self.trainer)
        files.write_json(self.path / "run.json", {"wandb_id": self._id, "identity": identity})
        files.write_atomically(self.path / "config.yaml", [yaml.safe_dump(config)])
        files.write_atomically(self._log, map(files.json_line, history))

    def _track(self, row: Row) -> None:
        if self._tracker:
            self._tracker.log(row)


def _warn_of_collapse(history: Sequence[Row]) -> None:
    """Once, on the step that crosses the line."""
    collapsed = [row["empty_or_looping"] >= 50 for row in history]
    if collapsed[-1] and not any(collapsed[:-1]):
        row = history[-1]
        warn(
            f"at step {row['step']}, {row['empty_or_looping']:.0f}% of completions are empty or "
            "repeat themselves. The reward may favour that: read the samples, and raise --kl_coef "
            "or use --ban_eos"
        )
