"""Decoding says when a chat's answers do not fit."""

import valuetree
from tests.support import tiny
from valuetree.data.prompts import from_memory
from valuetree.decode.text.cut_off_warning import warn_if_cut_off
from valuetree.decode.text.task import Task


def test_it_takes_more_than_half_of_the_chats(capsys):
    [prompt] = from_memory([[{"role": "user", "content": "hi"}]])
    chat = Task([1], 7, prompt=prompt)
    half = [(chat, "length"), (chat, "stop"), (Task([1], 7), "length")]
    assert not warn_if_cut_off(half)
    assert warn_if_cut_off([*half, (chat, "length")])
    assert capsys.readouterr().err == (
        "warning: 67% of the chat answers were cut off at 7 tokens: raise --max_new_tokens\n"
    )


def test_a_decoder_warns_once_for_a_limit(assets, capsys):
    decoder = valuetree.Decoder(assets.gpt2)

    def warns(**settings):
        decoder.generate(tiny.PROMPTS, **{"chat": True, "max_new_tokens": 2} | settings)
        return "cut off" in capsys.readouterr().err

    assert not warns(chat=False)
    assert not warns(ban_eos=True)
    assert [warns(), warns(), warns(max_new_tokens=3)] == [True, False, True]


def test_a_streamed_answer_draws_the_warning(assets, cli):
    flags = ["--method", "sample", "--chat", "--max_new_tokens", 2]
    printed = cli("decode", "--model", assets.gpt2, "--prompt", "a", *flags)
    assert "the answer was cut off at 2 tokens" in printed.err
    assert printed.out.endswith("\n")
