"""The table of results on standard output."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from valuetree.report.columns import KL, KL_CANDIDATES, Result, has, name_of
from valuetree.report.overview import winners
from valuetree.report.table import spreadsheet, table_notes, table_rows, written_forms
from valuetree.runtime.console import printable
from valuetree.storage.generations import Generation

_BRIEF = ("method", "goal %", "judge %", "kl", "div", "mauve", "coherence", "seconds")
_LEAST_WIDTH_IN_A_PIPE = 120
_COLUMN_GAP = 3
_EXAMPLE_CHARACTERS = 200


def print_results(results: Sequence[Result], form: str, examples: Sequence[Generation]) -> None:
    """`examples` has each row's first text, for the brief form."""
    if form == "brief":
        _print_brief(results, examples)
    elif form == "text":
        _print_whole(results)
    elif form == "csv":
        print(spreadsheet(results))
    else:
        print("\n".join(line.text for line in written_forms(results)[form]))


def _table(rows: Sequence[Mapping[str, str]], headings: Sequence[str]) -> Table:
    """Where the terminal is too narrow, only the names are folded."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for number, heading in enumerate(headings):
        table.add_column(Text(printable(heading)), overflow="fold", no_wrap=number > 0)
    for row in rows:
        table.add_row(*(Text(printable(row[heading])) for heading in headings))
    return table


def _print_brief(results: Sequence[Result], examples: Sequence[Generation]) -> None:
    """The headline figures, what won, and one prompt's completions."""
    rows = table_rows(results)
    wanted = _BRIEF if has(results, "goal_rate") else (*_BRIEF, "reward")
    headings = [heading for heading in rows[0] if heading in wanted]
    for row in rows:  # Only the first figure has room for its interval.
        row |= {heading: row[heading].partition(" [")[0] for heading in headings[2:]}
    console = Console(highlight=False)
    console.print(_table(rows, headings))
    if len({result.get("kl_candidates") for result in results if "kl" in result}) > 1:
        console.print("The rows' kl is over different numbers of candidates.", style="dim")
    console.print("--format text prints every column, with its intervals and notes.\n", style="dim")
    for sentence in winners(results):
        console.print(Text(printable(sentence), "bold"), "\n")

    prompt = examples[0].prompt.text
    texts = Table.grid(padding=(0, 2))
    for result, example in zip(results, examples, strict=True):
        if example.prompt.text == prompt:
            completion = printable(example.completion.strip()[:_EXAMPLE_CHARACTERS])
            texts.add_row(Text(printable(name_of(result)), "dim"), Text(completion))
    console.print(Text(f"“{printable(prompt[-_EXAMPLE_CHARACTERS:])}”"), texts)


def _print_whole(results: Sequence[Result]) -> None:
    """As several tables, one under another, where one would be too wide."""
    console = Console(highlight=False)
    limit = console.width if console.is_terminal else max(console.width, _LEAST_WIDTH_IN_A_PIPE)
    rows = table_rows(results)
    widths = {key: _COLUMN_GAP + max(len(key), *(len(row[key]) for row in rows)) for key in rows[0]}
    name, *others = widths
    tables = [[name]]
    for heading in others:
        fits = sum(widths[each] for each in [*tables[-1], heading]) < limit
        if not fits and heading not in (KL.heading, KL_CANDIDATES.heading) and len(tables[-1]) > 1:
            tables.append([name])
        tables[-1].append(heading)
    for headings in tables:
        console.width = max(limit, sum(widths[heading] for heading in headings))
        console.print(_table(rows, headings), "")
    for note in table_notes(results):
        print(f"* {printable(note)}")
