"""Charts of the table's rows: what each result cost, and how it changes along a sweep."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from plotly.colors import qualitative

from valuetree.report.columns import Result, grouped, has, headline_of, interval_of
from valuetree.report.figures import Chart, Colours, Panel, Trace, as_text, axis, chart

_METHOD_COLOURS = [*qualitative.D3, *qualitative.Dark24]
_COSTS = {
    "seconds": axis("seconds", type="log", minorloglabels="complete"),
    "perplexity_median": axis("median perplexity"),
    "stock_phrases": axis("stock phrases"),
}
_HOW_TO_READ_KL = (
    "Higher and further left is better: KL measures how far a method moved the text from the "
    "untrained model. Bars are 95% intervals."
)
_BOUNDS = " A triangle marks an upper bound, so that row's true KL may lie further left."
_CANDIDATES = " The rows' KL is over different numbers of candidates, so compare it only roughly."
_MOST_LABELS = 12


def colours_of(results: Sequence[Result]) -> dict[str, str]:
    """By the name of each row and of each series. A sweep's rows share their series' colour."""
    series = dict(zip(grouped(results, "series"), cycle(_METHOD_COLOURS), strict=False))
    return series | {result["name"]: series[result["series"]] for result in results}


def _curves(results: Sequence[Result], x: str, y: str) -> list[Trace]:
    """A curve for each series, through its rows that have both figures, with their intervals."""
    known = [each for each in results if each.get(x) is not None and each.get(y) is not None]
    curves = []
    for name, rows in grouped(known, "series").items():
        curve: Trace = {
            "name": name,
            "x": [row[x] for row in rows],
            "y": [row[y] for row in rows],
            "error_y": _error_bars(rows, y),
            "hovertext": [row["name"] for row in rows],
            "mode": "lines+markers",
            "marker": {"size": 10},
        }
        if x == "kl":  # A bound is a triangle that points to where the true figure lies.
            symbols = ["triangle-left" if row.get("kl_is_bound") else "circle" for row in rows]
            curve["marker"]["symbol"] = symbols
            curve["error_x"] = _error_bars(rows, x)
        curves.append(curve)
    return curves


def _error_bars(rows: Sequence[Result], metric: str) -> dict[str, Any]:
    values = np.array([row[metric] for row in rows])
    low, high = np.array([interval_of(row, metric) or [row[metric]] * 2 for row in rows]).T
    return {
        "array": (high - values).tolist(),
        "arrayminus": (values - low).tolist(),
        "thickness": 1,
    }


def trade_offs(results: Sequence[Result], colours: Colours) -> list[Panel]:
    """The headline metric against KL and then the other costs. A sweep's points are joined."""
    metric, words = headline_of(results)
    y = axis(f"{words}, %" if metric == "goal_rate" else words)
    against = f"{words[:1].upper()}{words[1:]} against"
    charts = []
    for cost, x in _COSTS.items():
        if curves := _curves(results, cost, metric):
            title = f"{against} {x['title']['text']}"
            charts.append(chart(title, curves, 340, colours, xaxis=x, yaxis=y))
    curves = _curves(results, "kl", metric)
    if not curves:
        return [Panel(charts)]
    # plots.js names each curve at its last point, in place of a legend.
    legend = {"meta": "labelled", "showlegend": False} if len(curves) <= _MOST_LABELS else {}
    x = axis("KL, nats a completion")
    first = chart(f"{against} KL", curves, 400, colours, xaxis=x, yaxis=y, **legend)
    return [Panel([first], _kl_note(results), "large"), Panel(charts)]


def _kl_note(results: Sequence[Result]) -> str:
    measured = [result for result in results if result.get("kl") is not None]
    note = _HOW_TO_READ_KL
    if any(result.get("kl_is_bound") for result in measured):
        note += _BOUNDS
    if len(grouped(measured, "kl_candidates")) > 1:
        note += _CANDIDATES
    return note


def sweeps(results: Sequence[Result], colours: Colours) -> list[Chart]:
    """Each metric against each row's last swept setting."""
    swept = []
    for result in (each for each in results if each.get("swept")):
        *_, (setting, value) = result["swept"].items()
        tick = value if type(value) in (int, float) else as_text(str(value).rpartition("/")[2])
        swept.append({**result, "setting": setting, "tick": tick})
    charts = []
    for setting, rows in grouped(swept, "setting").items():
        no_classes = has(rows, "reward") and not has(rows, "goal_rate")
        for metric in ["reward"] if no_classes else ["goal_rate", "div", "mauve", "coherence"]:
            if curves := _curves(rows, "tick", metric):
                axes = {"xaxis": axis(setting), "yaxis": axis(metric)}
                charts.append(chart(f"{metric} by {setting}", curves, 260, colours, **axes))
    return charts
