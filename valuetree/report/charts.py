"""The report's plots, as Plotly figures."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from itertools import cycle
from operator import methodcaller
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative

from valuetree.report.table import Result
from valuetree.storage.checkpoints import recent_explained_variance

Colours = Mapping[str, str]
_METHOD_COLOURS = [*qualitative.D3, *qualitative.Dark24]
_OTHER_COLOURS = ("#5b7c99", "#3aa68b", "#b0a03a", "#b5679a", "#8a8f98")  # For runs and positions.
_GUIDE_LINE = {"dash": "dot", "width": 1.5, "color": "#8a8f98"}
_COSTS = {"seconds": "seconds", "perplexity_median": "median perplexity", "stock_phrases": "stock phrases"}
_CURVES = {
    "reward": "Reward",
    "goal_rate": "Goal rate, %",
    "kl": "KL from the reference, nats",
    "entropy": "Entropy a token, nats",
    "clip_fraction": "Clip fraction",
    "explained_variance": "The critic's explained variance",
    "eval/reward": "Reward on held-out prompts",
    "eval/goal_rate": "Goal rate on held-out prompts, %",
}


def colours_of(results: Sequence[Result]) -> dict[str, str]:
    """By the name of each row and of each series. A sweep's rows share their series' colour."""
    series = dict(zip(dict.fromkeys(map(_series, results)), cycle(_METHOD_COLOURS), strict=False))
    return series | {result["name"]: series[_series(result)] for result in results}


def _series(result: Result) -> str:
    return result.get("series", result["name"])


def _chart(
    title: str, x: str, y: str, traces: list[go.Scatter], height: int, colours: Colours | None = None, **x_axis: Any
) -> dict[str, Any]:
    for trace, other in zip(traces, cycle(_OTHER_COLOURS), strict=False):
        colour = trace.line.color or (colours or {}).get(trace.name, other)
        name = escape(trace.name or "", quote=False)  # Plotly reads tags in names, and a name is the user's text.
        trace.update(name=name, marker_color=colour, line_color=colour)
    axis = {"gridcolor": "rgba(128, 136, 150, 0.22)", "zeroline": False, "automargin": True}
    layout = go.Layout(template={}, height=height + 20 * (len(traces) // 2), showlegend=len(traces) > 1)
    layout.margin = {"l": 50, "r": 10, "t": 10, "b": 40}
    layout.paper_bgcolor = layout.plot_bgcolor = "rgba(0, 0, 0, 0)"
    layout.xaxis = {"title": {"text": escape(x)}, **axis, **x_axis}
    layout.yaxis = {"title": {"text": escape(y)}, **axis}
    layout.legend = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "font": {"size": 11}}
    return {"title": title, **go.Figure(traces, layout).to_plotly_json()}


def _curves(results: Sequence[Result], metric: str, x_of: Callable[[Result], Any]) -> list[go.Scatter]:
    """A curve for each series that has the metric, with its intervals."""
    series: dict[str, list[Result]] = {}
    for result in results:
        if result.get(metric) is not None and x_of(result) is not None:
            series.setdefault(_series(result), []).append(result)
    curves = []
    for name, members in series.items():
        values = np.array([each[metric] for each in members])
        bounds = [each.get("intervals", {}).get(metric) or each.get(f"{metric}_spread") for each in members]
        low, high = np.array([own or [value] * 2 for own, value in zip(bounds, values, strict=True)]).T
        errors = {"array": (high - values).tolist(), "arrayminus": (values - low).tolist(), "thickness": 1}
        curve = go.Scatter(name=name, x=list(map(x_of, members)), y=values.tolist(), error_y=errors, marker_size=9)
        curves.append(curve.update(mode="lines+markers", hovertext=[escape(each["name"], False) for each in members]))
    return curves


def _has(results: Sequence[Result], metric: str) -> bool:
    return any(result.get(metric) is not None for result in results)


def trade_offs(results: Sequence[Result], colours: Colours) -> list[dict[str, Any]]:
    """The headline metric against time, perplexity and stock phrases. A sweep's points are joined."""
    metric = next((name for name in ("goal_rate", "reward", "mauve", "div") if _has(results, name)), "")
    words, charts = metric.replace("_", " "), []
    for x, label in _COSTS.items():
        traces = _curves(results, metric, methodcaller("get", x))
        if traces:
            axis = {"type": "log" if x == "seconds" else "linear", "minorloglabels": "complete"}
            charts.append(_chart(f"{words.capitalize()} against {label}", label, words, traces, 340, colours, **axis))
    return charts


def sweeps(results: Sequence[Result], colours: Colours) -> list[dict[str, Any]]:
    """Each metric against each swept setting."""
    charts = []
    last = {result["name"]: list(result["swept"])[-1] for result in results if result.get("swept")}
    for setting in dict.fromkeys(last.values()):
        swept = [result for result in results if last.get(result["name"]) == setting]
        no_classes = _has(swept, "reward") and not _has(swept, "goal_rate")
        for metric in ["reward"] if no_classes else ["goal_rate", "div", "mauve", "coherence"]:
            if _has(swept, metric):
                charts.append(
                    _chart(f"{metric} by {setting}", setting, metric, _curves(swept, metric, _tick), 260, colours)
                )
    return charts


def _tick(result: Result) -> Any:
    *_, value = result["swept"].values()
    return value if type(value) in (int, float) else escape(str(value).rpartition("/")[2])


def training_curves(runs: Mapping[str, Sequence[Result]]) -> list[dict[str, Any]]:
    charts = []
    parts = {key: key for rows in runs.values() for key in rows[0] if key.startswith("reward/")}
    for metric, title in (_CURVES | parts).items():
        points = {name: {row["step"]: row[metric] for row in rows if metric in row} for name, rows in runs.items()}
        mode = "lines+markers" if metric.startswith("eval/") else "lines"
        traces = [go.Scatter(name=name, x=[*own], y=[*own.values()], mode=mode) for name, own in points.items() if own]
        if traces:
            charts.append(_chart(title, "step", "", traces, 220))
    held_out = {name: recent_explained_variance(rows) for name, rows in runs.items()}
    traces = [go.Scatter(name=name, y=own, mode="lines") for name, own in held_out.items() if own]
    if traces:
        charts.append(_chart("Explained variance on held-out episodes", "tokens generated", "", traces, 220))
    return charts


def calibration(
    methods: Mapping[str, tuple[Sequence[Sequence[float]], Sequence[float]]], colours: Colours
) -> list[dict[str, Any]]:
    """`methods` has each one's values by sample and position, and its samples' normalised rewards.

    The first method gets the full picture, so it should be plain sampling: that is what a critic predicts.
    """

    def at(name: str, position: int) -> tuple[np.ndarray, np.ndarray]:
        pairs = [
            (values[position], reward) for values, reward in zip(*methods[name], strict=True) if position < len(values)
        ]
        return np.array([value for value, _ in pairs]), np.array([reward for _, reward in pairs])

    if not methods:
        return []
    first = next(iter(methods))
    last = max(map(len, methods[first][0])) - 1
    reliability = []
    for position in dict.fromkeys([0, last // 4, last // 2, last]):
        values, rewards = at(first, position)
        bins = np.array_split(values.argsort(), max(1, min(8, len(values) // 10)))
        x, y = ([float(side[each].mean()) for each in bins] for side in (values, rewards))
        reliability.append(go.Scatter(name=f"after {position} tokens", x=x, y=y, mode="lines+markers"))
    ends = [float(bound(methods[first][1])) for bound in (np.min, np.max)]
    reliability.append(go.Scatter(name="perfect", x=ends, y=ends, mode="lines", line=_GUIDE_LINE))
    errors = []
    for name, (rows, _) in methods.items():
        misses = (np.subtract(*at(name, position)) for position in range(max(map(len, rows))))
        errors.append(go.Scatter(name=name, y=[float(np.sqrt(np.mean(each**2))) for each in misses], mode="lines"))
    spread = [float(np.std(methods[first][1]))] * (last + 1)
    errors.append(go.Scatter(name=f"no critic: the mean of {first}", y=spread, mode="lines", line=_GUIDE_LINE))
    title = f"Predicted value against the reward obtained: {first}"
    return [
        _chart(title, "predicted value", "normalised reward", reliability, 320),
        _chart("The critic's error by position", "tokens generated", "root mean squared error", errors, 320, colours),
    ]
