"""The report in a real browser."""

import contextlib
import csv
import json
import shutil
from math import log

import pytest
from playwright.sync_api import expect

from tests.report.conftest import drawn
from tests.support import tiny
from tests.support.browser import HOSTILE
from tests.support.paths import FIXTURES
from valuetree.cli import main
from valuetree.report.table import written_forms
from valuetree.runtime.files import without_local_folders

pytestmark = pytest.mark.xdist_group("browser")
OVERHANG = """cell => cell.getBoundingClientRect().right
    - cell.closest(".scroll").getBoundingClientRect().right - 1"""
SELECT = """selectors => {
    const [first, last] = selectors.map(selector => document.querySelector(selector));
    getSelection().setBaseAndExtent(first, 0, last, last.childNodes.length);
}"""
LISTEN_FOR_COPIES = """addEventListener("copy", (event) => {
    window.text = event.defaultPrevented ? event.clipboardData.getData("text/plain") : null;
})"""


def test_a_click_opens_that_tokens_tree_and_text_stays_text(results, visit):
    page = visit(results / "report.html")
    assert page.locator("h2").all_inner_texts() == [
        "Results",
        "Trade-offs",
        "Sweeps",
        "Training",
        "The critic's calibration",
        "Completions",
    ]
    against_seconds = drawn(page.locator("figure:has-text('against seconds') .plot"))
    assert (
        page.locator("#results tbody th").first.inner_text()
        == against_seconds.locator(".legendtext").first.text_content()
        == "<b>plain</b>"
    )
    assert page.locator(".prompt > .text").nth(1).inner_text() == HOSTILE.replace("\x1b", "\\u001b")
    assert page.evaluate("[window.hacked, document.images.length]") == [None, 0]

    path = results / "generations/search-simulations=9.jsonl"
    tree = json.loads(path.with_name(f"{path.name}.trees.json").read_text())["trees"]["1"][3]
    token = tiny.rows(path)[2]["token_ids"][3]
    chosen = next(child for child in tree["children"] if child["token"] == token)
    column = page.locator(".prompt").nth(1).locator(".methods > div").nth(2)
    column.locator(".searched").nth(3).click()
    assert page.locator("#explorer-title").inner_text() == "search simulations=9: token 4 of 5"
    cells = page.locator("#tree tr:has(.chosen) td").all_inner_texts()
    figures = [chosen["prior"], chosen["visits"], chosen["q"]]
    assert list(map(float, cells[1:4])) == pytest.approx(figures, abs=0.0051)
    weights = [child["visits"] ** (1 / (2 * (1 - 3 / 5))) for child in tree["children"]]
    chance = weights[tree["children"].index(chosen)] / sum(weights)
    assert float(cells[4][:-1]) == pytest.approx(100 * chance, abs=0.51)
    assert set(page.locator("#tree .unvisited td:nth-child(4)").all_inner_texts()) == {""}
    assert page.locator("#tree tr:has-text('favourite') td").nth(2).inner_text() == str(
        tree["children"][0]["visits"]
    )
    assert page.inner_text("#used") == (
        "Settings: simulations 9, c_puct 8, prior temperature 2, "
        "visit temperature at this token 0.8."
    )
    expect(page.locator("#steering")).to_be_hidden()
    page.click("#later")
    assert page.locator("#explorer-title").inner_text().endswith("token 5 of 5")
    page.click("#close")
    page.set_viewport_size({"width": 375, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 375")
    expect(page.locator("#more")).to_be_visible()


def test_the_first_screen_says_what_was_run_and_the_table_sorts_and_copies(results, visit):
    page = visit(results / "report.html")
    stored = json.loads((results / "results.json").read_text())["results"]
    assert all(
        word in page.inner_text("#facts")
        for word in ("gpt2", "positive", "9 from prompts.json", "CPU", "samples 2")
    )
    assert (
        max(stored, key=lambda each: each["goal_rate"])["name"]
        in page.locator(".verdict").first.inner_text()
    )
    assert page.locator("#results tbody tr:has(td:text-is('yes')) th").all_inner_texts() == [
        "rerank"
    ]
    assert page.inner_text("#task") == (
        "The task is to continue prompts such as “the cat”, and the goal is a score by "
        "classifier:classifier:positive of 0.5 or more."
    )
    assert all(page.locator("#results thead small").all_inner_texts()[1:])
    page.click("#results thead button:text-is('reward')")
    ranked = sorted(stored, key=lambda each: -each["reward"])
    assert page.locator("#results tbody th").all_inner_texts() == [each["name"] for each in ranked]

    page.evaluate(LISTEN_FOR_COPIES)
    page.click("[data-copy=sheet]")
    sheet = page.evaluate("window.text")
    rows = list(csv.DictReader(sheet.splitlines(), delimiter="\t"))
    assert [float(row["reward"]) for row in rows] == pytest.approx(
        [each["reward"] for each in ranked], abs=1e-4
    )
    notes = page.locator("ul.notes li").all_inner_texts()
    page.click("[data-copy=markdown]")
    table, listed = page.evaluate("window.text").split("\n\n")
    assert table.splitlines()[2].startswith(f"| {ranked[0]['name'][:3]}".replace("<", r"\<"))
    assert listed.replace("\\", "").splitlines() == [f"- {note}" for note in notes]
    page.click("[data-copy=latex]")
    by_reward = written_forms([without_local_folders(each) for each in ranked])["latex"]
    copied = page.evaluate("window.text").splitlines()
    pairs = zip(copied, by_reward, strict=True)
    assert all(text == line.text for text, line in pairs if line.row is not None)
    page.evaluate("getSelection().selectAllChildren(document.getElementById('results'))")
    page.keyboard.press("Control+C")
    assert page.evaluate("window.text") == sheet


def test_a_selection_is_copied_row_by_row(results, visit):
    page = visit(results / "report.html")
    page.evaluate(LISTEN_FOR_COPIES)
    page.click("[data-copy=sheet]")
    sheet = page.evaluate("window.text")
    names = page.locator("#results tbody th")
    start = names.nth(1).bounding_box()
    end = page.locator("#results tbody tr").nth(2).locator("td").nth(1).bounding_box()
    page.mouse.move(start["x"] + 2, start["y"] + 12)
    page.mouse.down()
    page.mouse.move(end["x"] + end["width"] - 2, end["y"] + 12)
    page.mouse.up()
    page.keyboard.press("Control+C")
    lines = sheet.splitlines()
    assert page.evaluate("window.text").splitlines() == [lines[0], *lines[2:4]]

    def copied(first, last):
        page.evaluate(SELECT, [first, last])
        page.keyboard.press("Control+C")
        return page.evaluate("window.text")

    assert copied("tbody tr", "tbody tr").splitlines() == lines[:2]
    note = page.locator("#notes li").first.inner_text()
    assert copied("tbody tr:last-child", "#notes li").splitlines() == [
        lines[0],
        lines[-1],
        "",
        note,
    ]
    assert copied("tbody td", "tbody td") is None
    assert copied("h1", "#notes li") is None  # The browser copies this, with a line for each row.
    own = page.evaluate("getSelection().toString()").splitlines()
    assert sum(line.count("\t") >= 10 for line in own) == len(lines)


def test_back_returns_to_the_page_and_the_order(results, visit):
    page = visit(results / "report.html")
    page.click("#results thead button:text-is('reward')")
    order = page.locator("#results tbody th").all_inner_texts()
    page.select_option("#order", label="Lowest reward first")
    page.click("#next")
    page.click("nav a")
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("#page")).to_have_text("page 2 of 2")
    expect(page.locator("#order")).to_have_value("1")
    assert page.locator("#results tbody th").all_inner_texts() == order


def test_samples_filter_sort_and_show_what_was_found(results, visit):
    page = visit(results / "report.html")
    scores = json.loads((results / "generations/guided.jsonl.scores.json").read_text())
    scored = scores["measures"]["reward"]["values"]
    page.select_option("#method", label="guided")
    page.select_option("#order", label="Lowest reward first")
    assert set(page.locator(".methods h3").all_inner_texts()) == {"guided"}
    assert float(page.locator(".methods small").first.inner_text().split()[-1]) == pytest.approx(
        min(scored), abs=0.006
    )
    page.select_option("#method", "")
    page.select_option("#outcome", "failed")
    assert page.locator(".failed").count() == page.locator(".methods .text").count() > 0
    page.select_option("#outcome", "")
    page.fill("#filter", 'NIGHT "a dark"')
    assert page.locator(".prompt > .text mark").all_inner_texts() == ["a dark", "night"]
    assert page.inner_text("#count") == "1 of 9 prompts matches, with 10 completions."

    page.fill("#filter", "“a dark” night")
    page.select_option("#method", label="guided")
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("#filter")).to_have_value("“a dark” night")
    expect(page.locator("#count")).to_have_text("1 of 9 prompts matches, with 2 completions.")
    assert page.locator(".prompt > .text mark").all_inner_texts() == ["a dark", "night"]
    assert page.locator(".methods h3").all_inner_texts() == ["guided"]
    page.fill("#filter", "“dark a”")
    assert page.inner_text("#count") == "0 of 9 prompts match, with 0 completions."


def test_the_explorer_works_by_keyboard_and_shows_guided(results, visit):
    page = visit(results / "report.html")
    token = (
        page.locator(".prompt")
        .first.locator(".methods > div:has(h3:text-is('guided')) .searched")
        .nth(3)
    )
    token.press("Enter")
    assert page.locator("#tree th").all_inner_texts() == ["token", "unsteered", "critic", "chance"]
    assert page.inner_text("#used") == "Settings: strength 8, temperature 1."
    page.focus("#later")
    for key, place in (("Enter", 5), ("Enter", 5), ("ArrowLeft", 4)):
        page.keyboard.press(key)
        assert page.inner_text("#explorer-title") == f"guided: token {place} of 5"
        expect(page.locator("#later")).to_be_focused()
    page.keyboard.press("Escape")
    expect(token).to_be_focused()


def test_the_explorer_shows_how_hard_guided_steered_and_opens_older_files(visit, cli, tmp_path):
    shutil.copytree(FIXTURES / "format-2", tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format-3", tmp_path, dirs_exist_ok=True)
    flags = "--model run/base --proxy proxy --method guided --prompts prompts.txt --temperature 0.7"
    with contextlib.chdir(tmp_path):
        explained = cli("decode", *flags.split(), "--output", "new.jsonl", "--explain").out
    cli("report", tmp_path)
    trees = json.loads((tmp_path / "new.jsonl.trees.json").read_text())["trees"]["0"]
    assert f"probability moved {trees[0]['moved']:.0%}" in explained
    page = visit(tmp_path / "report.html", phone=True)
    page.locator(".methods > div:has(h3:text-is('new')) .searched").first.tap()
    assert page.inner_text("#used") == (
        "Settings: strength 5, temperature 0.7, confidence 0.88, proxy strength 9."
    )
    bars = page.locator("#pushes button")
    heights = bars.evaluate_all("bars => bars.map(bar => bar.style.getPropertyValue('--share'))")
    moved = [100 * tree["moved"] for tree in trees]
    assert [float(height[:-1]) for height in heights] == pytest.approx(moved)
    bars.nth(2).tap()
    assert page.inner_text("#explorer-title") == "new: token 3 of 4"
    assert f"goal at {trees[2]['goal_chance']:.0%}" in page.inner_text("#push")
    assert f"{trees[2]['strength_share']:.0%} of its strength" in page.inner_text("#push")
    headings = page.locator("#tree th").all_text_contents()
    assert headings == ["token", "unsteered", "proxy", "goal", "P(goal)", "chance"]
    drawn_token = tiny.rows(tmp_path / "new.jsonl")[0]["token_ids"][2]
    [child] = [each for each in trees[2]["children"] if each["token"] == drawn_token]
    terms = map(float, page.locator("#tree tr:has(.chosen) td").all_text_contents()[2:4])
    assert sum(terms) / 0.7 == pytest.approx(log(child["chance"] / child["unsteered"]), abs=0.05)
    assert page.locator("#tree th").last.evaluate(OVERHANG) <= 0

    page.tap("#close")
    page.locator(".methods > div:has(h3:text-is('steered')) .searched").first.tap()
    assert "does not record" in page.inner_text("#push")
    assert page.locator("#tree th").all_inner_texts()[1:3] == ["prior", "advantage"]
    assert bars.count() == 0


def test_the_explorer_names_the_terms_of_several_proxies(visit, cli, tmp_path):
    for fixture in ("format-2", "format-3"):
        shutil.copytree(FIXTURES / fixture, tmp_path, dirs_exist_ok=True)
    flags = "--model run/base --proxy a=proxy --proxy b=proxy --dial b=0.5 --method guided"
    with contextlib.chdir(tmp_path):
        assert main(["decode", *flags.split(), "--prompt", "we", "--output", "two/new.jsonl"]) == 0
    cli("report", tmp_path / "two")
    page = visit(tmp_path / "two/report.html")
    page.locator(".searched").first.click()
    headings = page.locator("#tree th").all_inner_texts()
    assert headings[2:6] == ["proxy", "goal", "b proxy", "b goal"]
    assert "proxy strength a=9 b=4.5" in page.inner_text("#used")


def test_on_a_phone_a_swipe_scrolls_and_the_explorer_fits(results, visit):
    page = visit(results / "report.html", phone=True)
    plot = drawn(page.locator(".plot").first)
    ranges = "plot => [plot.layout.xaxis.range, plot.layout.yaxis.range]"
    before = plot.evaluate(ranges)
    top = page.evaluate("scrollY")
    touch = page.context.new_cdp_session(page)
    for kind, y in [("Start", 400), *(("Move", y) for y in range(380, 200, -20)), ("End", None)]:
        points = [{"x": 100 + y // 4, "y": y}] if y else []
        touch.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
    page.wait_for_function(f"() => scrollY > {top} + 100", timeout=5000)
    assert plot.evaluate(ranges) == before

    page.locator(".methods > div:has(h3:text-is('search simulations=9')) .searched").first.click()
    page.locator("#tree code").evaluate_all(
        "tokens => tokens.forEach(token => (token.textContent = 'responsibilities'))"
    )
    assert page.locator("#tree th:text-is('chance')").evaluate(OVERHANG) <= 0
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    page.locator("#tree tr").last.scroll_into_view_if_needed()
    expect(page.locator("#context")).not_to_be_in_viewport()
    for kept in ("#close", "#tree th:text-is('chance')"):
        expect(page.locator(kept)).to_be_in_viewport(ratio=0.9)
    page.tap("#close")

    page.locator(".prompt").nth(3).scroll_into_view_if_needed()
    expect(page.locator("#next")).to_be_in_viewport()
    page.tap("#next")
    expect(page.locator("#count")).to_be_in_viewport()


def test_a_method_has_one_colour_and_the_page_has_dark_and_print_styles(results, visit):
    page = visit(results / "report.html")
    colours = {}
    data = json.loads(page.text_content("#data"))
    panels = [panel for section in data["sections"].values() for panel in section]
    charts = [chart for panel in panels for chart in panel["charts"]]
    for trace in (trace for chart in charts for trace in chart["data"]):
        colours.setdefault(trace["name"], set()).add(trace["line"]["color"])
    own = {method["name"]: method["colour"] for method in data["methods"]}
    assert (colours["guided"], colours["search"]) == (
        {own["guided"]},
        {own["search simulations=4"]},
    )
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(21, 24, 30)")
    page.emulate_media(media="print")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    expect(page.locator("nav")).to_be_hidden()
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator(".plot.js-plotly-plot").count() == len(charts)


def test_ten_thousand_samples_keep_the_page_small(results, visit, cli, tmp_path):
    rows = [
        {
            "index": n // 4,
            "sample": n % 4,
            "prompt": f"prompt {n // 4}.",
            "completion": f" text {n}",
            "token_ids": [1],
        }
        for n in range(10_000)
    ]
    rows[0]["completion"] = " it's so"
    rows[4]["completion"] = " it’s so"
    (tmp_path / "many.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shutil.copy(
        results / "generations/b-plain-b.jsonl.meta.json", tmp_path / "many.jsonl.meta.json"
    )
    cli("report", tmp_path)
    page = visit(tmp_path / "report.html")
    page.click("#next")
    assert page.locator("#page").inner_text() == "page 2 of 500"
    assert page.locator("#prompts *").count() < 300
    page.fill("#filter", "9999 TEXT")
    assert page.locator(".prompt > .text").all_inner_texts() == ["prompt 2499."]
    for query in ("it's", "it’s"):
        page.fill("#filter", query)
        assert page.inner_text("#count") == "2 of 2500 prompts match, with 2 completions."


def test_the_page_names_no_local_folder(results, tmp_path):
    assert str(tmp_path.parent) not in (results / "report.html").read_text()


def test_kl_is_the_first_chart_and_rows_without_it_sort_last(results, visit, cli, tmp_path):
    stored = json.loads((results / "results.json").read_text())
    for result, kl in zip(stored["results"], [0.0, None, 9.0, 18.0, 1.4], strict=True):
        result |= {"kl": kl, "kl_is_bound": kl == 1.4, "kl_candidates": kl and 50}
        result["intervals"].pop("kl", None)
    (tmp_path / "results.json").write_text(json.dumps(stored))
    cli("report", tmp_path)
    page = visit(tmp_path / "report.html")
    assert page.locator("figcaption").first.inner_text() == "Goal rate against KL"
    labels = drawn(page.locator(".plot").first).locator(".annotation-text")
    expect(labels).to_have_text(["<b>plain</b>", "search", "guided", "rerank"])
    cells = page.locator("#results tbody td:nth-child(3)")
    page.click("#results thead button:text-is('kl')")
    assert cells.all_inner_texts() == ["18.0", "9.0", "≤ 1.4", "0.0", "–"]
    page.click("#results thead button:text-is('kl')")
    assert cells.all_inner_texts() == ["0.0", "≤ 1.4", "9.0", "18.0", "–"]


def test_the_report_replaces_only_a_report(cli, tmp_path):
    assert "holds no results" in cli.fails("report", tmp_path)
    (tmp_path / "report.html").write_text("mine")
    assert "not a report of ours" in cli.fails("report", tmp_path)
