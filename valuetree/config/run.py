"""The settings of `valuetree run`."""

from typing import Any

from valuetree.config.settings import TableFormat
from valuetree.runtime.settings import Count, Loading, Output, Width


class RunSettings(Loading, Output, TableFormat):
    """A config's trainings, then its comparison. Run again, it continues."""

    output_dir: str
    """Gets a run directory for each training, and results/."""
    trainings: dict[str, dict[str, Any]] | None = None
    """In a config: each training's name and its changes to the train section; by default one."""
    prompts: str | None = None
    """The folder that fills {prompts} in the config, or else the comparison's prompts."""
    limit: Count | None = None
    """Compare on only this many prompts."""
    samples: Width | None = None
    """Completions a prompt."""
    reward: str | None = None
    """In place of the config's."""
    batch_size: Count | None = None
    """Per device. It changes only speed and memory."""
    seed: int | None = None
    """Fixes the trainings and every sample."""
