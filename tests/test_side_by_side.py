"""`Decoder.show`."""

import re

import pytest
from rich.console import Console
from rich.jupyter import _render_segments
from rich.text import Text

from tests.support import tiny
from valuetree import Decoder

SETTINGS = {"max_new_tokens": 12, "ban_eos": True, "stop": "\n"}


@pytest.fixture(autouse=True)
def terminal(monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "COLUMNS": "200"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("NO_COLOR", raising=False)


def test_it_prints_plain_beside_tinted_text_with_the_kl(assets, capsys):
    decoder = Decoder(assets.llama, proxy="prompt:be glad")
    [row] = decoder.decode(["we saw"], dial=3, kl=True, **SETTINGS)
    [plain] = Decoder(assets.llama).generate(["we saw"], **SETTINGS)
    capsys.readouterr()
    decoder.show("we saw", dial=3, **SETTINGS)
    heading, _, line = Text.from_ansi(capsys.readouterr().out).split()
    assert f"KL {row['kl']:.1f} nats" in heading
    assert [line.plain[:100].strip(), line.plain[100:].strip()] == [
        plain.strip(),
        row["completion"].strip(),
    ]
    assert plain != row["completion"]
    assert line.spans
    assert all(span.start >= 100 and span.style.bgcolor for span in line.spans)

    decoder.show("we saw", dial=0, **SETTINGS)
    *_, line = Text.from_ansi(capsys.readouterr().out).split()
    assert (line.plain.count(plain), line.spans) == (2, [])


def test_in_a_notebook_text_stays_text(monkeypatch):
    tokenizer = tiny.tokenizer()
    hostile = "<b>[red]\x1b"
    model = tiny.language_model("llama")
    monkeypatch.setattr("valuetree.decode.text.task.Task.completion", lambda *_: hostile)
    monkeypatch.setattr("valuetree.side_by_side.Console", lambda: Console(force_jupyter=True))
    shown = []
    monkeypatch.setattr("rich.jupyter.display", lambda segments, text: shown.extend(segments))
    Decoder(model, tokenizer).show("a", max_new_tokens=1)
    html = re.sub("</?(span|pre)[^>]*>", "", _render_segments(shown))
    assert html.count("&lt;b&gt;[red]\\x1b") == 2
