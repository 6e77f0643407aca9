"""The page at `/`, in a real browser."""

import pytest
from playwright.sync_api import expect

from tests.support import tiny
from tests.support.browser import DESKTOP, HOSTILE, PHONE, chromium
from tests.support.serving import serving
from valuetree.decode.methods.sample import Sample

expect.set_options(timeout=60_000)  # The default of 5 s is too little on a busy machine.
PROXIES = {"warm": "prompt:be warm", "brief": "prompt:be brief"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tokenizer = tiny.byte_level()
    tokenizer.chat_template = tiny.TEMPLATE
    model = tiny.language_model("llama", vocab_size=len(tokenizer), max_position_embeddings=256)
    folder = tiny.save(model, tmp_path_factory.mktemp("playground"), tokenizer)
    with serving(model=folder, proxy=PROXIES, dial={"brief": 0.5}, api_key="right") as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def visit(browser, server):
    """Opens the page with the key, and fails on any error of its script or request elsewhere."""
    problems = []
    pages = []

    def open_page(served=server, phone=False):
        page = browser.new_page(**(PHONE if phone else DESKTOP))
        pages.append(page)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda sent: sent.url.startswith(served.root) or problems.append(sent))
        page.goto(served.root)
        if served is server:
            page.fill("#key", "right")
            page.press("#key", "Enter")
        page.fill("#length", "8")
        return page

    yield open_page
    for page in pages:
        page.close()
    assert problems == []


def written(page, prompt=None):
    if prompt:
        page.fill("#prompt", prompt)
        page.click("#write")
    expect(page.locator("#answers")).to_have_attribute("aria-busy", "false")
    return page.locator("#answers .text").all_text_contents()


def test_it_shows_what_the_api_gives_with_each_tokens_tint_and_the_kl(visit, served):
    page = visit(served)
    plain, steered = written(page, "we saw")
    body = {"messages": [{"role": "user", "content": "we saw"}], "seed": 0, "max_tokens": 8}
    [expected] = served.ask(**body, return_kl=True)["choices"]
    assert steered == expected["message"]["content"]
    assert plain == served.ask(**body, model="unsteered")["choices"][0]["message"]["content"]
    assert f"KL {expected['kl']:.1f} nats" in page.inner_text("#steered h3")
    colours = page.eval_on_selector_all(
        "#steered .text span", "spans => spans.map(span => span.style.backgroundColor)"
    )
    raised = [colour.startswith("rgba(45, 130, 210") for colour in colours]
    assert raised == [each >= 0 for each in expected["log_ratios"]]
    depths = [float(colour.rpartition(",")[2][:-1]) for colour in colours]
    assert depths == pytest.approx(
        [0.52 * min(abs(each) / 3, 1) for each in expected["log_ratios"]], abs=0.01
    )
    assert max(depths) > 0.02


def test_each_dial_has_a_slider_and_at_zero_both_texts_are_one(visit):
    page = visit()
    sliders = page.locator("#dials input")
    assert page.locator("#dials label").all_inner_texts() == ["warm\n1", "brief\n0.5"]
    page.fill("#prompt", "hello")
    sliders.first.fill("3")
    plain, steered = written(page)
    assert plain != steered
    for slider in sliders.all():
        slider.fill("0")
    assert written(page) == [plain, plain]
    assert "KL 0.0 nats" in page.inner_text("#steered h3")


def test_it_needs_the_key_and_tells_nothing_without_it(visit, server):
    page = visit()
    page.reload()
    page.fill("#key", "wrong")
    page.press("#key", "Enter")
    expect(page.locator("#problem")).to_contain_text("key is missing or wrong")
    expect(page.locator("#ask")).to_be_hidden()
    assert "be warm" not in page.content()


def test_on_a_phone_text_stays_text_and_within_the_screen(visit, server, monkeypatch):
    server.script(monkeypatch, Sample, HOSTILE + "x" * 60)
    page = visit(phone=True)
    page.fill("#length", "")
    shown = (HOSTILE + "x" * 60).replace("\x1b", "\\u001b")
    assert written(page, HOSTILE) == [shown, shown]
    assert page.evaluate("[window.hacked, document.images.length]") == [None, 0]
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    page.fill("#length", "9999")
    written(page, "hello")
    expect(page.locator("#problem")).to_contain_text("maximum context length")
