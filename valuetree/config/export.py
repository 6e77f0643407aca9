"""The settings of `valuetree export`."""



from valuetree.runtime.settings import (
    Runtime,
)


class ExportSettings(Runtime):
    """Write a folder that stands alone: policy, critic, scale, tokenizer and a model card."""

    checkpoint: str
    """A run directory, or one of its checkpoints, such as RUN/best."""
    output_dir: str
    """The folder to write. --checkpoint opens it."""
    merge: bool = False
    """Merge the adapters into whole models, which transformers loads without peft."""
    push_to_hub: str | None = None
    """Upload the folder to this repository too."""
    public: bool = False
    """Make a new repository public."""
    overwrite: bool = False
    """Replace an earlier export instead of refusing."""
