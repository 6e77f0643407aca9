"""What the report's charts have in common: their form, their layout and their colours."""

import textwrap
from collections.abc import Mapping, Sequence
from html import escape
from itertools import cycle
from typing import Any, Literal, NamedTuple

Trace = dict[str, Any]
"""A line or points, by the keys of Plotly's scatter trace. Its texts are not yet escaped."""
Chart = dict[str, Any]
"""A title, and a Plotly figure's `data` and `layout`."""
Colours = Mapping[str, str]
GREY = "#8a8f98"
OTHER_COLOURS = ("#5b7c99", "#3aa68b", "#b0a03a", "#b5679a", GREY)
"""For runs and positions, so that neither is taken for a method."""
GUIDE = {"mode": "lines", "line": {"dash": "dot", "width": 1.5, "color": GREY}}
_AXIS = {"gridcolor": "rgba(128, 136, 150, 0.22)", "zeroline": False, "automargin": True}
_TOOLTIP_CHARACTERS = 18  # So that it fits to one side of any point, even on a phone.


class Panel(NamedTuple):
    """Charts that are read together, under a few sentences on how to read them."""

    charts: list[Chart]
    note: str = ""
    size: Literal["small", "medium", "large"] = "medium"


def as_text(name: str) -> str:
    """Plotly reads tags in names, and a name is the user's text."""
    return escape(name, quote=False)


def axis(title: str, **changes: Any) -> dict[str, Any]:
    """An axis of a chart."""
    return {"title": {"text": as_text(title)}, "hoverformat": ".3~f", **_AXIS, **changes}


def chart(
    title: str, traces: Sequence[Trace], height: int, colours: Colours, **changes: Any
) -> Chart:
    """`changes` are made to Plotly's layout, and give its axes."""
    others = zip(traces, cycle(OTHER_COLOURS), strict=False)
    data = [_drawn(trace, colours.get(trace["name"], other)) for trace, other in others]
    entries = sum(trace.get("showlegend", True) for trace in traces)
    layout = {
        "margin": {"l": 50, "r": 10, "t": 24, "b": 40},
        "paper_bgcolor": "transparent",
        "plot_bgcolor": "transparent",
        "showlegend": entries > 1,
        "legend": {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"},
        "font": {"size": 11},
        "hoverlabel": {"font": {"size": 11}},
        **changes,
    }
    layout["height"] = height + (20 * (entries // 2) if layout["showlegend"] else 0)
    return {"title": title, "data": data, "layout": layout}


def _drawn(trace: Trace, colour: str) -> Trace:
    texts = trace.get("hovertext") or trace["name"]
    return {
        "line": {"color": colour},
        **trace,
        "name": as_text(trace["name"]),
        "hovertext": _tooltip(texts) if isinstance(texts, str) else list(map(_tooltip, texts)),
        "hovertemplate": "%{hovertext}<br>x: %{x}<br>y: %{y}<extra></extra>",
    }


def _tooltip(text: str) -> str:
    return "<br>".join(map(as_text, textwrap.wrap(text, _TOOLTIP_CHARACTERS)))
