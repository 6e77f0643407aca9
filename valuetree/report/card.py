"""An export's model card."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from valuetree.errors import ValuetreeError
from valuetree.report.table import markdown_table, table_notes, table_rows
from valuetree.runtime.files import appended_lines, read_json
from valuetree.storage.checkpoints import Checkpoint, Manifest
from valuetree.storage.generations import read_beside

_SETTINGS = (
    *("steps", "critic_steps", "episodes_per_step", "samples_per_prompt", "max_new_tokens", "ban_eos", "stop", "chat"),
    *("system", "learning_rate", "critic_learning_rate", "lr_schedule", "kl_coef", "lora", "lora_r", "dtype", "seed"),
)
_USAGE = """```python
import valuetree
from {library} import {loader}

decoder = valuetree.Decoder({name!r})
print(decoder.generate(["YOUR PROMPT"], "mcts"))

policy = {loader}.from_pretrained({name!r})  # The policy alone.
```

```bash
valuetree decode --checkpoint {name} --method mcts --prompt "YOUR PROMPT"
```"""


def model_card(name: str, checkpoint: Checkpoint, manifest: Manifest, has_adapter: bool) -> str:
    """`manifest` is the export's, which names no folder of this machine."""
    on_hub = not manifest.base_model.startswith(".")
    library, loader = ("peft", "AutoPeftModelForCausalLM") if has_adapter else ("transformers", "AutoModelForCausalLM")
    header = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["valuetree", "ppo"]}
    header |= {"base_model": manifest.base_model.partition("@")[0]} if on_hub else {}
    base = f"`{manifest.base_model}`" if on_hub else "the model in `base/`"
    scale = [
        {"part": part.name, "weight": f"{part.weight:g}", "mean": f"{part.mean:.3g}", "deviation": f"{part.std:.3g}"}
        for part in manifest.reward_parts
    ]
    paragraphs = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {Path(name).name}",
        f"A policy and its critic, from step {manifest.step} of a valuetree training that started from {base}. "
        "The critic, in `critic/`, steers the policy while it decodes.",
        "## Reward",
        "The critic predicts the weighted sum of these parts, each less its mean and over its deviation.",
        markdown_table(scale),
        "## Settings",
        markdown_table(_settings(checkpoint)),
        "## Results",
        *_results(checkpoint),
        "## Use",
        _USAGE.format(name=name, library=library, loader=loader),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _settings(checkpoint: Checkpoint) -> list[dict[str, str]]:
    stored: Mapping[str, Any] = checkpoint.manifest.model_dump()
    with suppress(OSError, yaml.YAMLError):
        stored = yaml.safe_load((checkpoint.run / "config.yaml").read_bytes())
    return [{"setting": key, "value": str(stored[key])} for key in _SETTINGS if stored.get(key) is not None]


def _results(checkpoint: Checkpoint) -> Iterator[str]:
    """The log's figures at this step, and the table of a comparison that was made with this checkpoint."""
    rows = [row for row in appended_lines(checkpoint.run / "metrics.jsonl") if row["step"] == checkpoint.manifest.step]
    keys = [prefix + key for prefix in ("", "eval/") for key in ("reward", "goal_rate", "kl", "explained_variance")]
    for row in rows:
        yield "At that step, on its own episodes and, under `eval/`, on held-out prompts:"
        yield markdown_table([{key: f"{row[key]:.2f}" for key in keys if key in row}])
    for folder in (checkpoint.run / "results", checkpoint.run.parent / "results"):
        with suppress(ValuetreeError, KeyError):
            results = read_json(folder / "results.json")["results"]
            used = [read_beside(folder / result["file"], "meta").get("checkpoint") for result in results]
            if str(checkpoint.path.resolve()) in used:
                yield markdown_table(table_rows(results))
                yield markdown_table([{"notes": note} for note in table_notes(results)])
