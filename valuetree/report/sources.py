"""What a report is made from: the results, generations and training logs under a folder."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from valuetree.report.calibration import Predictions, by_position
from valuetree.report.columns import Result
from valuetree.report.explain import as_shown, chosen_child
from valuetree.report.training import LoggedStage, stages_of
from valuetree.rewards.reward import without_folders
from valuetree.rewards.weighted_sum import Scale
from valuetree.runtime.files import appended_lines, stored_config, without_local_folders
from valuetree.storage.generations import (
    GenerationFile,
    costs,
    read_beside,
    read_generations,
    read_results,
)
from valuetree.storage.manifest import PartScale

_DEPTH = 4
_SEARCH_SETTINGS = (
    *("strength", "temperature", "confidence", "top_p", "min_p", "proxy_strength"),
    *("simulations", "c_puct", "prior_temperature"),
)


@dataclass
class ReportRow:
    """One row of the table, and the generations file behind it, which may have been deleted."""

    path: Path
    summary: Result

    @cached_property
    def generations(self) -> GenerationFile:
        """Its texts."""
        return read_generations(self.path)

    @cached_property
    def values(self) -> dict[str, Any]:
        """The critic's values of its texts, if they were stored."""
        return read_beside(self.path, "values")

    @cached_property
    def scores(self) -> dict[str, Any]:
        """What the reward said of its texts, if they were scored."""
        stored = read_beside(self.path, "scores")
        return stored.get("measures", {}).get("reward", {}) | {"goals": stored.get("goals")}


def _visible(folder: Path, pattern: str) -> list[Path]:
    found = []
    for depth in range(_DEPTH):
        for path in sorted(folder.glob("*/" * depth + pattern)):
            parts = path.relative_to(folder).parts
            if not any(part.startswith(".") or part == "wandb" for part in parts):
                found.append(path)
    return found


def rows_under(folder: Path) -> list[ReportRow]:
    """Comparisons' rows, and then the files that `decode` wrote, which have only their cost."""
    summaries = {}
    tables = _visible(folder, "results.json")
    for table in tables:
        prefix = f"{table.parent.name}: " if len(tables) > 1 else ""
        for result in read_results(table):
            names = {key: prefix + result[key] for key in ("name", "series")}
            summaries[table.parent / result["file"]] = without_local_folders(result | names)
    for meta in _visible(folder, "*.meta.json"):
        path = meta.with_name(meta.name.removesuffix(".meta.json"))
        if path.exists() and path.parent.parent / "results.json" not in tables:
            read = read_generations(path)
            name = path.relative_to(folder).with_suffix("").as_posix()
            size = {"prompts": read.rows[-1].group + 1}
            summaries[path] = {"name": name, "series": name, **size, **costs(read.meta)}
    return [ReportRow(path, summary) for path, summary in summaries.items()]


def training_logs(folder: Path, rows: Iterable[ReportRow]) -> dict[str, list[LoggedStage]]:
    """The logs under the folder, and under the runs that its generations came from, by run."""
    used = dict.fromkeys(row.generations.meta.get("run") for row in rows)
    places = [folder, *(Path(run) for run in used if run)]
    paths = [path.resolve() for place in places for path in _visible(place, "metrics.jsonl")]
    if not paths:
        return {}
    above = os.path.commonpath([path.parent.parent for path in paths])
    logs = {}
    for path in dict.fromkeys(paths):
        log = [without_local_folders(step) for step in appended_lines(path)]
        if log and all("step" in step for step in log):
            name = path.parent.relative_to(above).as_posix()
            logs[name] = stages_of(log, bool(stored_config(path.parent).get("proxy_for")))
    return logs


def _normalised_rewards(row: ReportRow) -> list[float] | None:
    """On the critic's scale. Another reward's scores say nothing of the critic's calibration."""
    scores = row.scores
    stored = row.values["scale"] or {}
    rewards = {without_folders(each["reward"]) for each in (scores, stored) if "reward" in each}
    if "values" not in scores or not stored or len(rewards) > 1:
        return None
    parts = [PartScale(**part) for part in stored["parts"]]
    by_part = scores.get("parts")
    if by_part is None:
        by_part = [[value and value / parts[0].weight] for value in scores["values"]]
    if len(by_part[0]) != len(parts):
        return None
    scale = Scale(parts)
    return [scale.total(sample, stored.get("mix")) for sample in by_part]


def predictions(rows: Iterable[ReportRow]) -> dict[str, Predictions]:
    """By the row's name, starting with the row that is most like training's own sampling."""

    def distance_from_rollouts(row: ReportRow) -> tuple[bool, bool, float]:
        settings = row.generations.meta.get("settings", {})
        is_steered = settings.get("method") != "sample"
        return is_steered, bool(settings.get("untrained")), -(settings.get("top_p") or 0)

    found = {}
    for row in sorted(rows, key=distance_from_rollouts):
        rewards = _normalised_rewards(row) if row.values else None
        if rewards:
            values = [sample["values"] for sample in row.values["rows"]]
            found[row.summary["name"]] = by_position(values, rewards)
    return found


def samples_by_prompt(rows: Sequence[ReportRow]) -> list[dict[str, Any]]:
    """Each prompt with every method's samples of it, as the page's scripts read them."""
    prompts: dict[str, list[dict[str, Any]]] = {}
    for method, row in enumerate(rows):
        recorded = read_beside(row.path, "trees").get("trees", {})
        rewards = row.scores.get("values")
        goals = row.scores.get("goals")
        for number, text in enumerate(row.generations.rows):
            sample: dict[str, Any] = {"method": method, "pieces": [text.completion]}
            trees = recorded.pop(str(text.group), None)  # Only a prompt's first sample has them.
            if trees:
                sample |= _search(trees, text.token_ids or [], row.generations.meta["settings"])
            if row.values:
                sample |= row.values["rows"][number]
            if rewards and rewards[number] is not None:
                sample["reward"] = round(rewards[number], 3)
            if goals:
                sample["met"] = bool(goals[number])
            prompts.setdefault(text.prompt.text, []).append(sample)
    return [{"text": text, "samples": samples} for text, samples in prompts.items()]


def _search(
    trees: list[dict[str, Any]], tokens: list[int], settings: dict[str, Any]
) -> dict[str, Any]:
    shown = as_shown(trees, settings)
    chosen = [chosen_child(tree, token) for tree, token in zip(shown, tokens, strict=True)]
    return {
        "trees": shown,
        "settings": {key: settings.get(key) for key in _SEARCH_SETTINGS},
        "tokens": tokens,
        "pieces": [child["text"] for child in chosen],
        "values": [trees[0]["value"], *(child["value"] for child in chosen)],
    }
