"""An export's model card."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from valuetree.errors import ValuetreeError
from valuetree.report.card_examples import Example
from valuetree.report.table import markdown_table, table_notes, table_rows
from valuetree.runtime.files import appended_lines, without_local_folders
from valuetree.storage.checkpoints import Checkpoint, Manifest
from valuetree.storage.generations import read_beside, read_results

_SETTINGS = (
    *("steps", "critic_steps", "episodes_per_step", "samples_per_prompt", "max_new_tokens"),
    *("ban_eos", "stop", "chat", "system", "learning_rate", "critic_learning_rate"),
    *("lr_schedule", "kl_coef", "lora", "lora_r", "dtype", "seed"),
)
_LOGGED = ("reward", "goal_rate", "kl", "explained_variance")


def model_card(checkpoint: Checkpoint, example: Example) -> str:
    """The card of the export that `example` shows how to use. It names no local folder."""
    manifest = example.export.manifest
    is_trained = checkpoint.stored_policy is not None
    header: dict[str, Any] = {
        "library_name": "peft" if example.adapter == "." else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["valuetree", "ppo"] if is_trained else ["valuetree"],
    }
    if not manifest.base_model.startswith("."):
        header["base_model"] = manifest.base_model.partition("@")[0]
    results = list(_results(checkpoint))
    paragraphs = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {Path(example.name).name}",
        _summary(manifest, is_trained),
        "## Reward",
        *_reward(example.export),
        "## Settings",
        markdown_table(_settings(checkpoint)),
        *(["## Results", *results] if results else []),
        "## Use",
        *example.paragraphs(),
        *([_as_a_proxy(example.name)] if is_trained else []),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _as_a_proxy(name: str) -> str:
    return (
        "It can also steer a larger model that has the same tokenizer: "
        f"`valuetree decode --model MODEL --proxy {name} --method sample --prompt TEXT`."
    )


def _summary(manifest: Manifest, is_trained: bool) -> str:
    start = manifest.reference_model
    start = f"the model in `{start[2:]}/`" if start.startswith("./") else f"`{start}`"
    if is_trained:
        return (
            f"A policy and its critic, from step {manifest.step} of a valuetree training that "
            f"started from {start}. The critic, in `critic/`, steers the policy while it decodes."
        )
    return (
        f"A critic that valuetree fitted to {start} for {manifest.step} step(s). That model was "
        "not trained. The critic, in `critic/`, steers it while it decodes."
    )


def _reward(export: Checkpoint) -> list[str]:
    record = export.critic_record
    text = (
        "The reward is the weighted sum of these parts, each less its mean and over its deviation."
    )
    if record.target == "goal":
        text += " The critic predicts the chance that a text will meet the first part's goal."
    elif record.includes_kl:
        text += " The critic predicts it, less the KL penalty that is still to come."
    else:
        text += " The critic predicts it."
    scale = [
        {
            "part": part.name,
            "weight": f"{part.weight:g}",
            "mean": f"{part.mean:.3g}",
            "deviation": f"{part.std:.3g}",
        }
        for part in record.parts
    ]
    return [text, markdown_table(scale)]


def _settings(checkpoint: Checkpoint) -> list[dict[str, str]]:
    manifest = checkpoint.manifest
    stored: Mapping[str, Any] = manifest.model_dump() | manifest.turn.model_dump()
    if not manifest.exported:
        with suppress(OSError, yaml.YAMLError):
            stored = yaml.safe_load((checkpoint.run / "config.yaml").read_bytes()) or stored
    known = [key for key in _SETTINGS if stored.get(key) is not None]
    return [{"setting": key, "value": str(stored[key])} for key in known]


def _results(checkpoint: Checkpoint) -> Iterator[str]:
    """The log's figures at this step, and the table of a comparison made with this checkpoint."""
    keys = [prefix + key for prefix in ("", "eval/") for key in _LOGGED]
    for row in appended_lines(checkpoint.run / "metrics.jsonl"):
        if row.get("step") == checkpoint.manifest.step:
            yield "At that step, on its own episodes and, under `eval/`, on held-out prompts:"
            figures = {key: f"{row[key]:.2f}" for key in keys if row.get(key) is not None}
            yield markdown_table([figures])
    for folder in (checkpoint.run / "results", checkpoint.run.parent / "results"):
        with suppress(ValuetreeError, KeyError):
            results = read_results(folder / "results.json")
            metas = [read_beside(folder / result["file"], "meta") for result in results]
            if str(checkpoint.path.resolve()) in [meta.get("checkpoint") for meta in metas]:
                results = without_local_folders(results)
                yield markdown_table(table_rows(results))
                yield markdown_table([{"notes": note} for note in table_notes(results)])
