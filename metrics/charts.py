"""The report's plots, as Plotly figures."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative

Result = Mapping[str, Any]
_COLOURS = qualitative.D3
_SYMBOLS = ("circle", "diamond", "square")
_CURVES = {
    "reward": "Reward",
    "goal_rate": "Goal rate, %",
    "kl": "KL from the reference, nats",
    "entropy": "Entropy a token, nats",
    "clip_fraction": "Clip fraction",
    "explained_variance": "The critic's explained variance",
}


def _chart(title: str, x: str, y: str, traces: list[go.Scatter], height: int = 300, **x_axis: Any) -> dict[str, Any]:
    for number, trace in enumerate(traces):
        # Plotly reads tags in names, and a name is the user's text.
        trace.update(
            name=escape(trace.name or "", quote=False),
            marker_color=_COLOURS[number % 10],
            line_color=_COLOURS[number % 10],
        )
        trace.update(marker_symbol=_SYMBOLS[number // 10 % 3])
    axis = {"gridcolor": "#e8eaee", "zeroline": False, "automargin": True}
    layout = go.Layout(
        template={},
        height=height + 20 * (len(traces) // 2 if len(traces) > 1 else 0),
        margin={"l": 50, "r": 10, "t": 10, "b": 40},
        xaxis={"title": {"text": escape(x)}, **axis, **x_axis},
        yaxis={"title": {"text": escape(y)}, **axis},
        legend={"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "font": {"size": 11}},
        showlegend=len(traces) > 1,
    )
    return {"title": title, **go.Figure(traces, layout).to_plotly_json()}


def _curve(name: str, results: Sequence[Result], xs: Sequence[Any], metric: str) -> go.Scatter:
    values = [result[metric] for result in results]
    intervals = [
        each.get("intervals", {}).get(metric) or each.get(f"{metric}_spread") or [each[metric]] * 2 for each in results
    ]
    return go.Scatter(
        name=name,
        x=list(xs),
        y=values,
        mode="lines+markers",
        marker_size=9,
        hovertext=[escape(result["name"], quote=False) for result in results],
        error_y={
            "array": [high - value for value, (_, high) in zip(values, intervals, strict=True)],
            "arrayminus": [value - low for value, (low, _) in zip(values, intervals, strict=True)],
            "thickness": 1,
        },
    )


def _series(results: Sequence[Result], *needed: str) -> dict[str, list[Result]]:
    series: dict[str, list[Result]] = {}
    for result in results:
        if all(result.get(key) is not None for key in needed):
            series.setdefault(result.get("series", result["name"]), []).append(result)
    return series


def trade_offs(results: Sequence[Result]) -> list[dict[str, Any]]:
    """The headline metric against cost and against perplexity. A sweep's points are joined."""
    metric = next((name for name in ("goal_rate", "reward", "mauve", "div") if _series(results, name)), "")
    charts = []
    for x, label in (("seconds", "seconds"), ("perplexity_median", "median perplexity")):
        traces = [
            _curve(name, members, [each[x] for each in members], metric)
            for name, members in _series(results, metric, x).items()
        ]
        if traces:
            words = metric.replace("_", " ")
            charts.append(
                _chart(
                    f"{words.capitalize()} against {label}",
                    label,
                    words,
                    traces,
                    340,
                    type="log" if x == "seconds" else "linear",
                    minorloglabels="complete",
                )
            )
    return charts


def sweeps(results: Sequence[Result]) -> list[dict[str, Any]]:
    """Each metric against each swept setting."""
    charts = []
    last = {result["name"]: list(result["swept"])[-1] for result in results if result.get("swept")}
    for setting in dict.fromkeys(last.values()):
        swept = [result for result in results if last.get(result["name"]) == setting]
        for metric in (
            ("goal_rate", "div", "mauve", "coherence")
            if _series(swept, "goal_rate") or not _series(swept, "reward")
            else ("reward",)
        ):
            traces = [
                _curve(name, members, [_tick(each["swept"][setting]) for each in members], metric)
                for name, members in _series(swept, metric).items()
            ]
            if traces:
                charts.append(_chart(f"{metric} by {setting}", setting, metric, traces, 260))
    return charts


def _tick(value: Any) -> Any:
    return value if type(value) in (int, float) else escape(str(value).rpartition("/")[2])


def training_curves(runs: Mapping[str, Sequence[Result]]) -> list[dict[str, Any]]:
    charts = []
    for metric, title in _CURVES.items():
        traces = [
            go.Scatter(name=name, x=[row["step"] for row in rows], y=[row.get(metric) for row in rows], mode="lines")
            for name, rows in runs.items()
            if metric in rows[0]
        ]
        if traces:
            charts.append(_chart(title, "step", "", traces, 220))
    return charts


def calibration(methods: Mapping[str, tuple[Sequence[Sequence[float]], Sequence[float]]]) -> list[dict[str, Any]]:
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
    reliability.append(go.Scatter(name="perfect", x=ends, y=ends, mode="lines", line={"dash": "dot", "width": 1}))
    errors = []
    for name, (rows, _) in methods.items():
        by_position = (at(name, position) for position in range(max(map(len, rows))))
        errors.append(
            go.Scatter(name=name, y=[float(np.sqrt(np.mean((v - r) ** 2))) for v, r in by_position], mode="lines")
        )
    return [
        _chart(
            f"Predicted value against the reward obtained: {first}",
            "predicted value",
            "normalised reward",
            reliability,
            320,
        ),
        _chart("The critic's error by position", "tokens generated", "root mean squared error", errors, 320),
    ]
