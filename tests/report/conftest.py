"""A comparison's report, and a real browser to read it in."""

import json
from contextlib import ExitStack
from functools import cache

import pytest
import yaml

from tests.support import tiny
from tests.support.browser import DESKTOP, HOSTILE, PHONE, chromium
from valuetree.cli import main


def drawn(plot):
    """A chart, once it has been scrolled to and drawn."""
    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    plot.locator(".xtick").first.wait_for(state="attached")
    return plot


@pytest.fixture(scope="session")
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


@pytest.fixture(scope="module")
def tab():
    """Gives the tab of a desktop or a phone. Tests share them, since a first visit is slow."""
    with chromium() as browser:
        yield cache(lambda phone: browser.new_page(**(PHONE if phone else DESKTOP)))


@pytest.fixture
def visit(tab):
    """Opens a page, and fails on any console error and any request but the file's own."""
    problems = []
    undo = ExitStack()

    def note_error(message):
        if message.type == "error":
            problems.append(message.text)

    def note_request(request):
        if not request.url.endswith("/report.html"):
            problems.append(request.url)

    listeners = {
        "console": note_error,
        "pageerror": lambda error: problems.append(error),
        "request": note_request,
    }

    def open_page(path, phone=False):
        page = tab(phone)
        undo.callback(page.goto, "about:blank")
        undo.callback(page.set_viewport_size, page.viewport_size)
        undo.callback(page.emulate_media, media="null", color_scheme="null")
        for event, listener in listeners.items():
            page.on(event, listener)
            undo.callback(page.remove_listener, event, listener)
        page.goto(path.as_uri())
        return page

    with undo:
        yield open_page
    assert problems == []
