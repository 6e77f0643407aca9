"""One self-contained HTML page from the results, generations and runs under a folder."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from valuetree.errors import ValuetreeError
from valuetree.report import charts, overview, sources
from valuetree.report.columns import Result, table_cells
from valuetree.report.table import latex_table, markdown_table, spreadsheet, table_notes, table_rows
from valuetree.runtime.files import write_atomically

_SCRIPTS = ("elements", "table", "explorer", "completions", "page")
_MARK = b'<meta name="generator" content="valuetree">'


def write_report(folder: Path) -> Path:
    """Write `report.html` in the folder and return its path. It replaces only a report."""
    if not folder.is_dir():
        raise ValuetreeError(f"{folder} is not a folder")
    page = folder / "report.html"
    if page.exists() and _MARK not in page.read_bytes()[:1000]:
        raise ValuetreeError(f"{page} exists and is not a report of ours: move it away")
    rows = sources.rows_under(folder)
    with_texts = [row for row in rows if row.path.exists()]
    logs = sources.training_logs(folder, with_texts)
    if not rows and not logs:
        raise ValuetreeError(f"{folder} holds no results, generations or training run")
    summaries = [row.summary for row in rows]
    colours = charts.colours_of(summaries)
    sections = {
        "Trade-offs": charts.trade_offs(summaries, colours),
        "Sweeps": charts.sweeps(summaries, colours),
        "Training": charts.training_curves(logs),
        "The critic's calibration": charts.calibration(sources.predictions(with_texts), colours),
    }
    names = [row.summary["name"] for row in with_texts]
    metas = [row.generations.meta for row in with_texts]
    data = {
        "sections": {title: made for title, made in sections.items() if made},
        "methods": [{"name": name, "colour": colours[name]} for name in names],
        "copies": _copies(summaries),
        "prompts": sources.samples_by_prompt(with_texts),
    }
    described = zip(names, metas, strict=True)
    content = {
        "title": _title(folder),
        "facts": overview.facts(summaries, metas),
        "verdicts": overview.verdicts(summaries),
        "rows": table_cells(summaries),
        "notes": table_notes(summaries),
        "colours": [colours[each["name"]] for each in summaries],
        "settings": [(name, overview.method_settings(meta)) for name, meta in described if meta],
    }
    write_atomically(page, [_render(content, data)])
    return page


def _title(folder: Path) -> str:
    folder = folder.resolve()
    return folder.parent.name if folder.name == "results" else folder.name


def _asset(name: str) -> str:
    return (Path(__file__).parent / name).read_text("utf-8")


def _render(content: dict[str, Any], data: dict[str, Any]) -> str:
    """`content` fills the template, and `data` is for the page's scripts."""
    template = jinja2.Environment(autoescape=True).from_string(_asset("page.html"))
    # With no < in it, no text can close the script element.
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return template.render(
        content,
        data=embedded,
        style=_asset("page.css"),
        script="\n".join(_asset(f"scripts/{name}.js") for name in _SCRIPTS),
        plotly=get_plotlyjs(),
    )


def _copies(summaries: Sequence[Result]) -> dict[str, Any]:
    """The table in each form that it is copied as: its lines, and how many precede the rows."""
    if not summaries:
        return {}
    rows = table_rows(summaries)
    forms = {
        "sheet": (spreadsheet(summaries, "\t"), 1),
        "markdown": (markdown_table(rows), 2),
        "latex": (latex_table(rows), 4),
    }
    return {form: {"lines": text.split("\n"), "head": head} for form, (text, head) in forms.items()}
