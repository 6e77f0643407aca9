"""The training curves, with each stage marked and named."""

from collections.abc import Mapping, Sequence
from itertools import cycle, groupby
from typing import Any, NamedTuple

from valuetree.report.columns import Result
from valuetree.report.figures import OTHER_COLOURS, Chart, Panel, Trace, axis, chart
from valuetree.storage.checkpoints import recent_explained_variance

_MEANINGS = {
    "PPO": "the policy learns from its own samples",
    "proxy": "the policy learns from the samples of a larger model that it steers",
    "critic": "the policy is frozen and only the critic learns. It may be steering these samples, "
    "so their scores need not be the policy's own",
}
_CURVES = {
    "reward": "Raw reward",
    "goal_rate": "Goal rate, %",
    "kl": "KL from the reference, nats",
    "entropy": "Entropy a token, nats",
    "clip_fraction": "Clip fraction",
    "explained_variance": "The critic's explained variance",
    "eval/reward": "Reward on held-out prompts, unguided",
    "eval/goal_rate": "Goal rate on held-out prompts, unguided, %",
}
_UNLIKE_THE_TABLE = (
    "These figures are for training's own prompts, sampling and reward, while the policy was still "
    "changing, so they differ from the table's."
)
_SHADE = "rgba(128, 136, 150, 0.16)"
_MOST_MARKERS = 10


class LoggedStage(NamedTuple):
    """Consecutive steps that sampled and learnt in one way."""

    name: str
    rows: list[Result]


Runs = Mapping[str, Sequence[LoggedStage]]
"""Each run's stages, by its name."""


def stages_of(log: Sequence[Result], is_proxy: bool) -> list[LoggedStage]:
    """They are told apart by what each step logged, so that any log has them."""
    policy = "proxy" if is_proxy else "PPO"
    named = groupby(log, key=lambda row: policy if "loss/policy" in row else "critic")
    return [LoggedStage(name, list(rows)) for name, rows in named]


def training_panels(runs: Runs) -> list[Panel]:
    """Runs share their charts only if they have the same stages, which start at the same steps."""
    alike: dict[Any, dict[str, Sequence[LoggedStage]]] = {}
    for name, stages in runs.items():
        plan = tuple((stage.name, stage.rows[0]["step"]) for stage in stages)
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
        sentences.append(f"In {steps} ({stage.name}), {_MEANINGS[stage.name]}.")
        if stage.name != "critic" and len(runs) == 1 and "goal_rate" in last:
            sentences.append(f"In the last of them, its goal rate was {last['goal_rate']:.0f}%.")
    return " ".join([*sentences, _UNLIKE_THE_TABLE])


def _marks(stages: Sequence[LoggedStage]) -> dict[str, Any]:
    """The layout that every curve shares: one range of steps, and the stages' shades and names."""
    edges = [stage.rows[0]["step"] - 0.5 for stage in stages] + [stages[-1].rows[-1]["step"] + 0.5]
    shapes = []
    names = []
    for number, stage in enumerate(stages):
        start, end = edges[number : number + 2]
        if stage.name == "critic":
            band = {"x0": start, "x1": end, "y0": 0, "y1": 1, "yref": "paper"}
            shapes.append(band | {"fillcolor": _SHADE, "line": {"width": 0}, "layer": "below"})
        # The names keep to the outer edges, so that a short stage's does not run into the next.
        place = {"x": end, "xanchor": "right"} if number else {"x": start, "xanchor": "left"}
        above = {"y": 1, "yref": "paper", "yanchor": "bottom", "showarrow": False}
        names.append({"text": stage.name, **place, **above})
    dtick = 1 if edges[-1] - edges[0] <= _MOST_MARKERS else None
    x = axis("step", range=[edges[0], edges[-1]], dtick=dtick)
    return {"xaxis": x, "yaxis": axis(""), "shapes": shapes, "annotations": names}


def _lines(name: str, stages: Sequence[LoggedStage], metric: str) -> list[Trace]:
    """A line for each stage, since a figure means something else in the next."""
    by_stage = [{row["step"]: row[metric] for row in each.rows if metric in row} for each in stages]
    return [
        {
            "name": name,
            "x": list(points),
            "y": list(points.values()),
            "mode": "lines+markers" if len(points) <= _MOST_MARKERS else "lines",
            "legendgroup": name,
            "showlegend": number == 0,
        }
        for number, points in enumerate(filter(None, by_stage))
    ]


def _charts(runs: Runs) -> list[Chart]:
    colours = dict(zip(runs, cycle(OTHER_COLOURS), strict=False))
    marks = _marks(_longest(runs))
    logged = [key for stages in runs.values() for key in stages[0].rows[0]]
    parts = {key: key for key in logged if key.startswith("reward/")}
    charts = []
    for metric, title in (_CURVES | parts).items():
        traces = [line for name, stages in runs.items() for line in _lines(name, stages, metric)]
        charts.append(chart(title, traces, 230, colours, **marks))
    traces = []
    for name, stages in runs.items():
        by_position = recent_explained_variance([row for stage in stages for row in stage.rows])
        if by_position:
            traces.append({"name": name, "y": by_position, "mode": "lines"})
    title = "The last steps' explained variance, by position"
    last = chart(title, traces, 230, colours, xaxis=axis("tokens generated"), yaxis=axis(""))
    return [each for each in [*charts, last] if each["data"]]
