"""An export's model card. card.md has its text, and programs that must run as they stand."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2

from valuetree.errors import ValuetreeError
from valuetree.report.columns import Result
from valuetree.report.table import markdown_table, table_notes, table_rows
from valuetree.runtime.files import appended_lines, stored_config, without_local_folders
from valuetree.storage.checkpoints import Checkpoint
from valuetree.storage.generations import read_beside, read_results

_SETTINGS = (
    *("steps", "critic_steps", "episodes_per_step", "samples_per_prompt", "max_new_tokens"),
    *("ban_eos", "stop", "chat", "system", "learning_rate", "critic_learning_rate"),
    *("lr_schedule", "kl_coef", "lora", "lora_r", "dtype", "seed"),
)
_LOGGED = ("reward", "goal_rate", "kl", "explained_variance")


def model_card(checkpoint: Checkpoint, export: Checkpoint, **use: Any) -> str:
    """The card of a checkpoint's export, which names no local folder. card.md lists `use`."""
    manifest = export.manifest
    stored = stored_config(checkpoint.run) or manifest.model_dump() | manifest.turn.model_dump()
    known = [key for key in _SETTINGS if stored.get(key) is not None]
    parts = [
        {
            "part": part.name,
            "weight": f"{part.weight:g}",
            "mean": f"{part.mean:.3g}",
            "deviation": f"{part.std:.3g}",
        }
        for part in manifest.critic.parts
    ]
    results = _compared(checkpoint)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"repr": repr, "quote": shlex.quote, "table": markdown_table}
    return templates.get_template("card.md").render(
        use,
        manifest=manifest,
        is_trained=checkpoint.stored_policy is not None,
        parts=parts,
        settings=[{"setting": key, "value": str(stored[key])} for key in known],
        logged=_logged(checkpoint),
        results=table_rows(results),
        notes=[{"notes": note} for note in table_notes(results)],
    )


def _logged(checkpoint: Checkpoint) -> dict[str, str]:
    """The log's figures at this step."""
    keys = [prefix + key for prefix in ("", "eval/") for key in _LOGGED]
    for row in appended_lines(checkpoint.run / "metrics.jsonl"):
        if row.get("step") == checkpoint.manifest.step:
            return {key: f"{row[key]:.2f}" for key in keys if row.get(key) is not None}
    return {}


def _compared(checkpoint: Checkpoint) -> list[Result]:
    """The rows of a comparison that was made with this checkpoint, if there is one."""
    for folder in (checkpoint.run / "results", checkpoint.run.parent / "results"):
        with suppress(ValuetreeError, KeyError):
            results = read_results(folder / "results.json")
            metas = [read_beside(folder / result["file"], "meta") for result in results]
            if str(checkpoint.path.resolve()) in [meta.get("checkpoint") for meta in metas]:
                return without_local_folders(results)
    return []
