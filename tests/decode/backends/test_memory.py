import pytest
import torch

from tests.support import tiny
from valuetree.decode.backends.choose import verified
from valuetree.decode.backends.tree import runner as tree_runner
from valuetree.decode.backends.tree.memory import PromptMemory
from valuetree.decode.prefix import Node, Task
from valuetree.runtime.batching import sizes_for


def states(count, value=0.0):
    return {"hidden": torch.full((count, 1, 2), value)}


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "mistral", "gemma2"])
def test_remembered_starts_change_no_logit(kind, as_on_a_gpu, monkeypatch):
    sizes = sizes_for(torch.device("cpu"))._replace(launches_cost=as_on_a_gpu)
    monkeypatch.setattr(tree_runner, "sizes_for", lambda device: sizes)
    model = tiny.language_model(kind)
    runner = verified(model, backend="tree")
    runner.remember_prompts(1000)
    text = torch.randint(3, tiny.VOCABULARY, (100,)).tolist()
    # Each prompt, and how many of its tokens must be read.
    prompts = [
        (text[:20], 20),
        ([*text[:12], 1, 1], 2),
        (text[:90], 70),
        ([*text[:80], 1, 1, 1], 3),
        (text[:70], 1),
        ([*text[:40], 1], 1),
    ]
    for ids, unread in prompts:
        runner.clear()
        before = runner.counters.prefill
        root = Node.root(Task(ids, 2))
        last = runner.logits([root.prefix, root.child(5).prefix])
        found = torch.cat([*runner.prompt_logits(root.prefix), last])
        assert runner.counters.prefill - before == unread
        torch.testing.assert_close(
            found, model(torch.tensor([[*ids, 5]])).logits[0], atol=1e-4, rtol=0
        )


def test_the_prompt_used_longest_ago_makes_room():
    memory = PromptMemory(25)
    first, second, third = ([token] * 10 for token in (1, 2, 3))
    memory.keep(first, states(10))
    memory.keep(second, states(10))
    memory.recall(first)
    memory.keep(third, states(10))
    assert [memory.recall(ids)[0] for ids in (first, second, third)] == [10, 0, 10]
    memory.keep([4] * 40, states(40))
    assert memory.positions == memory.recall([4] * 40)[0] == 25


def test_a_longer_prompt_takes_the_place_of_its_start_and_nan_is_not_kept():
    memory = PromptMemory(100)
    for count in (10, 20, 15):
        memory.keep([1] * count, states(count))
    memory.keep([2] * 10, states(10, torch.nan))
    assert memory.positions == 20
