"""Configs as people write them."""

import pytest

from valuetree import ValuetreeError
from valuetree.config.layers import layered, load_config, values_for
from valuetree.train.settings import PpoSettings


def test_yaml_as_people_write_it(tmp_path):
    text = "extends: demo\r\nlearning_rate: 1e-4\r\nsteps: 3\r\nseed: 010\r\n"
    text += "train:\r\n  lora: no\r\n"
    (tmp_path / "my.yaml").write_bytes(text.encode("utf-16"))
    values = layered(
        values_for("train", load_config(str(tmp_path / "my.yaml"))),
        {"output_dir": "x"},
    )
    settings = PpoSettings.parse(values)
    assert (
        settings.learning_rate,
        settings.steps,
        settings.lora,
        settings.seed,
        settings.ban_eos,
    ) == (
        1e-4,
        3,
        False,
        10,
        True,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stpes: 3", "did you mean steps"),
        ("train:\n  learning-rate: 1", "under train: .*did you mean learning_rate"),
        ("steps: 3\nsteps: 4", "line 2: steps is set twice"),
        ("train:\n\tsteps: 3", "line 2"),
        ("- steps", "key: value"),
        ("extends: my.yaml", "extends itself"),
        ("steps: !!python/object/apply:os.getpid []", "line 1"),
    ],
)
def test_a_bad_config_is_named(tmp_path, text, message):
    (tmp_path / "my.yaml").write_text(text)
    with pytest.raises(ValuetreeError, match=message):
        load_config(str(tmp_path / "my.yaml"))


@pytest.mark.parametrize("text", ["seed: " + "[" * 5000, "seed: *missing", "? [a]\n: b"])
def test_yaml_that_breaks_the_parser_gets_one_line(tmp_path, text):
    (tmp_path / "my.yaml").write_text(text)
    with pytest.raises(ValuetreeError, match=r"my\.yaml"):
        load_config(str(tmp_path / "my.yaml"))
