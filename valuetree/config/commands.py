"""The settings of `tune`, `evaluate`, `run` and `prompts`."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from valuetree.config.settings import ModelSettings, TableFormat
from valuetree.metrics.settings import Scoring
from valuetree.runtime.settings import (
    Count,
    Fraction,
    Loading,
    Output,
    Pattern,
    Positive,
    PromptSelection,
    Runtime,
    Settings,
    Width,
)
from valuetree.storage.generations import GenerationColumns


class TuneSettings(Settings):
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
            raise ValueError("there is nothing to steer with: give --proxy or --critic")
        return self


class EvaluateSettings(Settings):
    """Score generation files, ours or other tools'. A row needs a prompt and a completion."""

    scoring: Scoring
    columns: GenerationColumns
    table: TableFormat
    limit: Count | None = None
    """Score only this many prompts of each file."""
    as_json: bool = Field(False, alias="json")
    """Print a list with an object for each file, in place of the table."""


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


class PromptsSettings(Runtime, PromptSelection):
    """Build half-sentence prompts from a corpus or a model's samples, sorted by sentiment."""

    output_dir: str
    """Gets train/ and test/, each with negative.jsonl, neutral.jsonl and positive.jsonl."""
    corpus: str | None = None
    """A file or data set of English texts."""
    model: str | None = None
    """The language model that writes the continuations, and the texts if there is no corpus."""
    texts: Width = 1000
    """How many texts the model writes."""
    reward: str = "sentiment:positive"
    """The classifier, with its positive label."""
    continuations: Annotated[int, Field(ge=0, le=1000)] = 0
    """Sort by the positive share of this many continuations (DExperts: 25). Hours on a CPU."""
    margin: Annotated[float, Field(ge=0, lt=0.5)] = 0.03
    """Scores this close to 0 are negative, this close to 1 positive, and the rest neutral."""
    test_fraction: Fraction = 0.2
    """The share held out."""
    exclude: Pattern | None = None
    """Drop prompts that match this regular expression, in any case."""
    seed: int = 0
    """Fixes the samples and the split."""
    overwrite: bool = False
    """Replace earlier results instead of refusing."""

    @model_validator(mode="after")
    def _has_text(self) -> Self:
        if self.model is None and (self.corpus is None or self.continuations):
            if self.corpus:
                raise ValueError("--continuations needs --model")
            raise ValueError("give --corpus FILE or --model ID")
        return self
