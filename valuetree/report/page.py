"""One self-contained HTML page from the results, generations and runs under a folder."""

import json
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from valuetree.errors import ValuetreeError
from valuetree.report import charts, overview, sources
from valuetree.report.calibration import calibration_panels
from valuetree.report.columns import table_cells
from valuetree.report.figures import Panel
from valuetree.report.table import table_notes, written_forms
from valuetree.report.training import training_panels
from valuetree.runtime.files import refuse_foreign, write_atomically


def write_report(folder: Path) -> Path:
    """Write `report.html` in the folder and return its path. It replaces only a report."""
    if not folder.is_dir():
        raise ValuetreeError(f"{folder} is not a folder")
    page = folder / "report.html"
    refuse_foreign(page, b'<meta name="generator" content="valuetree">', "report")
    rows = sources.rows_under(folder)
    with_texts = [row for row in rows if row.path.exists()]
    logs = sources.training_logs(folder, with_texts)
    if not rows and not logs:
        raise ValuetreeError(f"{folder} holds no results, generations or training run")
    summaries = [row.summary for row in rows]
    colours = charts.colours_of(summaries)
    sections = {
        "Trade-offs": charts.trade_offs(summaries, colours),
        "Sweeps": [Panel(charts.sweeps(summaries, colours))],
        "Training": training_panels(logs),
        "The critic's calibration": calibration_panels(sources.predictions(with_texts), colours),
    }
    names = [row.summary["name"] for row in with_texts]
    metas = [row.generations.meta for row in with_texts]
    data = {
        "sections": _with_charts(sections),
        "methods": [{"name": name, "colour": colours[name]} for name in names],
        "copies": written_forms(summaries) if summaries else {},
        "prompts": sources.samples_by_prompt(with_texts),
    }
    described = zip(names, metas, strict=True)
    content = {
        "title": _title(folder),
        "task": with_texts and overview.task_sentence(summaries, with_texts[0].generations),
        "facts": overview.facts(summaries, metas),
        "verdicts": overview.verdicts(summaries),
        "rows": table_cells(summaries),
        "notes": table_notes(summaries),
        "colours": [colours[each["name"]] for each in summaries],
        "settings": [(name, overview.method_settings(meta)) for name, meta in described if meta],
    }
    write_atomically(page, [_render(content, data)])
    return page


def _with_charts(sections: dict[str, list[Panel]]) -> dict[str, list[dict[str, Any]]]:
    filled = {
        title: [panel._asdict() for panel in panels if panel.charts]
        for title, panels in sections.items()
    }
    return {title: panels for title, panels in filled.items() if panels}


def _title(folder: Path) -> str:
    folder = folder.resolve()
    return folder.parent.name if folder.name == "results" else folder.name


def _render(content: dict[str, Any], data: dict[str, Any]) -> str:
    """`content` fills the template, and `data` is for the page's scripts."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("page.html")
    # With no < in it, no text can close the script element. JSON has no NaN or infinity.
    finite = json.loads(json.dumps(data), parse_constant=lambda _: None)
    embedded = json.dumps(finite, separators=(",", ":")).replace("<", "\\u003c")
    return template.render(content, data=embedded, plotly=get_plotlyjs())
