"""The settings of `valuetree evaluate`."""

from pydantic import Field

from valuetree.config.settings import TableFormat
from valuetree.metrics.settings import Scoring
from valuetree.runtime.settings import Composed, Count
from valuetree.storage.generations import GenerationColumns


class EvaluateSettings(Composed):
    """Score generation files, ours or other tools'. A row needs a prompt and a completion."""

    scoring: Scoring
    columns: GenerationColumns
    table: TableFormat
    limit: Count | None = None
    """Score only this many prompts of each file."""
    as_json: bool = Field(False, alias="json")
    """Print a list with an object for each file, in place of the table."""
