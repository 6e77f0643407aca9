"""PPO-MCTS against the authors' figures, and against a plain version."""

from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from random import Random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import decoding, plain, tiny
from tests.support.paths import FIXTURES
from tests.support.toy import Toy, fold
from valuetree.decode.backends.choose import verified
from valuetree.decode.context import Search
from valuetree.decode.draw_rule import Strengths
from valuetree.decode.engine.prefetch import _upcoming
from valuetree.decode.methods.mcts import Mcts, as_data
from valuetree.decode.next_tokens import Options, OptionsQuery
from valuetree.decode.policies.proxy import ProxyPolicy
from valuetree.decode.proxy_kinds import Instruction
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Node
from valuetree.models.critics import CriticModel
from valuetree.runtime.batching import sizes_for

CASES = tiny.rows(FIXTURES / "mcts_toy_cases.jsonl")
PROMPTS = st.lists(
    st.lists(st.integers(0, tiny.VOCABULARY - 1), min_size=1, max_size=9), min_size=1, max_size=3
)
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
        [root] = first_trees(method, Task(case["prefix"], 10**6))
        assert {str(child["token"]): child["visits"] for child in root["children"]} == case[
            "visits"
        ]
        assert {str(child["token"]): child["q"] for child in root["children"]} == pytest.approx(
            case["q"], abs=1e-4
        )
        assert root["q"] == pytest.approx(case["root_value"], abs=1e-4)


def first_trees(method, task):
    class OneToken(Mcts):
        def decode(self, node, search):
            root = yield from self.grow(node, search)
            search.trees.append(as_data(root))
            node.done = True
            return node

    roles = decoding.roles(Toy(), Toy())
    return decoding.finished(roles, OneToken(**method.model_dump()), task, recorded=0)[0].trees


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
    settings=SETTINGS,
    prompts=PROMPTS,
    stop=st.sets(st.integers(0, tiny.VOCABULARY - 1), max_size=12),
    data=st.data(),
)
def test_it_picks_the_tokens_of_a_plain_version(kind, settings, prompts, stop, data):
    (policy, critic, reference, head), (fast_policy, fast_critic, fast_reference) = networks(kind)
    length, gamma, ban = (
        data.draw(st.integers(1, 5)),
        data.draw(st.sampled_from([1.0, 0.9])),
        data.draw(st.booleans()),
    )
    banned = sorted(stop) if ban else []
    roles = decoding.roles(
        fast_policy,
        fast_critic,
        fast_reference if settings.kl_term else None,
        reward=lambda prefixes: [score([*each.task.ids, *each.tokens()]) for each in prefixes],
    )
    job = {"banned": frozenset(banned), "kl_coef": 0.3, "gamma": gamma}
    batch_size = data.draw(st.sampled_from([1, 3, 64]))
    found = decoding.decode(roles, settings, prompts, length, stop, 2, batch_size, **job)

    def remembered(
        function,
    ):  # Only to keep the test quick: each answer is still a whole forward pass.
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
            prompts[number],
            length,
            stop,
            *functions,
            settings,
            0.3,
            gamma,
            Random(f"0/{number}/{sample}"),
        )


def no_free_rows(monkeypatch):
    monkeypatch.setattr(
        "valuetree.decode.engine.prefetch.sizes_for",
        lambda device: sizes_for(device)._replace(free_rows=0),
    )


def test_no_prefix_is_read_twice_the_policy_is_lazy_and_guesses_are_counted_apart(monkeypatch):
    def decode():
        networks = Toy(), Toy()
        found = decoding.decode(decoding.roles(*networks), Mcts(), [[1, 2]], 10, samples=4)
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


def test_the_guesses_of_an_instructions_reading_are_counted_apart_too(monkeypatch):
    def rows():
        model = Toy()
        roles = decoding.roles(model, Toy())
        policy = ProxyPolicy(roles.policy, (Instruction("a"),), (Strengths(2),))
        task = Task([1, 2], 6, instructed={"a": [3, 1, 2]})
        decoding.finished(replace(roles, policy=policy), Mcts(c_puct=2), task)
        return len(model.asked), model.counters.speculative

    asked, wasted = rows()
    assert wasted > 0
    no_free_rows(monkeypatch)
    assert rows() == (asked - wasted, 0)


def test_prefetch_foresees_every_request_when_no_value_is_a_surprise():
    method, search, root = Mcts(branching=6), Search(Random(0)), Node.root(Task([1], 2))
    for node in [root, *(root.child(token) for token in range(6))]:
        options = Options(list(range(6)), [0.4, 0.2, 0.15, 0.1, 0.08, 0.07], [0.0] * 6)
        node.prefix.answers[OptionsQuery(6, method.prior_temperature)] = options
    root.prefix.answers["critic"] = 0.5
    steps, asked = method.grow(root, search), []
    request = next(steps)
    foreseen = [
        each.prefixes[0] for each in _upcoming(SimpleNamespace(search=search, request=request))
    ]
    with suppress(StopIteration):
        while True:
            asked += request.prefixes
            request.prefixes[0].answers["critic"] = 0.5
            request = next(steps)
    assert len(asked) > 10
    assert foreseen == asked


def test_guesses_after_a_long_prompt_change_no_result(monkeypatch):
    no_free_rows(monkeypatch)
    found, guessed = [], []
    for tokens_per_row in (10_000, 32):
        monkeypatch.setattr(
            "valuetree.decode.engine.prefetch._PROMPT_TOKENS_PER_ROW", tokens_per_row
        )
        critic = Toy()
        found.append(
            decoding.decode(
                decoding.roles(Toy(), critic), Mcts(branching=6), [[1] * 80, [2] * 80], 4
            )
        )
        guessed.append(critic.counters.speculative)
    assert found[0] == found[1]
    assert guessed[0] == 0 < guessed[1]


def test_a_batch_is_not_filled_while_an_impatient_sample_waits_for_it():
    found, guessed = [], []
    for patience in (0, 1):
        critic = Toy()
        roles = decoding.roles(Toy(), critic)
        found.append(decoding.decode(roles, Mcts(branching=6), [[1]], 4, patience=patience))
        guessed.append(critic.counters.speculative)
    assert found[0] == found[1]
    assert guessed[0] == 0 < guessed[1]
