"""The report's plots, as Plotly figures."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from itertools import cycle
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative

from valuetree.report.columns import AT_MOST, Result, has, interval_of
from valuetree.storage.checkpoints import recent_explained_variance

Chart = dict[str, Any]
"""A title, and a Plotly figure's `data` and `layout`."""
Colours = Mapping[str, str]
_METHOD_COLOURS = [*qualitative.D3, *qualitative.Dark24]
_OTHER_COLOURS = ("#5b7c99", "#3aa68b", "#b0a03a", "#b5679a", "#8a8f98")  # For runs and positions.
_GUIDE_LINE = {"dash": "dot", "width": 1.5, "color": "#8a8f98"}
_AXIS = {"gridcolor": "rgba(128, 136, 150, 0.22)", "zeroline": False, "automargin": True}
_CLEAR = "rgba(0, 0, 0, 0)"
_HEADLINES = ("goal_rate", "reward", "mauve", "div")
_COSTS = {
    "seconds": "seconds",
    "perplexity_median": "median perplexity",
    "stock_phrases": "stock phrases",
}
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
    names = dict.fromkeys(map(_series, results))
    series = dict(zip(names, cycle(_METHOD_COLOURS), strict=False))
    return series | {result["name"]: series[_series(result)] for result in results}


def _series(result: Result) -> str:
    return result.get("series", result["name"])


def _chart(
    title: str,
    x: str,
    y: str,
    traces: list[go.Scatter],
    height: int,
    colours: Colours | None = None,
    **x_axis: Any,
) -> Chart:
    for trace, other in zip(traces, cycle(_OTHER_COLOURS), strict=False):
        colour = trace.line.color or (colours or {}).get(trace.name, other)
        # Plotly reads tags in names, and a name is the user's text.
        name = escape(trace.name or "", quote=False)
        trace.update(name=name, marker_color=colour, line_color=colour)
    legend_height = 20 * (len(traces) // 2)
    layout = go.Layout(
        template={},
        height=height + legend_height,
        margin={"l": 50, "r": 10, "t": 10, "b": 40},
        paper_bgcolor=_CLEAR,
        plot_bgcolor=_CLEAR,
        xaxis={"title": {"text": escape(x)}, **_AXIS, **x_axis},
        yaxis={"title": {"text": escape(y)}, **_AXIS},
        showlegend=len(traces) > 1,
        legend={"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"},
        legend_font_size=11,
    )
    return {"title": title, **go.Figure(traces, layout).to_plotly_json()}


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
        hovertext=[escape(each["name"], quote=False) for each in members],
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
    text = f"{escape(result['name'], quote=False)}: kl {sign} {result['kl']:.1f}"
    return f"{text}, over {result.get('kl_candidates') or 'all'} candidates"


def trade_offs(results: Sequence[Result], colours: Colours) -> list[Chart]:
    """The headline metric against KL and then the other costs. A sweep's points are joined."""
    metric = next((name for name in _HEADLINES if has(results, name)), "")
    words = metric.replace("_", " ")
    charts = []
    traces = _kl_curves(results, metric)
    if traces:
        has_bounds = any(result.get("kl_is_bound") for result in results)
        label = "nats a completion" + (" (◀ is an upper bound)" if has_bounds else "")
        title = f"{words.capitalize()} against KL"
        charts.append(_chart(title, label, words, traces, 340, colours))
    for cost, label in _COSTS.items():
        traces = _curves(results, metric, methodcaller("get", cost))
        if traces:
            title = f"{words.capitalize()} against {label}"
            axis = {"type": "log" if cost == "seconds" else "linear", "minorloglabels": "complete"}
            charts.append(_chart(title, label, words, traces, 340, colours, **axis))
    return charts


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
                charts.append(_chart(title, setting, metric, traces, 260, colours))
    return charts


def _tick(result: Result) -> float | str:
    *_, value = result["swept"].values()
    return value if type(value) in (int, float) else escape(str(value).rpartition("/")[2])


def training_curves(runs: Mapping[str, Sequence[Result]]) -> list[Chart]:
    """A chart for each logged figure, with a line for each run's log."""
    charts = []
    parts = {key: key for rows in runs.values() for key in rows[0] if key.startswith("reward/")}
    for metric, title in (_CURVES | parts).items():
        mode = "lines+markers" if metric.startswith("eval/") else "lines"
        traces = []
        for name, rows in runs.items():
            points = {row["step"]: row[metric] for row in rows if metric in row}
            if points:
                traces.append(go.Scatter(name=name, x=[*points], y=[*points.values()], mode=mode))
        if traces:
            charts.append(_chart(title, "step", "", traces, 220))
    held_out = {name: recent_explained_variance(rows) for name, rows in runs.items()}
    traces = [go.Scatter(name=name, y=own, mode="lines") for name, own in held_out.items() if own]
    if traces:
        title = "Explained variance on held-out episodes"
        charts.append(_chart(title, "tokens generated", "", traces, 220))
    return charts


class Predictions(NamedTuple):
    """What the critic expected of one method's samples, and what they obtained."""

    values: Sequence[Sequence[float]]
    """By sample, and then by position."""
    rewards: Sequence[float]
    """On the critic's scale."""

    @property
    def positions(self) -> int:
        """How many values the longest sample has."""
        return max(map(len, self.values))

    def at(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        """The values and the rewards of the samples that reach this position."""
        samples = zip(self.values, self.rewards, strict=True)
        pairs = [(values[position], reward) for values, reward in samples if position < len(values)]
        values, rewards = np.array(pairs).T
        return values, rewards


def calibration(methods: Mapping[str, Predictions], colours: Colours) -> list[Chart]:
    """The first method gets the full picture. It should be sampling, which a critic predicts."""
    if not methods:
        return []
    name, first = next(iter(methods.items()))
    errors = [_error_curve(*method) for method in methods.items()]
    spread = [float(np.std(first.rewards))] * first.positions
    guess = f"no critic: the mean of {name}"
    errors.append(go.Scatter(name=guess, y=spread, mode="lines", line=_GUIDE_LINE))
    reliability_title = f"Predicted value against the reward obtained: {name}"
    error_title = "The critic's error by position"
    return [
        _chart(reliability_title, "predicted value", "normalised reward", _reliability(first), 320),
        _chart(error_title, "tokens generated", "root mean squared error", errors, 320, colours),
    ]


def _reliability(predictions: Predictions) -> list[go.Scatter]:
    """At four positions, the mean reward of the samples in each of up to eight bins of value."""
    last = predictions.positions - 1
    traces = []
    for position in dict.fromkeys([0, last // 4, last // 2, last]):
        values, rewards = predictions.at(position)
        bins = np.array_split(values.argsort(), max(1, min(8, len(values) // 10)))
        x = [float(values[each].mean()) for each in bins]
        y = [float(rewards[each].mean()) for each in bins]
        traces.append(go.Scatter(name=f"after {position} tokens", x=x, y=y, mode="lines+markers"))
    ends = [min(predictions.rewards), max(predictions.rewards)]
    return [*traces, go.Scatter(name="perfect", x=ends, y=ends, mode="lines", line=_GUIDE_LINE)]


def _error_curve(name: str, predictions: Predictions) -> go.Scatter:
    errors = []
    for position in range(predictions.positions):
        values, rewards = predictions.at(position)
        errors.append(float(np.sqrt(np.mean((values - rewards) ** 2))))
    return go.Scatter(name=name, y=errors, mode="lines")
