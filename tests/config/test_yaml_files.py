"""Configs as people type and save them."""

import pytest

from valuetree.config.yaml_files import read_yaml
from valuetree.errors import ValuetreeError


@pytest.fixture
def read(tmp_path):
    def written(text, encoding="utf-8"):
        (tmp_path / "my.yaml").write_bytes(text.encode(encoding))
        return read_yaml(tmp_path / "my.yaml")

    return written


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_editors_change_nothing(read, encoding):
    text = "---\r\ndecode:\r\n  system: |\r\n    Café\r\n    ok\r\n"
    assert read(text, encoding) == {"decode": {"system": "Café\nok\n"}}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("seed: 010", {"seed": "010"}),
        ("prompt: 2024-02-31", {"prompt": "2024-02-31"}),
        ("prompt: 12:30", {"prompt": "12:30"}),
        ("{method: sample, name: off}", {"method": "sample", "name": "off"}),
        ("{methods: [], baseline: 1.10}", {"methods": [], "baseline": "1.10"}),
        ("{method: sample, baseline: null}", {"method": "sample", "baseline": None}),
        ("stop: ---", {"stop": "---"}),
        ('stop: ["###", "\\n"]  # Two.', {"stop": ["###", "\n"]}),
        ("system: Be brief  # Or not.", {"system": "Be brief"}),
    ],
)
def test_a_value_is_read_as_it_looks(read, capsys, text, expected):
    assert read(text) == expected
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("stop: “Q”", "curly"),
        (r"block_end: '\n'", "a backslash and an n"),
    ],
)
def test_text_that_yaml_reads_otherwise_gets_a_warning(read, capsys, text, warning):
    read(text)
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("seed: 1\n---\nlimit: 2", "line 2: expected a single document"),
        ("train:\n\tsteps: 2", "line 2: indent with spaces"),
        ("seed:\xa01\nlimit: 2", "line 1: replace the no-break space"),
        ("```yaml\nseed: 1\n```", "line 1: remove the Markdown fence"),
        ("seed: 1\nstop: ###", "line 2: stop would end at the #"),
        ("stop:\n  - ### Human:", "line 2: stop would end at the #"),
        ("system: You are the #1 fan", "system would end at the #"),
        ("seed: !!int x", "my.yaml: invalid literal"),
        ("- seed", "key: value"),
    ],
)
def test_an_ambiguous_config_is_refused(read, text, message):
    with pytest.raises(ValuetreeError, match=message):
        read(text)
