"""The report in a real browser."""

import csv
import json
import shutil

import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from tests.support import tiny
from valuetree.cli import main

pytestmark = pytest.mark.xdist_group("browser")
HOSTILE = '</script><img src=x onerror="window.hacked=1">\x1b[31m[bold]<!--'


@pytest.fixture(scope="module")
def results(run, assets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    (folder / "prompts.json").write_text(
        json.dumps(["the cat", HOSTILE, "=1+1", *tiny.PROMPTS[1:]])
    )
    methods = [
        {"name": "<b>plain</b>", "method": "sample"},
        {"name": "search", "method": "mcts", "simulations": [4, 9]},
        {"method": "guided"},
        {"name": "rerank", "method": "best-of-n", "guide": "reward"},
    ]
    shared = {"fluency_model": assets.gpt2, "samples": 2, "ban_eos": True, "goal_threshold": 0.5}
    (folder / "my.yaml").write_text(yaml.safe_dump({"compare": {"methods": methods, **shared}}))
    flags = f"--config {folder}/my.yaml --prompts {folder}/prompts.json --output_dir {folder}"
    assert main(["compare", "--checkpoint", str(run), *flags.split()]) == 0
    return folder


@pytest.fixture
def visit():
    """Opens a page, and fails on any console error and any request but the file's own."""
    found = map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])
    chromium = next(filter(None, found), None)
    if chromium is None:
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        problems = []

        def note_error(message):
            if message.type == "error":
                problems.append(message.text)

        def note_request(request):
            if not request.url.endswith("/report.html"):
                problems.append(request.url)

        def open_page(path):
            page.goto(path.as_uri())
            return page

        page.on("console", note_error)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", note_request)
        yield open_page
        assert problems == []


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
    against_kl = page.locator("figcaption:text-is('Goal rate against KL')").count()
    expect(page.locator(".plot.js-plotly-plot")).to_have_count(12 + against_kl)
    assert (
        page.locator("#results tbody th").first.inner_text()
        == page.locator(".legendtext").first.text_content()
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
    assert all(page.locator("#results thead small").all_inner_texts()[1:])
    page.click("#results thead button:text-is('reward')")
    ranked = sorted(stored, key=lambda each: -each["reward"])
    assert page.locator("#results tbody th").all_inner_texts() == [each["name"] for each in ranked]

    listener = "(event) => (window.text = event.clipboardData.getData('text/plain'))"
    page.evaluate(f"window.addEventListener('copy', {listener})")
    page.click("[data-copy=sheet]")
    sheet = page.evaluate("window.text")
    rows = list(csv.DictReader(sheet.splitlines(), delimiter="\t"))
    assert [float(row["reward"]) for row in rows] == pytest.approx(
        [each["reward"] for each in ranked], abs=1e-4
    )
    for form, ending in (("markdown", " |"), ("latex", r"\end{tabular}")):
        page.click(f"[data-copy={form}]")
        assert page.evaluate("window.text").endswith(ending)
    page.evaluate("getSelection().selectAllChildren(document.getElementById('results'))")
    page.keyboard.press("Control+C")
    assert page.evaluate("window.text") == sheet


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


def test_the_explorer_works_by_keyboard_and_shows_guided(results, visit):
    page = visit(results / "report.html")
    token = (
        page.locator(".prompt")
        .first.locator(".methods > div:has(h3:text-is('guided')) .searched")
        .nth(3)
    )
    token.press("Enter")
    assert page.locator("#tree th").all_inner_texts() == ["token", "prior", "advantage", "chance"]
    page.focus("#later")
    for key, place in (("Enter", 5), ("Enter", 5), ("ArrowLeft", 4)):
        page.keyboard.press(key)
        assert page.inner_text("#explorer-title") == f"guided: token {place} of 5"
        expect(page.locator("#later")).to_be_focused()
    page.keyboard.press("Escape")
    expect(token).to_be_focused()


def test_a_method_has_one_colour_and_the_page_has_dark_and_print_styles(results, visit):
    page = visit(results / "report.html")
    colours = {}
    data = json.loads(page.text_content("#data"))
    charts = [chart for section in data["sections"].values() for chart in section]
    for trace in (trace for chart in charts for trace in chart["data"]):
        colours.setdefault(trace["name"], set()).add(trace["line"]["color"])
    own = {method["name"]: method["colour"] for method in data["methods"]}
    assert (colours["guided"], colours["search"]) == (
        {own["guided"]},
        {own["search simulations=4"]},
    )
    assert any(name.startswith("no critic") for name in colours)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(21, 24, 30)")
    page.emulate_media(media="print")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    expect(page.locator("nav")).to_be_hidden()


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
    (tmp_path / "many.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shutil.copy(
        results / "generations/b-plain-b.jsonl.meta.json", tmp_path / "many.jsonl.meta.json"
    )
    cli("report", tmp_path)
    page = visit(tmp_path / "report.html")
    page.click("#next")
    assert page.locator("#page").inner_text() == "2 of 500"
    assert page.locator("#prompts *").count() < 300
    page.fill("#filter", "9999 TEXT")
    assert page.locator(".prompt > .text").all_inner_texts() == ["prompt 2499."]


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
    cells = page.locator("#results tbody td:nth-child(3)")
    page.click("#results thead button:text-is('kl')")
    assert cells.all_inner_texts() == ["18.0", "9.0", "≤ 1.4", "0.0", "–"]
    page.click("#results thead button:text-is('kl')")
    assert cells.all_inner_texts() == ["0.0", "≤ 1.4", "9.0", "18.0", "–"]


def test_the_report_replaces_only_a_report(cli, tmp_path):
    assert "holds no results" in cli.fails("report", tmp_path)
    (tmp_path / "report.html").write_text("mine")
    assert "not a report of ours" in cli.fails("report", tmp_path)
