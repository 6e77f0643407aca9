"""The training curves, with each stage marked and named."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import plotly.graph_objects as go

from valuetree.report.figures import OTHER_COLOURS, Chart, Panel, chart
from valuetree.report.stages import LoggedStage
from valuetree.storage.checkpoints import recent_explained_variance

Runs = Mapping[str, Sequence[LoggedStage]]
"""Each run's stages, by its name."""
_CURVES = {
    "reward": "Reward",
    "goal_rate": "Goal rate, %",
    "kl": "KL from the reference, nats",
    "entropy": "Entropy a token, nats",
    "clip_fraction": "Clip fraction",
    "explained_variance": "The critic's explained variance",
    "eval/reward": "Reward on held-out prompts, unguided",
    "eval/goal_rate": "Goal rate on held-out prompts, unguided, %",
}
_SHADE = "rgba(128, 136, 150, 0.16)"
_MOST_MARKERS = 10


def training_panels(runs: Runs) -> list[Panel]:
    """Runs share their charts only if they have the same stages, which start at the same steps."""
    alike: dict[Any, dict[str, Sequence[LoggedStage]]] = {}
    for name, stages in runs.items():
        plan = tuple((stage.name, stage.meaning, stage.rows[0]["step"]) for stage in stages)
        alike.setdefault(plan, {})[name] = stages
    return [Panel(_charts(group), _note(group, len(runs) > 1)) for group in alike.values()]


def _longest(runs: Runs) -> Sequence[LoggedStage]:
    return max(runs.values(), key=lambda stages: stages[-1].rows[-1]["step"])


def _note(runs: Runs, with_names: bool) -> str:
    sentences = [f"These curves are of {', '.join(runs)}."] if with_names else []
    for stage in _longest(runs):
        first = stage.rows[0]
        last = stage.rows[-1]
        steps = f"step {last['step']}"
        if first is not last:
            steps = f"steps {first['step']} to {last['step']}"
        sentences.append(f"In {steps} ({stage.name}), {stage.meaning}.")
        if stage.trains_policy and len(runs) == 1 and "goal_rate" in last:
            sentences.append(f"In the last of them, its goal rate was {last['goal_rate']:.0f}%.")
    return " ".join(sentences)


def _marks(stages: Sequence[LoggedStage]) -> dict[str, Any]:
    """The layout that every curve shares: one range of steps, and the stages' shades and names."""
    edges = [stage.rows[0]["step"] - 0.5 for stage in stages] + [stages[-1].rows[-1]["step"] + 0.5]
    shapes = []
    names = []
    for number, stage in enumerate(stages):
        start, end = edges[number : number + 2]
        if not stage.trains_policy:
            band = {"x0": start, "x1": end, "y0": 0, "y1": 1, "yref": "paper"}
            shapes.append(band | {"fillcolor": _SHADE, "line_width": 0, "layer": "below"})
        # The names keep to the outer edges, so that a short stage's does not run into the next.
        place = {"x": end, "xanchor": "right"} if number else {"x": start, "xanchor": "left"}
        above = {"y": 1, "yref": "paper", "yanchor": "bottom", "showarrow": False}
        names.append({"text": stage.name, **place, **above})
    return {
        "xaxis_range": [edges[0], edges[-1]],
        "xaxis_dtick": 1 if edges[-1] - edges[0] <= _MOST_MARKERS else None,
        "shapes": shapes,
        "annotations": names,
        "margin_t": 24,
    }


def _lines(name: str, stages: Sequence[LoggedStage], metric: str, colour: str) -> list[go.Scatter]:
    """A line for each stage, since a figure means something else in the next."""
    lines: list[go.Scatter] = []
    for stage in stages:
        points = {row["step"]: row[metric] for row in stage.rows if metric in row}
        if not points:
            continue
        line = go.Scatter(
            name=name,
            x=list(points),
            y=list(points.values()),
            mode="lines+markers" if len(points) <= _MOST_MARKERS else "lines",
            line_color=colour,
            hovertext=stage.name,
            legendgroup=name,
            showlegend=not lines,
        )
        lines.append(line)
    return lines


def _charts(runs: Runs) -> list[Chart]:
    colours = dict(zip(runs, cycle(OTHER_COLOURS), strict=False))
    marks = _marks(_longest(runs))
    logged = [key for stages in runs.values() for key in stages[0].rows[0]]
    parts = {key: key for key in logged if key.startswith("reward/")}
    charts = []
    for metric, title in (_CURVES | parts).items():
        traces = []
        for name, stages in runs.items():
            traces += _lines(name, stages, metric, colours[name])
        if traces:
            charts.append(chart(title, "step", "", traces, 230, **marks))
    traces = []
    for name, stages in runs.items():
        by_position = recent_explained_variance([row for stage in stages for row in stage.rows])
        if by_position:
            traces.append(go.Scatter(name=name, y=by_position, mode="lines"))
    if traces:
        title = "The last steps' explained variance, by position"
        charts.append(chart(title, "tokens generated", "", traces, 230, colours))
    return charts
