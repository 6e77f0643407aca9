"""The settings of `valuetree prompts`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from valuetree.runtime.settings import (
    Fraction,
    Pattern,
    PromptSelection,
    Runtime,
    Width,
)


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
