"""The manual's pictures, taken from a report. It needs Chromium.

python benchmarks/pictures.py REPORT.html docs/goal-kl.png --charts "Goal rate against KL"
python benchmarks/pictures.py REPORT.html docs/search.png --explorer guided
"""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import Locator, Page, sync_playwright

DRAW_SIDE_BY_SIDE = """titles => {
    const charts = Object.values(data.sections).flat().flatMap(panel => panel.charts);
    const plots = titles.map(() => make("div", { className: "plot" }));
    const row = make("div", { id: "picture" }, ...titles.map((title, number) =>
        make("figure", {}, make("figcaption", {}, title), plots[number])));
    row.style = "display: grid; grid-auto-flow: column; grid-auto-columns: 1fr; padding: 8px";
    document.body.replaceChildren($("plotly"), row);
    const chartOf = title => charts.find(chart => chart.title === title);
    return Promise.all(titles.map((title, number) => draw(plots[number], chartOf(title))));
}"""


def charts(page: Page, titles: list[str]) -> Locator:
    """The charts with these titles, side by side."""
    known = page.locator("figcaption").all_text_contents()
    if not set(titles) <= set(known):
        raise SystemExit(f"the report's charts are: {'; '.join(known)}")
    page.set_viewport_size({"width": 160 + 400 * len(titles), "height": 800})
    page.evaluate(DRAW_SIDE_BY_SIDE, titles)
    return page.locator("#picture")


def explorer(page: Page, row: str, prompt: int) -> Locator:
    """The choice of the first token of a row's completion."""
    page.set_viewport_size({"width": 700, "height": 620})
    page.select_option("#method", label=row)
    page.locator(".prompt").nth(prompt).locator(".searched").first.click()
    return page.locator("#explorer")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("picture", type=Path)
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("--charts", nargs="+", metavar="TITLE")
    subject.add_argument("--explorer", metavar="ROW")
    parser.add_argument("--prompt", type=int, default=0, help="For the explorer: 0, 1 or 2.")
    asked = parser.parse_args()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(device_scale_factor=2)
        tab.goto(asked.report.resolve().as_uri())
        if asked.charts:
            charts(tab, asked.charts).screenshot(path=asked.picture)
        else:
            explorer(tab, asked.explorer, asked.prompt).screenshot(path=asked.picture)
