"""PPO-MCTS against the authors' figures, and against a plain version."""

from contextlib import suppress
from functools import cache, lru_cache
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import decoding, plain, tiny
from tests.support.paths import FIXTURES
from tests.support.toy import Toy, fold
from valuetree import ValuetreeError
from valuetree.decode.answers import Models
from valuetree.decode.backends.choose import verified
from valuetree.decode.driver import Driver
from valuetree.decode.engine import GB, Engine, Job
from valuetree.decode.methods.base import Method
from valuetree.decode.methods.mcts import Mcts
from valuetree.decode.methods.registry import METHODS
from valuetree.decode.prefetch import upcoming
from valuetree.decode.prefix import Node, Task
from valuetree.decode.queries import Options, OptionsQuery, Search, ValueQuery
from valuetree.models.critics import CriticModel
from valuetree.runtime.batching import sizes_for

CASES = tiny.rows(FIXTURES / "mcts_toy_cases.jsonl")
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
        def decode(self, node, search):
            node = yield from self.step(node, search)
            node.done = True
            return node

    return next(Driver(models, OneToken(**method.model_dump()), 0, 1).run(jobs)).trees


@cache
def networks(kind):
    policy, critic, reference = (tiny.language_model(kind, seed) for seed in range(3))
    head = torch.nn.Linear(16, 1).requires_grad_(False)
    return (policy, critic, reference, head), (
        verified(policy),
        verified(critic, CriticModel(critic, head)),
        verified(reference),
    )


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
    models.reward = lambda nodes: [score([*node.task.ids, *node.tokens()]) for node in nodes]
    found = decoding.decode(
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


def no_free_rows(monkeypatch):
    monkeypatch.setattr("valuetree.decode.prefetch.sizes_for", lambda device: sizes_for(device)._replace(free_rows=0))


def test_no_prefix_is_read_twice_the_policy_is_lazy_and_guesses_are_counted_apart(monkeypatch):
    def decode():
        networks = Toy(), Toy()
        found = decoding.decode(Models(*networks), Mcts(), [[1, 2]], 10, samples=4)
        assert all(len(each.asked) == len(set(each.asked)) for each in networks)
        return (
            found,
            [len(each.asked) - each.counters.speculative for each in networks],
            networks[1].counters.speculative,
        )

    found, (policy_rows, critic_rows), guessed = decode()
    assert policy_rows < 0.7 * critic_rows
    assert guessed > 0
    no_free_rows(monkeypatch)
    assert decode() == (found, [policy_rows, critic_rows], 0)


@pytest.mark.parametrize("name", [name for name in METHODS if name != "contrastive-search"])
def test_results_do_not_depend_on_the_batch(name):
    prompts = [[n] * (n + 1) for n in range(7)]

    def decode(batch_size):
        models = Models(Toy(), Toy(), amateur=Toy(lambda tokens: [fold([*tokens, a]) / 5000 for a in range(12)]))
        models.reward = lambda nodes: [score(node.tokens()) for node in nodes]
        return decoding.decode(models, METHODS[name](), prompts, 6, stop=[3], samples=3, batch_size=batch_size)

    assert decode(1) == decode(2) == decode(5) == decode(64)


def drain(engine):
    finished = []
    while engine.busy:
        finished += engine.step()
    return sorted(each[:3] for each in finished)


@pytest.mark.parametrize("name", ["mcts", "best-of-n", "stepwise-value"])
def test_a_tight_budget_runs_fewer_searches_and_changes_nothing(name):
    _, (policy, critic, _) = networks("gpt2")
    jobs = [Job(number, Task([number + 3] * (70 if number == 2 else 4), 12), range(3)) for number in range(6)]

    def decode(budget):
        engine = Engine(Models(policy.variant(), critic.variant()), METHODS[name](), 0, 64, budget and budget / GB)
        for job in jobs:
            engine.add(job)
        return drain(engine), engine.peak_bytes

    expected, peak = decode(None)
    found, tight = decode(peak / 3)
    assert found == expected
    assert tight <= peak / 3
    with pytest.raises(ValuetreeError, match="raise --kv_budget_gb"):
        decode(90 * policy.position_bytes)


def test_jobs_can_be_added_and_aborted_between_steps():
    _, (policy, critic, _) = networks("gpt2")
    engine = Engine(Models(policy.variant(), critic.variant()), Mcts(simulations=4), 0, 3)
    first, dropped, late = (Job(number, Task([number + 3], 6), range(2)) for number in range(3))
    engine.add(dropped)
    engine.add(first)
    assert [engine.step() for _ in range(3)] == [[]] * 3
    engine.abort(dropped.number)
    assert engine.models.policy.bytes_held == 0
    engine.add(late)
    expected = decoding.decode(Models(policy, critic), Mcts(simulations=4), [[3], [4], [5]], 6, samples=2)
    assert drain(engine) == sorted((*key, tokens) for key, tokens in expected.items() if key[0] != 1)


def test_an_answer_serves_only_the_question_that_was_asked():
    class Asks(Method):
        def decode(self, node, search):
            for k, temperature in [(2, 1.0), (5, 1.0), (5, 3.0), (2, 1.0)]:
                found.append((yield from search.options(node, k, temperature)))
            return node.child(0)

    found, policy = [], Toy()
    decoding.decode(Models(policy), Asks(), [[1]], 1)
    assert [len(each.tokens) for each in found] == [2, 5, 5, 2]
    assert found[2].probabilities[0] < found[1].probabilities[0]
    assert len(policy.asked) == 3


def test_prefetch_foresees_every_request_when_no_value_is_a_surprise():
    method, search, root = Mcts(branching=6), Search(Random(0)), Node.root(Task([1], 2))
    for node in [root, *(root.child(token) for token in range(6))]:
        options = Options(list(range(6)), [0.4, 0.2, 0.15, 0.1, 0.08, 0.07], [0.0] * 6)
        node.prefix.answers[OptionsQuery(6, method.prior_temperature)] = options
    root.prefix.answers[ValueQuery("critic")] = 0.5
    steps, asked = method.grow(root, search), []
    request = next(steps)
    foreseen = list(upcoming(search, request.query))
    with suppress(StopIteration):
        while True:
            asked += request.nodes
            request = steps.send([0.5])
    assert len(asked) > 10
    assert foreseen == asked


def test_guesses_after_a_long_prompt_change_no_result(monkeypatch):
    no_free_rows(monkeypatch)
    found, guessed = [], []
    for tokens_per_row in (10_000, 32):
        monkeypatch.setattr("valuetree.decode.prefetch._SHARED_TOKENS_PER_ROW", tokens_per_row)
        critic = Toy()
        found.append(decoding.decode(Models(Toy(), critic), Mcts(branching=6), [[1] * 80, [2] * 80], 4))
        guessed.append(critic.counters.speculative)
    assert found[0] == found[1]
    assert guessed[0] == 0 < guessed[1]
