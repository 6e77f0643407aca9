"""Rewards in Python: their event loop, their faults and what they depend on."""

import asyncio
import hashlib
import runpy

import pytest

from valuetree import ValuetreeError
from valuetree.data.prompts import from_memory
from valuetree.rewards.reward import RewardInput
from valuetree.rewards.specs import load_reward
from valuetree.runtime.settings import Runtime

SAMPLES = [
    RewardInput(prompt, text) for prompt, text in zip(from_memory(list("pqr")), "1x3", strict=True)
]


def values(spec, samples=SAMPLES):
    return [score.value for score in load_reward(spec, Runtime())(samples)]


def test_async_rewards_share_one_loop_even_inside_another():
    one_at_a_time = asyncio.Semaphore(1)

    async def judged(text):
        async with one_at_a_time:
            await asyncio.sleep(0)
            return len(text)

    async def reward(completions):
        return await asyncio.gather(*map(judged, completions))

    async def notebook():
        return values(reward)

    assert values(reward) == values(reward) == asyncio.run(notebook()) == [1, 1, 1]


def test_an_exception_names_its_line_and_its_text(tmp_path):
    source = "import json\ndef f(completions):\n    return list(map(json.loads, completions))\n"
    (tmp_path / "r.py").write_text(source)
    with pytest.raises(
        ValuetreeError, match=r"JSONDecodeError.* at r\.py, line 3, for 'x' \(prompt 1"
    ):
        values(f"{tmp_path}/r.py:f")


def test_scores_by_position_in_a_dict_are_not_read_as_its_keys():
    with pytest.raises(ValuetreeError, match="must return a list of numbers"):
        values(lambda completions: dict.fromkeys(range(3), 0.5))


def test_a_chats_completion_alone_is_still_a_message(tmp_path):
    (tmp_path / "r.py").write_text(
        "def f(prompts, completions):\n"
        "    return [len(prompts[0][0]['content'] + completions[0][0]['content'])]\n"
    )
    chat = [RewardInput(*from_memory([[{"role": "user", "content": "hi"}]]), "abc")]
    assert values(f"{tmp_path}/r.py:f", chat) == [5]
    assert values(f"{tmp_path}/r.py:f@completion", chat) == [3]


def test_dependencies_follow_imports_and_data_files_but_the_signature_does_not(tmp_path):
    sources = {
        "r.py": "def f(completions):\n    from kit.top import K\n    open('calls', 'a')\n",
        "kit/__init__.py": "",
        "kit/top.py": "from . import deep\nWORDS = 'words.txt'\n",
        "kit/deep.py": "",
        "kit/words.txt": "",
    }
    (tmp_path / "kit").mkdir()
    for name, source in sources.items():
        (tmp_path / name).write_text(source)

    def after_editing(name):
        with (tmp_path / name).open("a") as file:
            file.write(f"# {name}\n")
        reward = load_reward(f"not:{tmp_path}/r.py:f", Runtime())
        return reward.dependencies, reward.signature

    assert after_editing("unused.py") == after_editing("calls")
    found = [after_editing(name) for name in ["unused.py", *list(sources)[1:]]]
    assert len({dependencies for dependencies, _ in found}) == len(found)
    assert len({signature for _, signature in found}) == 1


def test_a_functions_digest_is_of_its_source_and_the_constants_that_it_names(tmp_path):
    def digest(source):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.py"
        path.write_text(source)
        return load_reward(runpy.run_path(path)["f"], Runtime()).signature

    source = "def f(completions):\n    return [K for _ in completions]\n"
    described = repr((source, None, {"K": 1}))  # So it is the same under any Python.
    assert digest(f"K = 1\n{source}") == hashlib.sha256(described.encode()).hexdigest()[:16]
    assert digest(f"K = 1\n{source}") == digest(f"L = 2\nK = 1\n{source}")
    assert digest(f"K = 1\n{source}") != digest(f"K = 2\n{source}")


def test_each_file_gets_the_helper_that_lies_beside_it_now(tmp_path):
    for folder, value in [("a", 1), ("b", 20), ("a", 300)]:
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "beside_it.py").write_text(f"K = {value}")
        source = "from beside_it import K\ndef f(completions): return [K] * 3"
        (tmp_path / folder / "r.py").write_text(source)
        assert values(f"{tmp_path / folder}/r.py:f") == [value] * 3
