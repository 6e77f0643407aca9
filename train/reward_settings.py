"""The settings of `valuetree fit-reward`."""

from typing import Annotated

from pydantic import Field

from valuetree.data.judgements import JudgementSelection
from valuetree.runtime.settings import Count, Positive, Runtime, Settings

ROWS_PER_UPDATE = 8


class RewardSettings(Settings):
    """Train a reward model on preference pairs or labelled texts."""

    data: str
    """A file or hf:NAME data set, whose rows have chosen and rejected, or a text and a label."""
    model: str
    """The encoder or language model to start from, such as distilbert/distilbert-base-uncased."""
    output_dir: str
    """A new folder for the reward model. Use it afterwards as --reward model:DIR."""
    label: list[str] | None = None
    """The labels that should score high; by default 1, true or yes."""
    epochs: Count | None = None
    """Passes over the training rows; by default 1, or up to 4 if there are fewer than 640."""
    learning_rate: Positive = 5e-5
    """The peak, from which it falls linearly to 0."""
    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share held out."""
    batch_size: Count = ROWS_PER_UPDATE
    """At most this many rows in one forward pass. It changes only speed and memory."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Fixes the split, the new head's weights and the order of the rows."""

    selection: JudgementSelection = JudgementSelection()
    runtime: Runtime = Runtime()
