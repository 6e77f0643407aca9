"""One engine runs any mix of jobs, and each gives what it gives alone."""

import gc
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import islice
from random import Random

import pytest
import torch

from tests.support import decoding, tiny
from tests.support.toy import Toy, fold, toy_logits
from valuetree import Method, ValuetreeError
from valuetree.decode.backends.choose import verified
from valuetree.decode.backends.tree import TreeRunner
from valuetree.decode.draw_rule import Strengths
from valuetree.decode.engine.engine import Engine
from valuetree.decode.engine.jobs import GB, Decided, Failed, Finished, Job, JobSettings
from valuetree.decode.engine.threads import SharedEngine
from valuetree.decode.methods.mcts import Mcts
from valuetree.decode.methods.registry import METHODS
from valuetree.decode.methods.sample import Greedy, Sample
from valuetree.decode.policies.proxy import ProxyPolicy
from valuetree.decode.proxy_kinds import Instruction, Proxy
from valuetree.decode.text.task import Constraint, Task
from valuetree.models.critics import CriticModel, linear_head
from valuetree.models.heads import TokenHead

BAD_REWARD = 30
"""The reward raises for a prompt that starts with this token."""
NO_SUCH_TOKEN = 999
"""A prompt with this token stops the forward pass of its whole batch."""


@cache
def networks():
    models = [tiny.language_model("gpt2", seed) for seed in range(3)]
    generator = torch.Generator().manual_seed(0)
    parts = torch.randn(2, 16, generator=generator)
    token_head = TokenHead(16, models[1].get_input_embeddings().weight, 2).requires_grad_(False)
    token_head.up.normal_(generator=generator)
    head = linear_head(parts.sum(0, keepdim=True), torch.zeros(1), parts.device)
    critic = CriticModel(models[1], head, parts, torch.ones(2), token_head)
    return verified(models[0]), verified(models[1], critic), verified(models[2])


def reward(prefixes):
    if any(prefix.task.ids[0] == BAD_REWARD for prefix in prefixes):
        raise ValuetreeError("this reward fails")
    return [fold(prefix.tokens()) / 5000 - 1 for prefix in prefixes]


def fresh_roles(mode=None):
    policy, critic, other = (
        TreeRunner(each.model, each.critic, mode=mode) if mode else each.variant()
        for each in networks()
    )
    return decoding.roles(policy, critic, amateur=other, reward=reward)


class Crashes(Method):
    after: int = 0

    def decode(self, node, search):
        while not node.done and len(node.tokens) < self.after:
            [node] = yield from search.sample([node])
        raise KeyError("a bug in the method")


def random_job(rng, roles):
    method = rng.choice(
        [
            Greedy(),
            Sample(temperature=rng.choice([0.5, 1.0]), top_k=rng.choice([0, 4])),
            Sample(top_p=0.7),
            Mcts(simulations=rng.randint(1, 6), branching=3, terminal_reward=rng.random() < 0.3),
            METHODS["guided"](strength=rng.choice([1, 5]), branching=rng.choice([3, 9])),
            METHODS["best-of-n"](candidates=3, guide=rng.choice(["critic", "reward"])),
            METHODS["block-search"](block_tokens=2, candidates=2),
            METHODS["stepwise-value"](branching=3),
            METHODS["contrastive-decoding"](num_beams=2),
            METHODS["contrastive-search"](),
            Crashes(after=rng.randint(0, 3)),
        ]
    )
    if "logits" not in method.needs() and rng.random() < 0.5:
        proxies = rng.sample(
            [Proxy(roles.amateur, roles.policy), Instruction("a")], rng.randint(1, 2)
        )
        strengths = tuple(Strengths(rng.choice([0.5, 2.0])) for _ in proxies)
        roles = replace(roles, policy=ProxyPolicy(roles.policy, tuple(proxies), strengths))
    settings = JobSettings(
        method,
        roles,
        seed=rng.randrange(3),
        banned=frozenset(rng.sample(range(8), rng.choice([0, 3]))),
        mix=rng.choice([None, (2, 0.1)]),
        measures_kl=True,
        batch_size=rng.choice([2, 64, 64]),
        patience=rng.choice([1, 16]),
    )
    ids = rng.choices(range(3, 30), k=rng.choice([1, 4, 70]))
    ids[0] = rng.choice([ids[0]] * 8 + [BAD_REWARD, NO_SUCH_TOKEN])
    task = Task(ids, rng.randint(1, 6), frozenset([5, 6]), instructed={"a": [7, 8, *ids]})
    if rng.random() < 0.2:
        task = replace(task, constraint=Constraint(ids, {9: 1.0}, 2.0, 0.5, 1.5))
    return Job(settings, rng.randrange(4), task, range(rng.randint(1, 3)), streams=True)


def outcome(events):
    """The samples' tokens and KL. Whatever was streamed must be how they begin."""
    streamed = defaultdict(list)
    samples = {}
    for event in events:
        if isinstance(event, Failed):
            return type(event.error)
        assert event.tokens[: len(streamed[event.sample])] == streamed[event.sample]
        if isinstance(event, Decided):
            assert len(event.tokens) > len(streamed[event.sample])
            streamed[event.sample] = event.tokens
        else:
            assert event.sample not in samples
            nats = event.divergence.nats if event.divergence else -1
            samples[event.sample] = event.tokens, event.reason, nats
    return samples


def drain(engine):
    events = []
    while engine.busy:
        events += engine.step()
    return events


def alone(job):
    engine = Engine()
    engine.add(job)
    return outcome(drain(engine))


def same(found, expected):
    if not isinstance(expected, dict):
        return found is expected
    return found == {
        sample: (tokens, reason, pytest.approx(nats, abs=1e-3))
        for sample, (tokens, reason, nats) in expected.items()
    }


@pytest.mark.parametrize("seed", range(2))
def test_jobs_added_aborted_and_failing_at_random_times_give_what_they_give_alone(seed, mode):
    """With a kernel, tokens are read a step late. Alone, the jobs run as on a CPU."""
    seed = f"{seed} {mode.graphs} {mode.kernel is None}"
    rng, again = Random(seed), Random(seed)
    roles, plain_roles = fresh_roles(mode), fresh_roles()
    jobs = [random_job(rng, roles) for _ in range(40)]
    expected = {job: alone(random_job(again, plain_roles)) for job in jobs}
    engine = Engine()
    waiting = list(jobs)
    events = defaultdict(list)
    aborted = {}
    while waiting or engine.busy:
        while waiting and rng.random() < 0.4:
            engine.add(waiting.pop())
        victim = rng.choice(jobs)
        if rng.random() < 0.05 and victim not in waiting:
            engine.abort(victim)
            aborted.setdefault(victim, len(events[victim]))
        for event in engine.step():
            events[event.job].append(event)
    assert all(len(events[job]) == count for job, count in aborted.items())
    kept = [job for job in jobs if job not in aborted]
    assert [job for job in kept if not same(outcome(events[job]), expected[job])] == []
    assert {isinstance(expected[job], dict) for job in kept} == {True, False}
    assert all(cache.bytes_held == 0 for cache in roles.caches.values())


@pytest.mark.parametrize("seed", range(2))
def test_threads_that_share_an_engine_each_get_what_they_get_alone(seed):
    rng = Random(seed)
    roles = fresh_roles()
    jobs = [random_job(rng, roles) for _ in range(48)]
    expected = {job: alone(job) for job in jobs}
    abandoned = set(rng.sample(jobs, 8))
    shared = SharedEngine()

    def read(job):
        try:
            with closing(shared.events([job])) as events:
                return outcome(islice(events, 1 if job in abandoned else None))
        except (ValuetreeError, KeyError, IndexError) as error:
            return type(error)

    with ThreadPoolExecutor(4) as threads:
        found = dict(zip(jobs, threads.map(read, jobs, timeout=120), strict=True))
    assert [
        job for job in jobs if job not in abandoned and not same(found[job], expected[job])
    ] == []


def test_nan_ends_only_its_own_job():
    policy = Toy(lambda tokens: [float("nan")] * 12 if tokens[0] == 1 else toy_logits(tokens))
    settings = JobSettings(Sample(), decoding.roles(policy))
    engine = Engine()
    for token in range(4):
        engine.add(Job(settings, token, Task([token], 3)))
    kinds = {event.job.number: type(event) for event in drain(engine)}
    assert kinds == {0: Finished, 1: Failed, 2: Finished, 3: Finished}


def test_a_rare_request_does_not_wait_for_the_common_ones_to_end():
    roles = decoding.roles(Toy(), reward=reward)
    engine = Engine()
    engine.add(Job(JobSettings(Sample(), roles), 0, Task([1], 500), range(8)))
    rare = JobSettings(METHODS["best-of-n"](candidates=1, guide="reward"), roles, patience=5)
    engine.add(Job(rare, 1, Task([1], 1)))
    events = [event for _ in range(7) for event in engine.step()]
    assert [event.job.number for event in events] == [1]


def test_after_an_interruption_the_jobs_come_to_the_same_results():
    calls = []

    def interrupted_once(tokens):
        calls.append(tokens)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return toy_logits(tokens)

    settings = JobSettings(Sample(), decoding.roles(Toy(interrupted_once)))
    job = Job(settings, 0, Task([1], 6), range(2), streams=True)
    engine = Engine()
    engine.add(job)
    events = engine.step() + engine.step()
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    assert outcome(events + drain(engine)) == alone(job)


def test_an_engine_lets_go_of_a_call_as_soon_as_it_ends():
    shared = SharedEngine()
    policy = Toy()
    alive = weakref.ref(policy)
    events = shared.events(
        [Job(JobSettings(Greedy(), decoding.roles(policy)), 0, Task([1], 9), streams=True)]
    )
    next(events)
    del events, policy
    assert not shared.engine.busy
    gc.collect()  # A job's tree has cycles.
    assert alive() is None


@pytest.mark.parametrize("on_another_thread", [False, True])
def test_a_reward_may_decode_with_the_engine_that_is_asking_it(on_another_thread):
    shared = SharedEngine()
    plain = JobSettings(Greedy(), decoding.roles(Toy()))

    def judge(prefixes):
        jobs = [Job(plain, n, Task(each.tokens(), 1)) for n, each in enumerate(prefixes)]
        if on_another_thread:
            found = ThreadPoolExecutor(1).submit(shared.in_order, jobs).result(timeout=30)
        else:
            found = shared.in_order(jobs)
        return [each.tokens[0] for each in found]

    roles = replace(plain.roles, reward=judge, ranking=judge)
    method = METHODS["best-of-n"](guide="reward", candidates=60)
    [best] = shared.in_order([Job(JobSettings(method, roles), 0, Task([1], 2))])
    assert shared.in_order([Job(plain, 0, Task(best.tokens, 1))])[0].tokens[0] >= 10


def test_a_sample_says_why_it_ended():
    roles = decoding.roles(Toy(lambda tokens: [0.0, 9.0]))
    tasks = [Task([0], 3), Task([0], 3, frozenset([1])), Task([0], 3, stop_texts=["\1\1\1"])]
    reasons = [decoding.finished(roles, Greedy(), task)[0].reason for task in tasks]
    assert reasons == ["length", "stop", "stop"]


@pytest.mark.parametrize("name", METHODS)
def test_results_do_not_depend_on_the_batch(name):
    prompts = [[n] * (n + 1) for n in range(7)]

    def decode(batch_size):
        return decoding.decode(fresh_roles(), METHODS[name](), prompts, 4, [3], 2, batch_size)

    assert decode(1) == decode(5) == decode(64)


@pytest.mark.parametrize("name", ["mcts", "best-of-n", "stepwise-value"])
def test_a_tight_budget_runs_fewer_searches_and_changes_nothing(name):
    def decode(budget):
        settings = JobSettings(METHODS[name](), fresh_roles(), kv_budget_gb=budget and budget / GB)
        engine = Engine()
        for number in range(6):
            ids = [number + 3] * (70 if number == 2 else 4)
            engine.add(Job(settings, number, Task(ids, 12), range(3)))
        found = {}
        peak = 0
        while engine.busy:
            for event in engine.step():
                if isinstance(event, Failed):
                    raise event.error
                found[event.job.number, event.sample] = event.tokens
            peak = max(peak, engine.bytes_held())
        return found, peak

    expected, peak = decode(None)
    found, tight = decode(peak / 3)
    assert found == expected
    assert tight <= peak / 3
    with pytest.raises(ValuetreeError, match="raise --kv_budget_gb"):
        decode(90 * networks()[0].position_bytes)


def test_an_answer_serves_only_the_question_that_was_asked():
    class Asks(Method):
        def decode(self, node, search):
            for k, temperature in [(2, 1.0), (5, 1.0), (5, 3.0), (2, 1.0)]:
                found.append((yield from search.options(node, k, temperature)))
            return node.child(0)

    found = []
    policy = Toy()
    decoding.decode(decoding.roles(policy), Asks(), [[1]], 1)
    assert [len(each.tokens) for each in found] == [2, 5, 5, 2]
    assert found[2].probabilities[0] < found[1].probabilities[0]
    assert len(policy.asked) == 3
