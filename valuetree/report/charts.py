"""Charts of the table's rows: what each result cost, and how it changes along a sweep."""

from collections.abc import Callable, Sequence
from itertools import cycle
from operator import methodcaller
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative

from valuetree.report.columns import AT_MOST, Result, has, interval_of
from valuetree.report.figures import Chart, Colours, Panel, as_text, chart

_METHOD_COLOURS = [*qualitative.D3, *qualitative.Dark24]
_HEADLINES = ("goal_rate", "reward", "mauve", "div")
_COSTS = {
    "seconds": "seconds",
    "perplexity_median": "median perplexity",
    "stock_phrases": "stock phrases",
}
_HOW_TO_READ_KL = (
    "Higher and further left is better: KL measures how far a method moved the text from the "
    "untrained model. Bars are 95% intervals."
)
_BOUNDS = " A triangle marks an upper bound, so that row's true KL may lie further left."
_CANDIDATES = " The rows' KL is over different numbers of candidates, so compare it only roughly."
_MOST_LABELS = 12
_LEADER = {"arrowwidth": 1, "arrowhead": 0, "standoff": 6}


def colours_of(results: Sequence[Result]) -> dict[str, str]:
    """By the name of each row and of each series. A sweep's rows share their series' colour."""
    names = dict.fromkeys(map(_series, results))
    series = dict(zip(names, cycle(_METHOD_COLOURS), strict=False))
    return series | {result["name"]: series[_series(result)] for result in results}


def _series(result: Result) -> str:
    return result.get("series", result["name"])


def _by_series(
    results: Sequence[Result], metric: str, x_of: Callable[[Result], Any]
) -> dict[str, list[Result]]:
    """The rows that have both coordinates."""
    series: dict[str, list[Result]] = {}
    for result in results:
        if result.get(metric) is not None and x_of(result) is not None:
            series.setdefault(_series(result), []).append(result)
    return series


def _error_bars(members: Sequence[Result], metric: str) -> dict[str, Any]:
    values = np.array([each[metric] for each in members])
    low, high = np.array([interval_of(each, metric) or [each[metric]] * 2 for each in members]).T
    return {
        "array": (high - values).tolist(),
        "arrayminus": (values - low).tolist(),
        "thickness": 1,
    }


def _curve(
    name: str, members: Sequence[Result], metric: str, x_of: Callable[[Result], Any]
) -> go.Scatter:
    return go.Scatter(
        name=name,
        x=[x_of(each) for each in members],
        y=[each[metric] for each in members],
        error_y=_error_bars(members, metric),
        hovertext=[as_text(each["name"]) for each in members],
        mode="lines+markers",
        marker_size=9,
    )


def _curves(
    results: Sequence[Result], metric: str, x_of: Callable[[Result], Any]
) -> list[go.Scatter]:
    """A curve for each series that has the metric, with its intervals."""
    series = _by_series(results, metric, x_of)
    return [_curve(name, members, metric, x_of) for name, members in series.items()]


def _kl_curves(results: Sequence[Result], metric: str) -> list[go.Scatter]:
    """A bound is drawn as a triangle that points to where the true figure lies."""
    kl_of = methodcaller("get", "kl")
    curves = []
    for name, members in _by_series(results, metric, kl_of).items():
        symbols = ["triangle-left" if each.get("kl_is_bound") else "circle" for each in members]
        curve = _curve(name, members, metric, kl_of)
        curve.update(error_x=_error_bars(members, "kl"), marker_symbol=symbols, marker_size=11)
        curves.append(curve.update(hovertext=[_kl_hover(each) for each in members]))
    return curves


def _kl_hover(result: Result) -> str:
    sign = AT_MOST if result.get("kl_is_bound") else "="
    text = f"{as_text(result['name'])}: kl {sign} {result['kl']:.1f}"
    return f"{text}, over {result.get('kl_candidates') or 'all'} candidates"


def _labels(curves: Sequence[go.Scatter], colours: Colours) -> dict[str, Any]:
    """A layout that names each curve at its last point. The page moves the names apart."""
    if len(curves) > _MOST_LABELS:
        return {}
    labels = [
        {
            "text": as_text(curve.name),
            "x": curve.x[-1],
            "y": curve.y[-1],
            "font_color": colours[curve.name],
            "arrowcolor": colours[curve.name],
            **_LEADER,
        }
        for curve in curves
    ]
    return {
        "annotations": labels,
        "showlegend": False,
        # Plotly would widen a range of its own choosing each time that a name was moved.
        "xaxis_range": _range([(curve.x, curve.error_x) for curve in curves]),
        "yaxis_range": _range([(curve.y, curve.error_y) for curve in curves]),
    }


def _range(coordinates: Sequence[tuple[Sequence[float], Any]]) -> list[float]:
    low = min(np.subtract(values, bars.arrayminus).min() for values, bars in coordinates)
    high = max(np.add(values, bars.array).max() for values, bars in coordinates)
    margin = 0.1 * (high - low) or 1
    return [float(low - margin), float(high + margin)]


def _kl_note(results: Sequence[Result]) -> str:
    measured = [result for result in results if result.get("kl") is not None]
    note = _HOW_TO_READ_KL
    if any(result.get("kl_is_bound") for result in measured):
        note += _BOUNDS
    if len({result.get("kl_candidates") for result in measured}) > 1:
        note += _CANDIDATES
    return note


def trade_offs(results: Sequence[Result], colours: Colours) -> list[Panel]:
    """The headline metric against KL and then the other costs. A sweep's points are joined."""
    metric = next((name for name in _HEADLINES if has(results, name)), "")
    words = metric.replace("_", " ")
    y = f"{words}, %" if metric == "goal_rate" else words
    panels = []
    traces = _kl_curves(results, metric)
    if traces:
        title = f"{words.capitalize()} against KL"
        labels = _labels(traces, colours)
        drawn = chart(title, "KL, nats a completion", y, traces, 400, colours, **labels)
        panels.append(Panel([drawn], _kl_note(results), "large"))
    charts = []
    for cost, label in _COSTS.items():
        traces = _curves(results, metric, methodcaller("get", cost))
        if traces:
            title = f"{words.capitalize()} against {label}"
            axis = {"type": "log" if cost == "seconds" else "linear", "minorloglabels": "complete"}
            charts.append(chart(title, label, y, traces, 340, colours, xaxis=axis))
    return [*panels, Panel(charts)]


def sweeps(results: Sequence[Result], colours: Colours) -> list[Chart]:
    """Each metric against each swept setting."""
    by_setting: dict[str, list[Result]] = {}
    for result in results:
        if result.get("swept"):
            *_, setting = result["swept"]
            by_setting.setdefault(setting, []).append(result)
    charts = []
    for setting, swept in by_setting.items():
        no_classes = has(swept, "reward") and not has(swept, "goal_rate")
        for metric in ["reward"] if no_classes else ["goal_rate", "div", "mauve", "coherence"]:
            traces = _curves(swept, metric, _tick)
            if traces:
                title = f"{metric} by {setting}"
                charts.append(chart(title, setting, metric, traces, 260, colours))
    return charts


def _tick(result: Result) -> float | str:
    *_, value = result["swept"].values()
    return value if type(value) in (int, float) else as_text(str(value).rpartition("/")[2])
