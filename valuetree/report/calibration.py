"""Charts of how well the critic predicted the rewards that the samples obtained."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import plotly.graph_objects as go

from valuetree.report.figures import GUIDE_LINE, Chart, Colours, Panel, chart

_HOW_TO_READ_ERRORS = (
    "Each chart shows how far the critic's value was from the final reward, after each token of "
    "one method's samples. The dotted line is the error with no critic, from always guessing that "
    "method's own mean reward, so the critic does better only where the solid line is the lower. "
    "It predicts the sampling that it was fitted on, and often loses under a method that steers "
    "or selects. A row with a mix of its own is measured on that mix's scale."
)
_HOW_TO_READ_RELIABILITY = (
    "Samples are grouped by the critic's value, and each point is one group's mean. A point under "
    "the dotted line means that the critic expected more than those samples obtained."
)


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


def calibration_panels(methods: Mapping[str, Predictions], colours: Colours) -> list[Panel]:
    """The first method gets the full picture. It should be sampling, which a critic predicts."""
    if not methods:
        return []
    return [
        Panel(_error_charts(methods, colours), _HOW_TO_READ_ERRORS, "small"),
        Panel([_reliability(*next(iter(methods.items())))], _HOW_TO_READ_RELIABILITY, "large"),
    ]


def _errors(predictions: Predictions) -> tuple[list[float], list[float]]:
    """By position, the critic's error and that of guessing the mean, on the same samples."""
    errors = []
    spreads = []
    for position in range(predictions.positions):
        values, rewards = predictions.at(position)
        errors.append(float(np.sqrt(np.mean((values - rewards) ** 2))))
        spreads.append(float(np.std(rewards)))
    return errors, spreads


def _error_charts(methods: Mapping[str, Predictions], colours: Colours) -> list[Chart]:
    """A chart for each method, all on one scale."""
    curves = {name: _errors(predictions) for name, predictions in methods.items()}
    highest = max(max(errors + spreads) for errors, spreads in curves.values())
    layout = {"showlegend": False, "yaxis_range": [0, 1.05 * highest or 1]}
    charts = []
    for name, (errors, spreads) in curves.items():
        traces = [
            go.Scatter(name=name, y=errors, mode="lines"),
            go.Scatter(name="no critic", y=spreads, mode="lines", line=GUIDE_LINE),
        ]
        title = f"Error on {name}"
        charts.append(chart(title, "tokens generated", "RMS error", traces, 180, colours, **layout))
    return charts


def _reliability(name: str, predictions: Predictions) -> Chart:
    """At four positions, the mean reward of the samples in each of up to eight bins of value."""
    last = predictions.positions - 1
    traces = []
    for position in dict.fromkeys([0, last // 4, last // 2, last]):
        values, rewards = predictions.at(position)
        bins = np.array_split(values.argsort(), max(1, min(8, len(values) // 10)))
        x = [float(values[each].mean()) for each in bins]
        y = [float(rewards[each].mean()) for each in bins]
        traces.append(go.Scatter(name=f"after {position} tokens", x=x, y=y, mode="lines+markers"))
    plotted = [each for trace in traces for each in (*trace.x, *trace.y)]
    ends = [min(plotted), max(plotted)]
    traces.append(go.Scatter(name="perfect", x=ends, y=ends, mode="lines", line=GUIDE_LINE))
    title = f"Predicted value against the reward obtained: {name}"
    return chart(title, "predicted value", "normalised reward", traces, 320)
