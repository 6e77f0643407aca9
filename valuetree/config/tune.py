"""The settings of `valuetree tune`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from valuetree.config.settings import ModelSettings
from valuetree.metrics.settings import Scoring
from valuetree.runtime.settings import Composed, Positive, PromptSelection


class TuneSettings(Composed):
    """Find the gentlest steering that meets a goal rate or a KL budget, and write its config."""

    models: ModelSettings
    selection: PromptSelection
    prompts: str
    """Prompts like those that you will steer. Without --limit, the first 128 are used."""
    target_rate: Annotated[float, Field(gt=0, le=100)] | None = None
    """The percent of texts that must meet the goal."""
    kl_budget: Positive | None = None
    """The most nats by which a completion may differ from the untrained model's, on average."""
    output: str
    """The config to write, for --config of decode and serve."""
    goal_threshold: float | None = None
    """For a reward with no classes: the goal is that it, or a sum's first part, reaches this."""
    coherence_model: str = Scoring.model_fields["coherence_model"].default
    """The sentence encoder for coherence."""
    overwrite: bool = False
    """Replace an earlier config instead of refusing."""

    @model_validator(mode="after")
    def _has_an_aim(self) -> Self:
        self.models.require_one_policy()
        if self.target_rate is None and self.kl_budget is None:
            raise ValueError("give --target_rate PERCENT, --kl_budget NATS, or both")
        if not (self.models.checkpoint or self.models.proxy or self.models.critic):
            raise ValueError("there is nothing to steer with: give --proxy RUN or --critic RUN")
        return self
