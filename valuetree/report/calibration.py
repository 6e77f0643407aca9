"""Charts of how well the critic predicted the rewards that the samples obtained."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

import numpy as np

from valuetree.report.figures import GUIDE, Chart, Colours, Panel, Trace, axis, chart

_HOW_TO_READ_ERRORS = (
    "Each chart shows how far the critic's value was from the final normalised reward, after each "
    "token of one method's samples. The dotted line is the error of always guessing that method's "
    "own mean reward, so the critic does better only where the solid line is the lower. It "
    "predicts the sampling that it was fitted on, and often loses under a method that steers or "
    "selects. A row with a mix of its own is measured on that mix's scale."
)
_HOW_TO_READ_RELIABILITY = (
    "Samples are grouped by the critic's value, and each point is one group's mean. A point under "
    "the dotted line means that the critic expected more than those samples obtained."
)


Predictions = list[tuple[np.ndarray, np.ndarray]]
"""By position, the critic's values and the normalised rewards of the samples that reach it."""


def by_position(values: Sequence[Sequence[float]], rewards: Sequence[float]) -> Predictions:
    """From each sample's values along its text, and its reward."""
    table = np.array(list(zip_longest(*values, fillvalue=np.nan)))
    return [(row[~np.isnan(row)], np.array(rewards)[~np.isnan(row)]) for row in table]


def calibration_panels(methods: Mapping[str, Predictions], colours: Colours) -> list[Panel]:
    """The first method gets the full picture. It should be sampling, which a critic predicts."""
    if not methods:
        return []
    return [
        Panel(_error_charts(methods, colours), _HOW_TO_READ_ERRORS, "small"),
        Panel([_reliability(*next(iter(methods.items())))], _HOW_TO_READ_RELIABILITY, "large"),
    ]


def _error_charts(methods: Mapping[str, Predictions], colours: Colours) -> list[Chart]:
    """For each method, the critic's error and that of guessing the mean, all on one scale."""
    curves: dict[str, list[Trace]] = {}
    for name, predictions in methods.items():
        errors = [float(np.mean((values - got) ** 2) ** 0.5) for values, got in predictions]
        spreads = [float(got.std()) for _, got in predictions]
        own = {"name": name, "y": errors, "mode": "lines"}
        curves[name] = [own, {"name": "no critic", "y": spreads, **GUIDE}]
    highest = max(max(trace["y"]) for traces in curves.values() for trace in traces)
    x = axis("tokens generated")
    y = axis("RMS error", range=[0, 1.05 * highest or 1])
    return [
        chart(f"Error on {name}", traces, 190, colours, xaxis=x, yaxis=y, showlegend=False)
        for name, traces in curves.items()
    ]


def _reliability(name: str, predictions: Predictions) -> Chart:
    """At four positions, the mean reward of the samples in each of up to eight bins of value."""
    last = len(predictions) - 1
    traces: list[Trace] = []
    for position in dict.fromkeys([0, last // 4, last // 2, last]):
        values, rewards = predictions[position]
        bins = np.array_split(values.argsort(), max(1, min(8, len(values) // 10)))
        x = [float(values[each].mean()) for each in bins]
        y = [float(rewards[each].mean()) for each in bins]
        traces.append({"name": f"after {position} tokens", "x": x, "y": y, "mode": "lines+markers"})
    plotted = [each for trace in traces for each in (*trace["x"], *trace["y"])]
    ends = [min(plotted), max(plotted)]
    traces.append({"name": "perfect", "x": ends, "y": ends, **GUIDE})
    title = f"Predicted value against the reward obtained: {name}"
    axes = {"xaxis": axis("predicted value"), "yaxis": axis("normalised reward")}
    return chart(title, traces, 320, {}, **axes)
