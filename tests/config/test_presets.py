"""How a config's name finds its file."""

import pytest

from tests.support.paths import ROOT
from valuetree.config.layers import load_config
from valuetree.config.presets import presets
from valuetree.errors import ValuetreeError


def test_a_papers_preset_is_found_by_its_name_and_by_its_released_path(tmp_path):
    assert presets()["paper"].parent.name == "papers"
    expected = load_config("paper")
    released_path = str(ROOT / "configs/paper.yaml")
    assert load_config(released_path) == expected
    for name in ("paper", released_path):
        (tmp_path / "my.yaml").write_text(f"extends: {name}")
        assert load_config(str(tmp_path / "my.yaml")) == expected


def test_a_missing_parent_is_blamed_on_the_config_that_names_it(tmp_path):
    (tmp_path / "my.yaml").write_text("extends: papr")
    with pytest.raises(ValuetreeError, match=r"my\.yaml extends papr.*did you mean paper"):
        load_config(str(tmp_path / "my.yaml"))
