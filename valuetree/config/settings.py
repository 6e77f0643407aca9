"""The settings of the commands that decode, evaluate and build prompts. Nothing here imports torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from valuetree.decode.methods.base import Method
from valuetree.decode.methods.registry import build_method, method_class, method_keys
from valuetree.errors import ValuetreeError
from valuetree.metrics.settings import Scoring
from valuetree.runtime.settings import (
    ChatSettings,
    Count,
    Loading,
    NonNegative,
    Output,
    Positive,
    PromptSelection,
    Settings,
    Tokens,
    Width,
)
from valuetree.storage.checkpoints import is_run


class ModelSettings(Loading):
    """Which models decode."""

    checkpoint: str | None = None
    """A run directory, or one of its checkpoints."""
    model: str | None = None
    """A causal language model, in place of a checkpoint: a hub name, a folder, or a LoRA adapter."""
    critic: str | None = None
    """A one-label sequence classifier or value model; another run; or a run inside the checkpoint's, such as refit."""
    reward: str | None = None
    """sentiment:positive, classifier:MODEL:LABEL, model:MODEL, FILE.py:FUNCTION, or a sum such as 'A - 0.5*B'."""
    untrained: bool = False
    """Decode with the model that the checkpoint's training started from."""

    @model_validator(mode="after")
    def _revision_of_a_hub_model(self) -> Self:
        if self.revision and self.model and (Path(self.model).exists() or "@" in self.model):
            raise ValueError("--revision is for a --model on the hub that names none itself")
        return self

    @property
    def checkpoint_name(self) -> str | None:
        """A run remembers its model's revision, so beside a checkpoint --revision can only be that of an export."""
        on_hub = self.checkpoint and self.revision and not Path(self.checkpoint).parent.exists()
        return f"{self.checkpoint}@{self.revision}" if on_hub else self.checkpoint

    def run_or_model(self) -> Self:
        """Where one argument takes either, a `model` that names a run is the checkpoint."""
        if self.model and is_run(Path(self.model)):
            return self.model_copy(update={"checkpoint": self.model, "model": None})
        return self


class GenerationSettings(ChatSettings):
    """What to generate, whatever the method."""

    samples: Width = 1
    """Completions a prompt."""
    max_new_tokens: Tokens | None = None
    """The longest completion; by default the checkpoint's trained length, or 20."""
    ban_eos: bool | None = None
    """Never end a completion early; by default as the checkpoint was trained, or false."""
    prompt_tokens: Tokens | None = None
    """Split whole texts: this many tokens are the prompt, and the rest is the reference."""
    seed: int = 0
    """Fixes every sample."""
    batch_size: Count = 256
    """Searches run at once on one device. It changes only speed and memory."""
    kv_budget_gb: Positive | None = None
    """Fewer searches run at once to keep their KV under this; by default 2 on a CPU, half of what is free on a GPU."""
    trees: Annotated[int, Field(ge=0)] = 3
    """Record the search trees of this many prompts' first samples, for the report."""
    mix: tuple[NonNegative, ...] | None = None
    """The critic's weight on each part of its reward, as in 1,0.5,0.5. A part that was subtracted stays so."""

    @field_validator("mix", mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return str(value).split(",") if isinstance(value, str | int | float) else value


class DecodeSettings(ModelSettings, GenerationSettings, PromptSelection, Output):
    """Continue prompts with one method."""

    prompt: str | None = None
    """One prompt."""
    prompts: str | None = None
    """A prompt file, hf:NAME[:CONFIG][@SPLIT] for a data set, or a shipped set such as demo:test/negative."""
    method: str
    """The decoding method."""
    output: str | None = None
    """The JSON Lines file to write, and to resume if it is unfinished. Without it, completions are printed."""
    explain: bool = False
    """Print the search behind each token."""

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if (self.checkpoint is None) == (self.model is None):
            raise ValueError("give either --checkpoint DIR or --model ID")
        if (self.prompt is None) == (self.prompts is None):
            raise ValueError("give either --prompt TEXT or --prompts FILE")
        if self.explain and self.method not in ("mcts", "guided"):
            raise ValueError("--explain shows each token's choice, so it needs --method mcts or guided")
        return self


def parse_decode(values: Mapping[str, Any]) -> tuple[DecodeSettings, Method]:
    """One flat set of keys holds the command's settings and the method's."""
    if values.get("method"):
        refuse_taken_names(method_class(str(values["method"])))
    own = method_keys() - DecodeSettings.model_fields.keys()
    DecodeSettings.refuse_unknown(values, {*DecodeSettings.model_fields, *own})
    settings = DecodeSettings.pick(values)
    return settings, build_method(settings.method, {key: values[key] for key in values if key in own})


def refuse_taken_names(method: type[Method]) -> None:
    taken = {*DecodeSettings.options(), *CompareSettings.options(), *Scoring.options(), "name", "config", "help"}
    for name in sorted(taken & method.model_fields.keys()):
        raise ValuetreeError(f"{method.__name__} has a field {name}, which is one of valuetree's settings: rename it")


class TableFormat(Settings):
    format: Literal["text", "csv", "markdown", "latex"] = "text"
    """How the table is printed."""


class CompareSettings(Output, TableFormat):
    """Decode with each of a config's methods, then evaluate. Run again, it continues."""

    output_dir: str
    """Where generations, results and the report go."""
    methods: list[dict[str, Any]] = Field(min_length=1)
    """In a config: the rows of the table. A list in place of a value gives a row for each."""
    baseline: str | None = None
    """The row that other rows' goal rates are compared with, prompt by prompt."""


