"""`valuetree compare`: decode with each row of a config, score the files, and report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from valuetree.commands import Values
from valuetree.commands.decode import check_inputs, decode_to_file, placed_models
from valuetree.config.layers import values_for
from valuetree.config.runs import NONE_PLANNED, NoTokenHeadError, Planned, open_runs
from valuetree.config.settings import ModelSettings
from valuetree.config.sweeps import Comparison, Entry, plan_comparison
from valuetree.data.prompts import Prompt
from valuetree.metrics.intervals import paired_difference
from valuetree.report.table import table_rows
from valuetree.report.terminal import print_results
from valuetree.runtime.console import is_main, progress, say, warn
from valuetree.runtime.files import refuse_foreign, write_json
from valuetree.runtime.settings import show_settings
from valuetree.runtime.tracking import Tracker
from valuetree.storage.generations import read_beside, read_generations, write_beside
from valuetree.storage.upgrade import RESULTS_FORMAT

if TYPE_CHECKING:
    from valuetree.load import Models
    from valuetree.metrics.evaluator import Evaluator
    from valuetree.metrics.scorecard import Scorecard
    from valuetree.plan import Plan
    from valuetree.runtime.processes import World

_PAIRED_METRICS = ("goal_rate", "judge_rate", "reward", "coherence")


def main(config: Values, flags: Values) -> None:
    """Expand the config's rows, check each as `decode` would, and run them."""
    run(checked(plan_comparison(values_for("compare", config), flags)))


def checked(comparison: Comparison, planned: Planned = NONE_PLANNED) -> Comparison:
    """The rows that can run, with their runs opened and their prompts read."""
    folder = Path(comparison.settings.output_dir)
    refuse_foreign(folder / "results.json", b'"format_version"', "table")
    refuse_foreign(folder / "report.html", b'content="valuetree"', "report")
    read: dict[Any, list[Prompt]] = {}
    entries: list[Entry] = []
    for entry in comparison.entries:
        try:
            decoding = entry.decoding.on(open_runs(entry.decode.models, planned))
            decoding, prompts = check_inputs(entry.decode, decoding, read)
            entries.append(replace(entry, decoding=decoding, prompts=prompts))
        except NoTokenHeadError as error:  # A preset's `guided` must not cost an old run its table.
            none_left = not entries and entry is comparison.entries[-1]
            if none_left or any(other.baseline == entry.name for other in comparison.entries):
                raise
            warn(f"the row {entry.name} is left out, since {error}")
    return replace(comparison, entries=entries)


def run(comparison: Comparison) -> None:
    """Decode and score each row, write the report, and print the table."""
    from valuetree.metrics.evaluator import Evaluator
    from valuetree.runtime.processes import World

    entries = comparison.entries
    show_settings(comparison.settings, comparison.scoring)
    say(f"comparing {', '.join(entry.name for entry in entries)}")
    world = World(comparison.scoring.device)
    folder = Path(comparison.settings.output_dir)
    with world.writing(folder, folder / ".lock"):
        _decode_all(entries, world)
        evaluator = Evaluator(world.place(comparison.scoring))
        own = world.shard(entries)
        shards = world.each(lambda: {row.name: _score(row, comparison, evaluator) for row in own})
        scored = {name: evaluation for shard in shards for name, evaluation in shard.items()}
        results = [_summary(entry, scored, comparison) for entry in entries]
        world.on_main(lambda: _publish(comparison, results))
    if is_main():
        examples = [read_generations(entry.path, limit=1).rows[0] for entry in entries]
        print_results(results, comparison.settings.format or "brief", examples)


def _decode_all(entries: Sequence[Entry], world: World) -> None:
    from valuetree.load import Models
    from valuetree.networks import Networks
    from valuetree.plan import plan_decoding

    placed = [placed_models(entry.decode, world) for entry in entries]
    dtypes = " and ".join(dict.fromkeys(models.dtype for models in placed))
    say(f"decoding on {placed[0].device} in {dtypes}")
    opened = _open_adapter_runs(placed)
    number = 0
    for settings, rows in groupby(zip(entries, placed, strict=True), key=lambda row: row[1]):
        if settings not in opened:
            opened[settings] = Models(settings)
        networks = Networks(opened[settings])
        for entry, _ in rows:
            number += 1
            plan = plan_decoding(networks, entry.decoding, entry.prompts)
            decode_to_file(entry.decode, plan, world, f"[{number}/{len(entries)}] {entry.name}")
            if plan.models.runs.has_critic and not plan.models.gives_only_text:
                _note_values(entry.path, plan, world)
        del plan, networks
        if settings not in placed[number:] or not settings.checkpoint:
            del opened[settings]  # Only opened runs stay in memory between their rows.


def _open_adapter_runs(placed: Sequence[ModelSettings]) -> dict[ModelSettings, Models]:
    """Adapters are small, so all are read now. Rows then share a checkpoint, even in training."""
    from valuetree.load import Models

    opened = {}
    bases: dict[Any, Any] = {}
    for settings in dict.fromkeys(placed):
        models = Models(settings, bases)
        run = models.runs.policy
        if run and (run.path / "critic/adapter_config.json").exists():
            models.hold_checkpoints()
            opened[settings] = models
    return opened


def _note_values(path: Path, plan: Plan, world: World) -> None:
    """The critic's value after every token, for the report. It is no part of a method's cost."""
    from valuetree.decode.critics.along_text import token_values

    models = plan.models
    mix = plan.decoding.mix
    key = f"{plan.networks.fingerprint('critic')} {mix}"
    if world.on_main(lambda: read_beside(path, "values").get("critic") == key):
        return

    def work() -> dict[int, dict[str, Any]]:
        rows = world.shard(list(enumerate(read_generations(path).rows)))
        texts = [(plan.tasks[row.group], row.token_ids or []) for _, row in rows]
        found = token_values(plan.networks.own_critic(), mix, texts)
        noted = {}
        with progress("valuing tokens", len(rows)) as advance:
            for (number, row), (task, tokens), values in zip(rows, texts, found, strict=True):
                pieces = models.tokenization.pieces(task.ids, tokens, row.completion)
                noted[number] = {"pieces": pieces, "values": [round(each, 3) for each in values]}
                advance()
        return noted

    noted = {number: row for shard in world.each(work) for number, row in shard.items()}
    scale: dict[str, Any] = {}
    if models.runs.critic:
        manifest = models.runs.critic.manifest
        scale = {"reward": manifest.reward, "mix": mix}
        scale["parts"] = [part.model_dump() for part in manifest.reward_parts]
    content = {"critic": key, "scale": scale, "rows": [noted[number] for number in sorted(noted)]}
    world.on_main(lambda: write_beside(path, "values", content))


def _score(entry: Entry, comparison: Comparison, evaluator: Evaluator) -> Scorecard:
    """Rows on the same prompts have one grader. A row's own reward only guides it."""
    say(f"scoring {entry.name}")
    alike = [each for each in comparison.entries if each.decode.prompts == entry.decode.prompts]
    plainest = next((each for each in alike if not each.decode.models.reward), alike[0])
    reward = comparison.scoring.reward or plainest.decode.models.reward
    grader = read_beside(plainest.path, "meta")
    return evaluator.evaluate(read_generations(entry.path), reward, entry.judge, grader, entry.path)


def _summary(entry: Entry, scored: dict[str, Scorecard], comparison: Comparison) -> dict[str, Any]:
    own = scored[entry.name]
    summary = {"name": entry.name, "series": entry.series, "swept": entry.swept, **own.summary}
    summary["file"] = entry.path.relative_to(comparison.settings.output_dir).as_posix()
    summary["task"] = Path(entry.decode.prompts or "").name
    summary["published"] = entry.published
    if entry.baseline and entry.baseline != entry.name:
        other = scored[entry.baseline]
        summary["versus"] = {"baseline": entry.baseline}
        for metric in _PAIRED_METRICS:
            if metric in own.samples and metric in other.samples:
                sides = own.samples[metric], own.groups, other.samples[metric], other.groups
                summary["versus"][metric] = paired_difference(*sides, comparison.scoring.seed)
    return summary


def _publish(comparison: Comparison, results: list[dict[str, Any]]) -> None:
    from valuetree.report.page import write_report

    folder = Path(comparison.settings.output_dir)
    write_json(folder / "results.json", {"format_version": RESULTS_FORMAT, "results": results})
    report = write_report(folder)
    samples = [
        {"method": entry.name, "prompt": row.prompt.text, "completion": row.completion}
        for entry in comparison.entries
        for row in read_generations(entry.path, limit=16).rows
    ]
    tracker = Tracker(folder, comparison.settings, "compare", comparison.scoring.flat())
    tracker.log({}, report, results=table_rows(results), samples=samples)
    tracker.close()
    say(f"wrote {report}")
