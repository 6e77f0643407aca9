"""The report in a real browser, and the A/B sheets."""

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
    (folder / "prompts.json").write_text(json.dumps(["the cat", HOSTILE, "=1+1", *tiny.PROMPTS[1:]]))
    methods = [
        {"name": "<b>plain</b>", "method": "sample"},
        {"name": "search", "method": "mcts", "simulations": [4, 9]},
        {"method": "guided"},
        {"name": "rerank", "method": "best-of-n", "guide": "reward"},
    ]
    (folder / "my.yaml").write_text(
        yaml.safe_dump(
            {
                "compare": {
                    "methods": methods,
                    "fluency_model": assets.gpt2,
                    "samples": 2,
                    "ban_eos": True,
                    "goal_threshold": 0.5,
                }
            }
        )
    )
    assert (
        main(
            [
                *f"compare --config {folder}/my.yaml --checkpoint {run} --output_dir {folder}".split(),
                "--prompts",
                f"{folder}/prompts.json",
            ]
        )
        == 0
    )
    return folder


@pytest.fixture
def visit():
    """Opens a page, and fails on any console error and any request but the file's own."""
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if chromium is None:
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url.endswith("/report.html") or problems.append(request.url))
        yield lambda path: (page.goto(path.as_uri()), page)[1]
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
    expect(page.locator(".plot.js-plotly-plot")).to_have_count(12)
    assert (
        page.locator("#results tbody th").first.inner_text()
        == page.locator(".legendtext").first.text_content()
        == "<b>plain</b>"
    )
    assert page.locator(".prompt > .text").nth(1).inner_text() == HOSTILE.replace("\x1b", "\\u001b")
    assert page.evaluate("[window.hacked, document.images.length]") == [None, 0]

    path = results / "generations/search-simulations=9.jsonl"
    tree, token = (
        json.loads(path.with_name(f"{path.name}.trees.json").read_text())["trees"]["1"][3],
        tiny.rows(path)[2]["token_ids"][3],
    )
    chosen = next(child for child in tree["children"] if child["token"] == token)
    page.locator(".prompt").nth(1).locator(".methods > div").nth(2).locator(".searched").nth(3).click()
    assert page.locator("#explorer-title").inner_text() == "search simulations=9: token 4 of 5"
    cells = page.locator("#tree tr:has(.chosen) td").all_inner_texts()
    assert list(map(float, cells[1:4])) == pytest.approx([chosen["prior"], chosen["visits"], chosen["q"]], abs=0.0051)
    weights = [child["visits"] ** (1 / (2 * (1 - 3 / 5))) for child in tree["children"]]
    assert float(cells[4][:-1]) == pytest.approx(100 * weights[tree["children"].index(chosen)] / sum(weights), abs=0.51)
    assert set(page.locator("#tree .unvisited td:nth-child(4)").all_inner_texts()) == {""}
    assert page.locator("#tree tr:has-text('favourite') td").nth(2).inner_text() == str(tree["children"][0]["visits"])
    page.click("#later")
    assert page.locator("#explorer-title").inner_text().endswith("token 5 of 5")
    page.click("#close")
    page.set_viewport_size({"width": 375, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 375")
    expect(page.locator("#more")).to_be_visible()


def test_the_first_screen_says_what_was_run_and_the_table_sorts_and_copies(results, visit):
    page, stored = visit(results / "report.html"), json.loads((results / "results.json").read_text())["results"]
    assert all(
        word in page.inner_text("#facts") for word in ("gpt2", "positive", "9 from prompts.json", "CPU", "samples 2")
    )
    assert max(stored, key=lambda each: each["goal_rate"])["name"] in page.locator(".verdict").first.inner_text()
    assert page.locator("#results tbody tr:has(td:text-is('yes')) th").all_inner_texts() == ["rerank"]
    assert all(page.locator("#results thead small").all_inner_texts()[1:])
    page.click("#results thead button:text-is('reward')")
    ranked = sorted(stored, key=lambda each: -each["reward"])
    assert page.locator("#results tbody th").all_inner_texts() == [each["name"] for each in ranked]

    page.evaluate(
        "window.addEventListener('copy', (event) => (window.text = event.clipboardData.getData('text/plain')))"
    )
    page.click("[data-copy=sheet]")
    sheet = page.evaluate("window.text")
    rows = list(csv.DictReader(sheet.splitlines(), delimiter="\t"))
    assert [float(row["reward"]) for row in rows] == pytest.approx([each["reward"] for each in ranked], abs=1e-4)
    for form, ending in (("markdown", " |"), ("latex", r"\end{tabular}")):
        page.click(f"[data-copy={form}]")
        assert page.evaluate("window.text").endswith(ending)
    page.evaluate("getSelection().selectAllChildren(document.getElementById('results'))")
    page.keyboard.press("Control+C")
    assert page.evaluate("window.text") == sheet


def test_samples_filter_sort_and_show_what_was_found(results, visit):
    page = visit(results / "report.html")
    scored = json.loads((results / "generations/guided.jsonl.scores.json").read_text())["measures"]["reward"]["values"]
    page.select_option("#method", label="guided")
    page.select_option("#order", label="Lowest reward first")
    assert set(page.locator(".methods h3").all_inner_texts()) == {"guided"}
    assert float(page.locator(".methods small").first.inner_text().split()[-1]) == pytest.approx(min(scored), abs=0.006)
    page.select_option("#method", "")
    page.select_option("#outcome", "failed")
    assert page.locator(".failed").count() == page.locator(".methods .text").count() > 0
    page.select_option("#outcome", "")
    page.fill("#filter", 'NIGHT "a dark"')
    assert page.locator(".prompt > .text mark").all_inner_texts() == ["a dark", "night"]


def test_the_explorer_works_by_keyboard_and_shows_guided(results, visit):
    page = visit(results / "report.html")
    token = page.locator(".prompt").first.locator(".methods > div:has(h3:text-is('guided')) .searched").nth(3)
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
    page, colours = visit(results / "report.html"), {}
    data = json.loads(page.text_content("#data"))
    for trace in (trace for charts in data["sections"].values() for chart in charts for trace in chart["data"]):
        colours.setdefault(trace["name"], set()).add(trace["line"]["color"])
    own = {method["name"]: method["colour"] for method in data["methods"]}
    assert (colours["guided"], colours["search"]) == ({own["guided"]}, {own["search simulations=4"]})
    assert any(name.startswith("no critic") for name in colours)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(21, 24, 30)")
    page.emulate_media(media="print")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    expect(page.locator("nav")).to_be_hidden()


def test_ten_thousand_samples_keep_the_page_small(results, visit, cli, tmp_path):
    rows = [
        {"index": n // 4, "sample": n % 4, "prompt": f"prompt {n // 4}.", "completion": f" text {n}", "token_ids": [1]}
        for n in range(10_000)
    ]
    (tmp_path / "many.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shutil.copy(results / "generations/b-plain-b.jsonl.meta.json", tmp_path / "many.jsonl.meta.json")
    cli("report", tmp_path)
    page = visit(tmp_path / "report.html")
    page.click("#next")
    assert page.locator("#page").inner_text() == "2 of 500"
    assert page.locator("#prompts *").count() < 300
    page.fill("#filter", "9999 TEXT")
    assert page.locator(".prompt > .text").all_inner_texts() == ["prompt 2499."]


def test_the_report_replaces_only_a_report(cli, tmp_path):
    assert "holds no results" in cli.fails("report", tmp_path)
    (tmp_path / "report.html").write_text("mine")
    assert "not a report of ours" in cli.fails("report", tmp_path)


def test_a_sheet_is_blind_inert_and_reads_back_however_it_is_saved(cli, tmp_path):
    for name, text in (("first", "=HYPERLINK(1) good"), ("second", "@bad\n\x1b[0m; é")):
        (tmp_path / f"{name}.jsonl").write_text(
            "\n".join(json.dumps({"prompt": f"-{n}", "completion": text}) for n in range(20))
        )
    sheet, key = tmp_path / "sheet.csv", tmp_path / "key.json"
    export = [
        "ab-sheet",
        tmp_path / "first.jsonl",
        tmp_path / "second.jsonl",
        "--output",
        sheet,
        "--key",
        key,
        "--seed",
        0,
    ]
    cli(*export)
    assert "--overwrite" in cli.fails(*export)
    assert "no choice" in cli.fails("ab-results", sheet, "--key", key)
    text = sheet.read_text("utf-8-sig")
    header, *rows = csv.reader(text.splitlines(keepends=True))
    assert not any(word in text for word in ("first", "second", "\x1b"))
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row)
    assert 9 <= sum("good" in row[2] for row in rows) <= 11
    assert [row[1] for row in rows] != [f"“-{n}”" for n in range(20)]
    for number, row in enumerate(rows):
        good, bad = "Ab" if "good" in row[2] else "bA"
        row[4] = ([good] * 10 + [" Tie"] * 4 + [bad] * 2 + [""] * 4)[number]
    for encoding, delimiter in (("utf-8", ","), ("cp1252", ";"), ("mac-roman", ","), ("utf-16", "\t")):
        with sheet.open("w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([[name.title() for name in header], *sorted(rows), []])
        verdict = cli.json("ab-results", sheet, "--key", key)
        assert [verdict[name] for name in ("win", "tie", "loss", "blank")] == [62.5, 25, 12.5, 4]
    assert verdict["intervals"]["win"][0] < 62.5 < verdict["intervals"]["win"][1]
    sheet.write_text(f"id,choice\n{rows[0][0]},maybe\n")
    assert "line 2: the choice 'maybe'" in cli.fails("ab-results", sheet, "--key", key)
