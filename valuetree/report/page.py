"""One self-contained HTML page from the results, generations and runs under a folder."""

import json
import os
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from valuetree.errors import ValuetreeError
from valuetree.report import charts, overview
from valuetree.report.explain import with_chances
from valuetree.report.table import latex_table, markdown_table, spreadsheet, table_cells, table_notes, table_rows
from valuetree.rewards.reward import without_folders
from valuetree.rewards.weighted_sum import Scale
from valuetree.runtime.files import appended_lines, check_format, read_json, write_atomically
from valuetree.storage.checkpoints import PartScale
from valuetree.storage.generations import FORMAT_VERSION, GenerationFile, costs, read_beside, read_generations

_SCRIPTS = ("elements", "table", "explorer", "completions", "page")
_MARK = '<meta name="generator" content="valuetree">'


def write_report(folder: Path) -> Path:
    if not folder.is_dir():
        raise ValuetreeError(f"{folder} is not a folder")
    page = folder / "report.html"
    if page.exists() and _MARK.encode() not in page.read_bytes()[:1000]:
        raise ValuetreeError(f"{page} exists and is not a report of ours: move it away")
    results = _results(folder)
    generations = {path: read_generations(path) for path in results if path.exists()}
    runs = _runs(folder, [each.meta.get("run") for each in generations.values()])
    if not results and not runs:
        raise ValuetreeError(f"{folder} holds no results, generations or training run")
    values = {path: read_beside(path, "values") for path in generations}
    summaries = list(results.values())
    colours = charts.colours_of(summaries)
    sections = {
        "Trade-offs": charts.trade_offs(summaries, colours),
        "Sweeps": charts.sweeps(summaries, colours),
        "Training": charts.training_curves(runs),
        "The critic's calibration": charts.calibration(_calibration(results, generations, values), colours),
    }
    data = {
        "sections": {title: made for title, made in sections.items() if made},
        "methods": [{"name": results[path]["name"], "colour": colours[results[path]["name"]]} for path in generations],
        "copies": _copies(summaries),
        "prompts": _prompts(generations, values),
    }
    html, style = (Path(__file__).with_suffix(suffix).read_text("utf-8") for suffix in (".html", ".css"))
    script = "\n".join((Path(__file__).parent / f"scripts/{name}.js").read_text("utf-8") for name in _SCRIPTS)
    template = jinja2.Environment(autoescape=True).from_string(html)
    title = folder.resolve().parent.name if folder.resolve().name == "results" else folder.resolve().name
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")  # No text can close the script element.
    metas = {path: generations[path].meta if path in generations else {} for path in results}
    content = {
        "facts": overview.facts(summaries, list(metas.values())),
        "verdicts": overview.verdicts(summaries),
        "rows": table_cells(summaries),
        "notes": table_notes(summaries),
        "colours": [colours[each["name"]] for each in summaries],
        "settings": [(results[path]["name"], overview.method_settings(meta)) for path, meta in metas.items() if meta],
    }
    html = template.render(content, title=title, data=embedded, style=style, script=script, plotly=get_plotlyjs())
    write_atomically(page, [html])
    return page


def _copies(summaries: list[dict[str, Any]]) -> dict[str, Any]:
    """The table in each form that it is copied as: its lines, and how many of them come before the rows."""
    if not summaries:
        return {}
    rows = table_rows(summaries)
    forms = {
        "sheet": (spreadsheet(summaries, "\t"), 1),
        "markdown": (markdown_table(rows), 2),
        "latex": (latex_table(rows), 4),
    }
    return {form: {"lines": text.split("\n"), "head": head} for form, (text, head) in forms.items()}


def _visible(folder: Path, pattern: str) -> list[Path]:
    found = (path.relative_to(folder) for depth in range(4) for path in sorted(folder.glob("*/" * depth + pattern)))
    return [folder / path for path in found if not any(part[0] == "." or part == "wandb" for part in path.parts)]


def _results(folder: Path) -> dict[Path, dict[str, Any]]:
    """Summaries by generations file. A file that `decode` wrote, and nothing scored, has only its cost."""
    results = {}
    tables = _visible(folder, "results.json")
    for table in tables:
        stored = read_json(table)
        check_format(stored, FORMAT_VERSION, table)
        prefix = f"{table.parent.name}: " if len(tables) > 1 else ""
        for result in stored["results"]:
            results[table.parent / result["file"]] = result | {key: prefix + result[key] for key in ("name", "series")}
    for meta in _visible(folder, "*.meta.json"):
        path = meta.with_name(meta.name.removesuffix(".meta.json"))
        if path.exists() and path.parent.parent / "results.json" not in tables:
            read = read_generations(path)
            name = path.relative_to(folder).with_suffix("").as_posix()
            results[path] = {"name": name, "prompts": read.rows[-1].group + 1, **costs(read.meta)}
    return results


def _runs(folder: Path, used: list[str | None]) -> dict[str, list[dict[str, Any]]]:
    """The training logs under the folder, and under the runs that its generations came from."""
    places = [folder, *(Path(run) for run in dict.fromkeys(used) if run)]
    logs = list(dict.fromkeys(path.resolve().parent for place in places for path in _visible(place, "metrics.jsonl")))
    above = Path(os.path.commonpath([run.parent for run in logs])) if logs else folder
    runs = {run.relative_to(above).as_posix(): list(appended_lines(run / "metrics.jsonl")) for run in logs}
    return {name: rows for name, rows in runs.items() if rows and all("step" in row for row in rows)}


def _normalised_rewards(path: Path, stored: dict[str, Any]) -> list[float] | None:
    """On the critic's scale. A file that was scored by some other reward says nothing of its calibration."""
    scored = read_beside(path, "scores").get("measures", {}).get("reward")
    if not scored or len({without_folders(each["reward"]) for each in (scored, stored) if "reward" in each}) > 1:
        return None
    parts = stored.get("parts") or [
        {"name": "", "weight": 1, "mean": stored.get("mean", 0), "std": stored.get("std", 1)}
    ]
    scale, rows = Scale([PartScale(**part) for part in parts]), scored.get("parts")
    if rows is None:
        rows = [[value and value / parts[0]["weight"]] for value in scored["values"]]
    return [scale.total(row, stored.get("mix")) for row in rows] if len(rows[0]) == len(parts) else None


def _calibration(
    results: dict[Path, Any], generations: dict[Path, GenerationFile], values: dict[Path, Any]
) -> dict[str, Any]:
    def distance_from_rollouts(path: Path) -> tuple[bool, bool, float]:
        settings = generations[path].meta.get("settings", {})
        return settings.get("method") != "sample", bool(settings.get("untrained")), -settings.get("top_p", 0)

    methods = {}
    for path in sorted(generations, key=distance_from_rollouts):
        normalised = _normalised_rewards(path, values[path]["scale"] or {}) if values[path] else None
        if normalised:
            methods[results[path]["name"]] = [row["values"] for row in values[path]["rows"]], normalised
    return methods


def _prompts(generations: dict[Path, GenerationFile], values: dict[Path, Any]) -> list[dict[str, Any]]:
    """Each prompt with every method's samples of it."""
    prompts: dict[str, list[dict[str, Any]]] = {}
    for method, (path, read) in enumerate(generations.items()):
        trees, scores = read_beside(path, "trees").get("trees", {}), read_beside(path, "scores")
        scored = scores.get("measures", {}).get("reward", {})
        rewards, goals = scored.get("values"), scores.get("goals") or scored.get("goals")
        for number, row in enumerate(read.rows):
            sample: dict[str, Any] = {"method": method, "pieces": [row.completion]}
            if own := trees.pop(str(row.group), None):  # The prompt's first sample.
                own = with_chances(own, read.meta["settings"])
                chosen = [
                    next(child for child in tree["children"] if child["token"] == token)
                    for tree, token in zip(own, row.token_ids or [], strict=True)
                ]
                sample |= {"trees": own, "tokens": row.token_ids, "pieces": [child["text"] for child in chosen]}
                sample["values"] = [own[0]["value"], *(child["value"] for child in chosen)]
            if values[path]:
                sample |= values[path]["rows"][number]
            if rewards and rewards[number] is not None:
                sample["reward"] = round(rewards[number], 3)
            if goals:
                sample["met"] = bool(goals[number])
            prompts.setdefault(row.prompt.text, []).append(sample)
    return [{"text": text, "samples": samples} for text, samples in prompts.items()]
