"""What `--help` shows, and whose a flag is."""

import re

import pytest

from valuetree.cli import main
from valuetree.cli.commands import COMMANDS
from valuetree.cli.flags import settings_flags
from valuetree.cli.parser import VERBOSE, build_parser, flags_of
from valuetree.decode.methods.base import Method
from valuetree.runtime.settings import ChatSettings, Loading, Settings

PLUG_IN = '''
import valuetree

class Mine(valuetree.Method):
    """Takes my own way."""

    reach: int = 4
    """How far to look."""

    def decode(self, node, search):
        yield
'''


@pytest.fixture
def help_of(capsys):
    def read(*arguments):
        with pytest.raises(SystemExit):
            main([*arguments, "--help"])
        return capsys.readouterr().out

    return read


def flags_in(text):
    return re.findall(r"^  --(\w+)", text, re.MULTILINE)


def test_rare_commands_come_under_more_tools(help_of):
    common, rare = help_of().split("more tools:")
    assert "  decode " in common
    assert "  ab-sheet " in rare
    assert all(f"  {name} " in common + rare for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_every_setting_with_the_common_ones_first(help_of, name):
    shown = [flag for flag in flags_in(help_of(name)) if flag != "config"]
    common = COMMANDS[name].common.split()
    assert shown[: len(common)] == common
    assert set(shown) >= flags_of(name).keys()


def test_a_methods_flags_are_shown_only_when_it_is_named(help_of, tmp_path):
    assert not {"c_puct", "top_p"} & set(flags_in(help_of("decode")))
    search = flags_in(help_of("decode", "--method", "mcts"))
    assert search.index("c_puct") < search.index("device")
    assert "amateur" not in search
    assert "c_puct" in flags_in(help_of("decode", "--config", "demo"))
    assert "c_puct" in flags_in(help_of("compare", "--config", "demo"))
    (tmp_path / "mine.py").write_text(PLUG_IN)
    own = help_of("decode", "--method", f"{tmp_path}/mine.py:Mine")
    assert "Takes my own way." in own
    assert "How far to look. [4]" in own
    assert "reach" not in flags_in(help_of("decode"))


def test_a_plug_ins_field_keeps_its_flag():
    class Mine(Method):
        verbose: int = 0
        trees: list[str] | None = None

    words = ["decode", "--verbose", "2", "--trees", "oak", "ash"]
    flags, unknown = build_parser({"mine.py:Mine": Mine}).read(words)
    assert not unknown
    assert (flags["verbose"], flags["trees"]) == ("2", ["oak", "ash"])
    assert VERBOSE not in flags
    assert build_parser().read(["decode", "--verbose"])[0][VERBOSE] is True


def test_the_groups_of_composed_settings_become_groups_of_flags():
    class Whole(Settings):
        own: int = 0
        loading: Loading
        chat: ChatSettings

    flags = settings_flags([Whole], [Whole])
    assert flags.keys() == Whole.options().keys()
    assert flags["device"].heading == "how models are loaded"
    assert flags["chat"].heading == flags["stop"].heading != flags["own"].heading
