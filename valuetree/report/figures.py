"""What the report's charts have in common: their form, their layout and their colours."""

from collections.abc import Mapping, Sequence
from html import escape
from itertools import cycle
from typing import Any, Literal, NamedTuple

import plotly.graph_objects as go

Chart = dict[str, Any]
"""A title, and a Plotly figure's `data` and `layout`."""
Colours = Mapping[str, str]
GREY = "#8a8f98"
OTHER_COLOURS = ("#5b7c99", "#3aa68b", "#b0a03a", "#b5679a", GREY)
"""For runs and positions, so that neither is taken for a method."""
GUIDE_LINE = {"dash": "dot", "width": 1.5, "color": GREY}
_AXIS = {"gridcolor": "rgba(128, 136, 150, 0.22)", "zeroline": False, "automargin": True}
_CLEAR = "rgba(0, 0, 0, 0)"


class Panel(NamedTuple):
    """Charts that are read together, under a few sentences on how to read them."""

    charts: list[Chart]
    note: str = ""
    size: Literal["small", "medium", "large"] = "medium"


def as_text(name: str) -> str:
    """Plotly reads tags in names, and a name is the user's text."""
    return escape(name, quote=False)


def chart(
    title: str,
    x: str,
    y: str,
    traces: Sequence[go.Scatter],
    height: int,
    colours: Colours | None = None,
    **changes: Any,
) -> Chart:
    """`x` and `y` name the axes, and `changes` are made to Plotly's layout."""
    for trace, other in zip(traces, cycle(OTHER_COLOURS), strict=False):
        colour = trace.line.color or (colours or {}).get(trace.name, other)
        trace.update(name=as_text(trace.name or ""), marker_color=colour, line_color=colour)
    entries = sum(trace.showlegend is not False for trace in traces)
    layout = go.Layout(
        template={},
        margin={"l": 50, "r": 10, "t": 10, "b": 40},
        paper_bgcolor=_CLEAR,
        plot_bgcolor=_CLEAR,
        xaxis={"title": {"text": as_text(x)}, **_AXIS},
        yaxis={"title": {"text": as_text(y)}, **_AXIS},
        showlegend=entries > 1,
        legend={"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"},
        legend_font_size=11,
    )
    layout.update(**changes)
    layout.height = height + (20 * (entries // 2) if layout.showlegend else 0)
    return {"title": title, **go.Figure(traces, layout).to_plotly_json()}
