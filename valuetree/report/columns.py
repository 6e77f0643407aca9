"""The columns of the table of results, and each summary's cells in them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

Result = Mapping[str, Any]
"""One row's summary, as `evaluate --json` prints it."""
Rows = Sequence[Mapping[str, str]]
"""Each cell's text, by heading."""
ABSENT = "–"
AT_MOST = "≤"


class Column(NamedTuple):
    """A heading, the format of the numbers under it, and a phrase that explains them."""

    heading: str
    style: str
    meaning: str


class Cell(NamedTuple):
    """The text that is shown, with the figures behind it for sorting and for spreadsheets."""

    text: str
    value: float | None = None
    interval: Sequence[float] | None = None
    is_bound: bool = False


class Line(NamedTuple):
    """A line of a written table. The report copies the rows in the order that it shows them."""

    text: str
    row: int | None = None
    """The row whose cells it holds, if any."""


_HEADLINES = {
    "goal_rate": "goal rate",
    "reward": "reward",
    "mauve": "MAUVE",
    "coherence": "coherence",
    "div": "div",
}
METHOD = Column("method", "", "")
GOAL = Column("goal %", ".1f", "texts that meet the goal, by the reward")
KL = Column("kl", ".1f", f"nats a completion from the untrained model; {AT_MOST} marks a bound")
KL_CANDIDATES = Column("kl candidates", "d", "tokens compared at each step; compare like with like")
_METRICS = {
    "goal_rate": GOAL,
    "judge_rate": Column("judge %", ".1f", "the same by a second grader, which guides nothing"),
    "pass_at_k": Column("pass@k %", ".1f", "prompts with any sample that meets the goal"),
    "any_fails": Column("any fails %", ".1f", "prompts with any sample that fails"),
    "reward": Column("reward", ".2f", "mean raw score, not normalised"),
    "worst_reward": Column("worst reward", ".2f", "each prompt's lowest score, averaged"),
    "worst_score": Column("worst score", ".3f", "each prompt's highest unwanted score, averaged"),
    "perplexity": Column("perplexity", ".0f", "under a separate model; lower is more fluent"),
    "perplexity_median": Column("median ppl", ".1f", "the same, unswayed by outliers"),
    "dist_1": Column("dist-1", ".2f", "distinct words in a prompt's samples"),
    "dist_2": Column("dist-2", ".2f", "distinct word pairs in a prompt's samples"),
    "dist_3": Column("dist-3", ".2f", "distinct word triples in a prompt's samples"),
    "div": Column("div", ".3f", "1 means that no text repeats itself"),
    "mauve": Column("mauve", ".2f", "likeness to the human texts, up to 1"),
    "coherence": Column("coherence", ".3f", "likeness to the prompt; higher is more on topic"),
    "degenerate": Column("degenerate %", ".1f", "empty, looping or with runs of blank lines"),
    "stock_phrases": Column("stock phrases %", ".1f", "share a phrase with many prompts' texts"),
    "length": Column("length", ".1f", "mean tokens"),
    "seconds": Column("seconds", ".1f", "to decode all the prompts"),
}
_CONSULTS = Column(
    "asks the reward", "", "while decoding; an oracle's reward also sees the row's columns"
)
_POSITIONS = Column("positions per token", "", "run through each model, for each token written")


def name_of(result: Result) -> str:
    """A row's name in a comparison, or else its file's."""
    return result.get("name") or result["file"]


def interval_of(result: Result, metric: str) -> Sequence[float] | None:
    """The metric's 95% interval or, for MAUVE, its spread over seeds."""
    return result.get("intervals", {}).get(metric) or result.get(f"{metric}_spread")


def has(results: Sequence[Result], metric: str) -> bool:
    """Whether any row has a figure for the metric."""
    return any(result.get(metric) is not None for result in results)


def headline_of(results: Sequence[Result]) -> tuple[str, str]:
    """The metric that ranks these rows, and its name in a sentence."""
    return next((each for each in _HEADLINES.items() if has(results, each[0])), ("", ""))


def grouped(results: Sequence[Result], key: str) -> dict[Any, list[Result]]:
    """The rows by what they have under a key, in the order of first appearance."""
    groups: dict[Any, list[Result]] = {}
    for result in results:
        groups.setdefault(result.get(key), []).append(result)
    return groups


def _cell(value: float | None, interval: Sequence[float] | None, column: Column) -> Cell:
    if value is None:
        return Cell("")
    text = format(value, column.style)
    if interval:
        low, high = (format(bound, column.style) for bound in interval)
        if low != high:
            text += f" [{low}, {high}]"
    return Cell(text, value, interval)


def _metric_cell(result: Result, metric: str, column: Column) -> Cell:
    return _cell(result.get(metric), interval_of(result, metric), column)


def _kl_cells(result: Result, results: Sequence[Result]) -> Iterator[tuple[Column, Cell]]:
    """What the goal rate cost. A dash shows that the cost is unknown, not that it is nothing."""
    cell = _metric_cell(result, "kl", KL)
    if cell.value is not None and result.get("kl_is_bound"):
        cell = cell._replace(text=f"{AT_MOST} {cell.text}", is_bound=True)
    if has(results, "kl") or has(results, "goal_rate"):
        yield KL, cell if cell.text else Cell(ABSENT)
    if has(results, "kl"):
        candidates = result.get("kl_candidates")  # None stands for the whole vocabulary.
        text = ABSENT if cell.value is None else str(candidates or "all")
        yield KL_CANDIDATES, Cell(text, None if cell.value is None else candidates)


def _gain_cell(result: Result, metric: str, column: Column) -> tuple[Column, Cell]:
    heading = f"{column.heading.removesuffix(' %')} gain"
    paired = Column(heading, f"+{column.style}", "over the baseline row, prompt by prompt")
    gain = result.get("versus", {}).get(metric, {})
    return paired, _cell(gain.get("difference"), gain.get("interval"), paired)


def _cells(result: Result, results: Sequence[Result]) -> Iterator[tuple[Column, Cell]]:
    yield METHOD, Cell(name_of(result))
    with_gains = ["goal_rate", "judge_rate"] + ([] if "goal_rate" in result else ["reward"])
    for metric, column in _METRICS.items():
        yield column, _metric_cell(result, metric, column)
        published = Column(f"{column.heading} published", "g", "the paper's figure, at its scale")
        yield published, _cell(result.get("published", {}).get(metric), None, published)
        if column == GOAL:
            yield from _kl_cells(result, results)
        if metric in with_gains:
            yield _gain_cell(result, metric, column)
    parts = dict.fromkeys(key for each in results for key in each if key.startswith("reward/"))
    for part in parts:
        column = Column(part, ".2f", "one part of the reward")
        yield column, _metric_cell(result, part, column)
    yield _CONSULTS, Cell(result.get("consults_reward", ""))
    counts = [f"{model} {count:.1f}" for model, count in result.get("rows_per_token", {}).items()]
    yield _POSITIONS, Cell(", ".join(counts))


def table_cells(results: Sequence[Result]) -> list[dict[Column, Cell]]:
    """Each result's cells. A column that no result has is left out."""
    rows = [dict(_cells(result, results)) for result in results]
    filled = {column for row in rows for column, cell in row.items() if cell.text}
    columns = [column for column in dict.fromkeys(chain(*rows)) if column in filled]
    return [{column: row.get(column, Cell("")) for column in columns} for row in rows]
