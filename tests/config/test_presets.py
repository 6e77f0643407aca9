"""How a config's name finds its file."""

import pytest

from valuetree.config.layers import load_config
from valuetree.config.presets import presets
from valuetree.errors import ValuetreeError


def test_a_papers_preset_is_found_by_its_name(tmp_path):
    assert presets()["paper"].parent.name == "papers"
    (tmp_path / "my.yaml").write_text("extends: paper")
    assert load_config(str(tmp_path / "my.yaml")) == load_config("paper")


def test_a_missing_parent_is_blamed_on_the_config_that_names_it(tmp_path):
    (tmp_path / "my.yaml").write_text("extends: papr")
    with pytest.raises(ValuetreeError, match=r"my\.yaml extends papr.*did you mean paper"):
        load_config(str(tmp_path / "my.yaml"))
