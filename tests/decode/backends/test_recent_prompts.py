"""Prompts that begin as a recent one did read less, and give the same."""

import pytest
import torch

from tests.support import tiny
from valuetree.decode.backends.tree import TreeMode, TreeRunner
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Node


def remembering(model, room, mode=TreeMode()):  # noqa: B008
    runner = TreeRunner(model, mode=mode)
    runner.remember_prompts(room)
    return runner


def tokens_read(runner, ids, salt=""):
    before = runner.counters.prefill
    runner.run([Node.root(Task(ids, 2, cache_salt=salt)).prefix])
    return runner.counters.prefill - before


@pytest.mark.parametrize("kind", ["gpt2", "mistral", "gemma2"])
def test_remembered_starts_change_no_logit(kind, mode):
    model = tiny.language_model(kind)
    runner = remembering(model, 1000, mode)
    text = torch.randint(6, tiny.VOCABULARY, (100,)).tolist()
    # Each prompt, and how many of its tokens must be read.
    prompts = [
        (text[:20], 20),
        ([*text[:12], 1, 1], 2),
        (text[:90], 70),
        ([*text[:80], 1, 1, 1], 3),
        (text[:70], 0),
        ([*text[:40], 1], 1),
    ]
    for ids, unread in prompts:
        runner.rest()
        before = runner.counters.prefill
        root = Node.root(Task(ids, 2))
        last = runner.logits([root.prefix, root.child(5).prefix])
        found = torch.cat([*runner.prompt_logits(root.prefix), last])
        assert runner.counters.prefill - before == unread
        expected = model(torch.tensor([[*ids, 5]])).logits[0]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_the_prompt_used_longest_ago_makes_room():
    runner = remembering(tiny.language_model("gpt2"), 25)
    first, second, third = ([token] * 10 for token in (1, 2, 3))
    order = [first, second, first, third, first, second]
    assert [tokens_read(runner, ids) for ids in order] == [10, 10, 0, 10, 0, 10]
    assert [tokens_read(runner, [4] * 40) for _ in range(2)] == [40, 15]
    assert runner.bytes_held == 0


def test_only_prompts_with_one_salt_share():
    runner = remembering(tiny.language_model("gpt2"), 100)
    salts = ["a", "a", "b", None, None]
    assert [tokens_read(runner, [1] * 10, salt) for salt in salts] == [10, 0, 10, 10, 10]


def test_nan_is_not_kept():
    model = tiny.language_model("llama")
    model.get_input_embeddings().weight.data[9] = torch.nan
    runner = remembering(model, 100)
    tokens_read(runner, [1] * 10 + [9])
    assert tokens_read(runner, [1] * 10) == 10


def test_a_remembered_start_counts_as_held_while_a_search_uses_it():
    runner = remembering(tiny.language_model("gpt2"), 100)
    tokens_read(runner, [1] * 20)
    assert runner.pool.positions == 0
    root = Node.root(Task([1] * 20, 2))
    runner.run([root.prefix])
    assert runner.pool.positions == 20
