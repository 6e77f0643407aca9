"""`valuetree compare`: decode with each row of a config, score the files, and report."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from valuetree.config.settings import ModelSettings
from valuetree.config.sweeps import Comparison, Entry
from valuetree.data.prompts import Prompt
from valuetree.decode.valuing import token_values
from valuetree.metrics.evaluation import Evaluation
from valuetree.metrics.evaluator import Evaluator
from valuetree.metrics.intervals import paired_difference
from valuetree.report.page import write_report
from valuetree.report.table import table_rows
from valuetree.runtime.console import progress, say
from valuetree.runtime.files import write_json
from valuetree.runtime.processes import World
from valuetree.runtime.tracking import Tracker
from valuetree.session import Session
from valuetree.storage.checkpoints import open_checkpoint
from valuetree.storage.generations import FORMAT_VERSION, read_beside, read_generations, write_beside
from valuetree.workflows.decoding import decode_to_file, source_of
from valuetree.workflows.planning import Plan, plan_decoding


def compare(comparison: Comparison, prompts: Sequence[Sequence[Prompt]]) -> list[dict[str, Any]]:
    """`prompts` has each entry's. Returns a summary an entry."""
    settings, entries = comparison.settings, comparison.entries
    world, folder = World(comparison.scoring.device), Path(settings.output_dir)
    with world.writing(folder, folder / ".lock"):
        _decode_all(entries, prompts, world)
        evaluator = Evaluator(world.place(comparison.scoring))
        shards = world.each(lambda: {entry.name: _score(entry, evaluator) for entry in world.shard(entries)})
        scored = {name: evaluation for shard in shards for name, evaluation in shard.items()}
        results = [_summary(entry, scored, comparison) for entry in entries]
        world.on_main(lambda: _publish(comparison, results))
    return results


def _decode_all(entries: Sequence[Entry], prompts: Sequence[Sequence[Prompt]], world: World) -> None:
    sources = [source_of(entry.decode, world) for entry in entries]
    say(f"decoding on {sources[0].device} in {' and '.join(dict.fromkeys(source.dtype for source in sources))}")
    sessions, last_use = _open_adapter_runs(sources), {source: number for number, source in enumerate(sources, 1)}
    for number, (entry, inputs, source) in enumerate(zip(entries, prompts, sources, strict=True), 1):
        sessions[source] = sessions.get(source) or Session(source)
        plan = plan_decoding(sessions[source], inputs, entry.method, entry.decode)
        decode_to_file(entry.decode, plan, world, f"[{number}/{len(entries)}] {entry.name}")
        if plan.session.has_critic and not world.on_main(partial(_has_values, entry.path, plan)):
            _note_values(entry.path, plan, world)
        del plan
        if sources[number : number + 1] != [source]:  # Only opened runs stay in memory between their rows.
            sessions[source].release()
            if last_use[source] == number or not source.checkpoint:
                del sessions[source]


def _open_adapter_runs(sources: Sequence[ModelSettings]) -> dict[ModelSettings, Session]:
    """Adapters are small, so all are read at once. All rows then share a checkpoint, even of a run in training."""
    sessions, bases = {}, dict[Any, Any]()
    for source in dict.fromkeys(sources):
        if source.checkpoint and (open_checkpoint(source.checkpoint).path / "critic/adapter_config.json").exists():
            sessions[source] = Session(source, bases)
            sessions[source].read_checkpoints()
    return sessions


def _critic_key(plan: Plan) -> str:
    return f"{plan.session.backend('critic')[1]} {plan.generation.mix}"


def _has_values(path: Path, plan: Plan) -> bool:
    return read_beside(path, "values").get("critic") == _critic_key(plan)


def _note_values(path: Path, plan: Plan, world: World) -> None:
    """The critic's value after every token, for the report. Done apart from decoding, so that it costs no method."""
    session = plan.session
    critic = plan.driver.models.critic or session.backend("critic")[0]

    def work() -> list[tuple[int, dict[str, Any]]]:
        rows, noted = world.shard(list(enumerate(read_generations(path).rows))), []
        texts = [(plan.tasks[row.group].ids, row.token_ids or []) for _, row in rows]
        with progress("valuing tokens", len(rows)) as advance:
            for (number, row), text, values in zip(rows, texts, token_values(critic, texts), strict=True):
                pieces = session.tokenization.pieces(*text, row.completion)
                noted.append((number, {"pieces": pieces, "values": [round(value, 3) for value in values]}))
                advance()
        return noted

    noted = dict(each for shard in world.each(work) for each in shard)
    scale: dict[str, Any] | None = None
    if session.critic_checkpoint:
        manifest = session.critic_checkpoint.manifest
        scale = {"mean": manifest.reward_mean, "std": manifest.reward_std, "reward": manifest.reward}
        scale |= {"parts": [part.model_dump() for part in manifest.reward_parts], "mix": plan.generation.mix}
    world.on_main(
        lambda: write_beside(
            path, "values", {"critic": _critic_key(plan), "scale": scale, "rows": [noted[n] for n in sorted(noted)]}
        )
    )


def _score(entry: Entry, evaluator: Evaluator) -> Evaluation:
    """Each model's scores are saved as soon as they exist, so that a second run picks up from there."""
    say(f"scoring {entry.name}")
    stored = read_beside(entry.path, "scores").get("measures", {})
    save = partial(write_beside, entry.path, "scores", {"measures": stored})
    result = evaluator.evaluate(read_generations(entry.path), entry.decode.reward, entry.judge, stored, save)
    write_beside(entry.path, "scores", {"measures": stored, "goals": result.samples.get("goal_rate")})
    return result


def _summary(entry: Entry, scored: dict[str, Evaluation], comparison: Comparison) -> dict[str, Any]:
    own = scored[entry.name]
    summary = {"name": entry.name, "series": entry.series, "swept": entry.swept, **own.summary}
    summary["file"] = entry.path.relative_to(comparison.settings.output_dir).as_posix()
    if entry.baseline and entry.baseline != entry.name:
        other = scored[entry.baseline]
        summary["versus"] = {"baseline": entry.baseline}
        for metric in ("goal_rate", "judge_rate", "reward", "coherence"):
            if metric in own.samples and metric in other.samples:
                sides = own.samples[metric], own.groups, other.samples[metric], other.groups
                summary["versus"][metric] = paired_difference(*sides, comparison.scoring.seed)
    return summary


def _publish(comparison: Comparison, results: list[dict[str, Any]]) -> None:
    folder = Path(comparison.settings.output_dir)
    write_json(folder / "results.json", {"format_version": FORMAT_VERSION, "results": results})
    report = write_report(folder)
    samples = [
        {"method": entry.name, "prompt": row.prompt.text, "completion": row.completion}
        for entry in comparison.entries
        for row in read_generations(entry.path, limit=16).rows
    ]
    tracker = Tracker(folder, comparison.settings.wandb_project, "compare", comparison.scoring.model_dump())
    tracker.log({}, results=table_rows(results), samples=samples)
    tracker.log_page("report", report)
    tracker.close()
    say(f"wrote {report}")
