"""PPO-MCTS against the authors' figures, and against a plain version."""

import gc
import weakref
from functools import cache, lru_cache
from pathlib import Path
from random import Random

import plain
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy import Toy, fold

from valuetree import ValuetreeError
from valuetree.decode.engine import GB, Engine, Job
from valuetree.decode.mcts import Mcts
from valuetree.decode.models import Models
from valuetree.decode.network import verified
from valuetree.decode.registry import METHODS
from valuetree.decode.tree import Node, Options, Task

CASES = tiny.rows(Path(__file__).parent / "fixtures" / "mcts_toy_cases.jsonl")
PROMPTS = st.lists(st.lists(st.integers(0, tiny.VOCABULARY - 1), min_size=1, max_size=9), min_size=1, max_size=3)
SETTINGS = st.builds(
    Mcts,
    simulations=st.integers(1, 12),
    branching=st.integers(1, 6),
    c_puct=st.sampled_from([0.5, 2.0, 8.0]),
    prior_temperature=st.sampled_from([0.7, 1.0, 2.0]),
    visit_temperature=st.sampled_from([0.0, 0.001, 1.0, 2.0]),
    anneal=st.booleans(),
    count_own_value=st.booleans(),
    guide=st.sampled_from(["critic", "critic", "reward"]),
    kl_term=st.booleans(),
    terminal_reward=st.booleans(),
)


def test_all_54_published_searches():
    assert len(CASES) == 54
    for case in CASES:
        method = Mcts.pick(case)
        jobs = [Job(0, Task(case["prefix"], 10**6), [0], recorded=0)]
        [root] = first_trees(Models(Toy(), Toy()), method, jobs)
        assert {str(child["token"]): child["visits"] for child in root["children"]} == case["visits"]
        assert {str(child["token"]): child["q"] for child in root["children"]} == pytest.approx(case["q"], abs=1e-4)
        assert root["q"] == pytest.approx(case["root_value"], abs=1e-4)


def first_trees(models, method, jobs):
    class OneToken(Mcts):
        def decode(self, models, node, search):
            return (yield from self.step(models, node, search))

    return next(Engine(models, OneToken(**method.model_dump()), 0, 1).run(jobs)).trees


@cache
def networks(kind):
    policy, critic, reference = (tiny.language_model(kind, seed) for seed in range(3))
    head = torch.nn.Linear(16, 1).requires_grad_(False)
    return (policy, critic, reference, head), (verified(policy), verified(critic, head), verified(reference))


def score(tokens):
    return fold(tokens) / 5000 - 1


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@given(
    settings=SETTINGS, prompts=PROMPTS, stop=st.sets(st.integers(0, tiny.VOCABULARY - 1), max_size=12), data=st.data()
)
def test_it_picks_the_tokens_of_a_plain_version(kind, settings, prompts, stop, data):
    (policy, critic, reference, head), (fast_policy, fast_critic, fast_reference) = networks(kind)
    length, gamma, ban = data.draw(st.integers(1, 5)), data.draw(st.sampled_from([1.0, 0.9])), data.draw(st.booleans())
    banned = sorted(stop) if ban else []
    models = Models(
        fast_policy, fast_critic, fast_reference if settings.kl_term else None, banned=banned, kl_coef=0.3, gamma=gamma
    )
    models.reward = lambda nodes: [
        score([*node.prefix.task.ids, *(each.token for each in node.prefix.generated())]) for node in nodes
    ]
    found = tiny.decode(
        models, settings, prompts, length, stop, samples=2, batch_size=data.draw(st.sampled_from([1, 3, 64]))
    )

    def remembered(function):  # Only to keep the test quick: each answer is still a whole forward pass.
        by_tuple = lru_cache(None)(lambda tokens: function(list(tokens)))
        return lambda tokens: by_tuple(tuple(tokens))

    functions = [
        remembered(lambda tokens: plain.logits(policy, tokens, banned)),
        remembered(lambda tokens: float(head(plain.states(critic, tokens)[-1]))),
        score,
        remembered(lambda tokens: plain.logits(reference, tokens, banned)),
    ]
    assert len(found) == 2 * len(prompts)
    for (number, sample), tokens in found.items():
        assert tokens == plain.mcts(
            prompts[number], length, stop, *functions, settings, 0.3, gamma, Random(f"0/{number}/{sample}")
        )


def test_no_prefix_is_read_twice_the_policy_is_lazy_and_guesses_are_counted_apart(monkeypatch):
    def decode():
        networks = Toy(), Toy()
        found = tiny.decode(Models(*networks), Mcts(), [[1, 2]], 10, samples=4)
        assert all(len(each.asked) == len(set(each.asked)) for each in networks)
        return found, [len(each.asked) - each.speculative_rows for each in networks], networks[1].speculative_rows

    found, (policy_rows, critic_rows), guessed = decode()
    assert policy_rows < 0.7 * critic_rows
    assert guessed > 0
    monkeypatch.setattr("valuetree.decode.models._FREE_ROWS", 0)
    assert decode() == (found, [policy_rows, critic_rows], 0)


@pytest.mark.parametrize("name", [name for name in METHODS if name != "contrastive-search"])
def test_results_do_not_depend_on_the_batch(name):
    prompts = [[n] * (n + 1) for n in range(7)]

    def decode(batch_size):
        models = Models(Toy(), Toy(), amateur=Toy(lambda tokens: [fold([*tokens, a]) / 5000 for a in range(12)]))
        models.reward = lambda nodes: [score([each.token for each in node.prefix.generated()]) for node in nodes]
        return tiny.decode(models, METHODS[name](), prompts, 6, stop=[3], samples=3, batch_size=batch_size)

    assert decode(1) == decode(2) == decode(5) == decode(64)


def test_a_tight_budget_runs_fewer_searches_and_changes_nothing():
    class Underestimated(Mcts):
        def positions(self, tokens):
            return 2

    _, (policy, critic, _) = networks("gpt2")
    jobs = [Job(number, Task([number + 3] * (70 if number == 2 else 4), 12), range(3)) for number in range(6)]

    def decode(method, budget):
        engine = Engine(Models(policy, critic), method, 0, 64, budget and budget / GB)
        return sorted(each[:3] for each in engine.run(jobs)), engine.peak_bytes

    expected, peak = decode(Mcts(), None)
    for method in (Mcts(), Underestimated()):
        found, tight = decode(method, peak / 3)
        assert found == expected
        assert tight <= peak / 3
    with pytest.raises(ValuetreeError, match="raise --kv_budget_gb"):
        decode(Mcts(), 90 * policy.position_bytes)


def test_cycles_that_a_reward_leaves_are_freed_before_its_next_batch():
    made = []

    def reward(nodes):
        assert not any(each() for each in made)
        cycle = Toy()
        cycle.itself = cycle
        made.append(weakref.ref(cycle))
        return [0.0] * len(nodes)

    tiny.decode(Models(Toy(), reward=reward), Mcts(simulations=3, guide="reward"), [[1]], 2)
    assert len(made) > 1
    assert gc.isenabled()


def test_a_rehearsal_foresees_every_request_when_no_value_is_a_surprise():
    method, models = Mcts(branching=6), Models(Toy(), Toy())
    root = Node.root(Task([1], 2))
    nodes = [root, *(root.child(token) for token in range(6))]
    for node in nodes:
        node.options = Options(list(range(6)), [0.4, 0.2, 0.15, 0.1, 0.08, 0.07], [0.0] * 6)
    root.value = 0.5
    asked, foreseen = [], []
    for _, [(leaf, then)] in method.grow(models, root):
        foreseen = foreseen or list(then)
        asked.append(leaf)
        leaf.value = 0.5
    assert len(asked) > 10
    assert foreseen == asked


def test_guesses_after_a_long_prompt_change_no_result(monkeypatch):
    monkeypatch.setattr("valuetree.decode.models._FREE_ROWS", 0)
    found, guessed = [], []
    for stem_a_row in (10_000, 32):
        monkeypatch.setattr("valuetree.decode.models._STEM_A_ROW", stem_a_row)
        critic = Toy()
        found.append(tiny.decode(Models(Toy(), critic), Mcts(branching=6), [[1] * 80, [2] * 80], 4))
        guessed.append(critic.speculative_rows)
    assert found[0] == found[1]
    assert guessed[0] == 0 < guessed[1]
