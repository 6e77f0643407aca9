"""The plug-in, called as vLLM calls it. tests/servers/ has it in the real vLLM."""

import importlib
import logging
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support import plain, tiny
from valuetree import Decoder
from valuetree.errors import ValuetreeError
from valuetree.integrations.small_models import SmallModels


@pytest.fixture
def guided(monkeypatch):
    stub = SimpleNamespace(LogitsProcessor=object, init_logger=logging.getLogger)
    for name in ("vllm.logger", "vllm.v1.worker.gpu.sample.logits_processor"):
        monkeypatch.setitem(sys.modules, name, stub)
    yield importlib.import_module("valuetree.vllm").Guided
    del sys.modules["valuetree.vllm"]


class Host:
    """Three slots of random tokens, of which the first four are a prompt."""

    def __init__(self, guided, folder, speculative=None, **config):
        torch.manual_seed(0)
        self.tokens = torch.randint(3, tiny.VOCABULARY, (3, 200), dtype=torch.int32)
        states = SimpleNamespace(device=torch.device("cpu"))
        states.all_token_ids = SimpleNamespace(gpu=self.tokens)
        states.prefill_len = SimpleNamespace(np=np.full(3, 4))
        model = SimpleNamespace(tokenizer=folder, tokenizer_revision=None, trust_remote_code=False)
        model.hf_config = tiny.config("llama")
        model.max_model_len = 200
        whole = SimpleNamespace(model_config=model, speculative_config=speculative)
        whole.scheduler_config = SimpleNamespace(max_num_seqs=3)
        whole.additional_config = config
        self.plug_in = guided(whole, states)

    def add(self, slot, **asked):
        return self.plug_in.add_request(slot, SimpleNamespace(extra_args=asked or None))

    def step(self, lengths):
        """The logits before and after, for the slots in the order of `lengths`."""
        before = torch.randn(len(lengths), tiny.VOCABULARY)
        slots, counts = torch.tensor(list(lengths.items())).T
        context = SimpleNamespace(expanded_idx_mapping=slots, pos=counts - 1)
        return before, self.plug_in.apply(before.clone(), context)


def test_rows_are_steered_as_the_logits_processor_would(guided, assets, run):
    host = Host(guided, assets.llama, proxy=str(run), branching=9, others="ignored")
    decoder = Decoder(assets.llama, proxy=run)
    settings = [{"branching": 9}, {"strength": 2, "branching": 4, "proxy_strength": 3}]
    assert [host.add(0), host.add(1, **settings[1]), host.add(2, steer=0)] == [True, True, False]
    steps = [{0: 2, 1: 4, 2: 4}, {2: 5, 1: 5, 0: 4}, {0: 5}, "preempted", {1: 6, 0: 6}, {0: 128}]
    for lengths in steps:
        if lengths == "preempted":
            host.add(1, **settings[1])
            continue
        before, after = host.step(lengths)
        for row, (slot, length) in enumerate(lengths.items()):
            expected = before[row, None]
            if slot != 2 and length >= 4:
                processor = decoder.logits_processor(**settings[slot])
                expected = processor(host.tokens[slot, None, :length], expected)
            torch.testing.assert_close(after[row, None], expected, atol=1e-4, rtol=0)
    _, past_the_window = host.step({0: 129})
    assert past_the_window.isfinite().sum() == 9


def test_a_request_that_cannot_be_steered_ends_and_no_other(guided, assets, run, monkeypatch):
    host = Host(guided, assets.llama, critic=str(run))
    host.add(0, strength=1, branching=5)
    host.add(1, strength=13)
    host.add(2, mix="1,2,3")
    apply = SmallModels.apply

    def unlucky(self, prefixes, scores, rules):
        if any(each.rule.strength == 13 for each in rules):
            raise RuntimeError("unlucky")
        return apply(self, prefixes, scores, rules)

    monkeypatch.setattr(SmallModels, "apply", unlucky)
    _, after = host.step({0: 4, 1: 4, 2: 4})
    assert after.isfinite().sum(1).tolist() == [5, 1, 1]
    assert after[1:].argmax(1).tolist() == [tiny.EOS] * 2


def test_it_keeps_within_the_room_that_it_took_and_steers_the_same(guided, assets, run):
    def steps(**config):
        host = Host(guided, assets.llama, proxy=str(run), **config)
        caches = host.plug_in._rows._models.caches
        taken = sum(cache.bytes_reserved for cache in caches)
        for slot in range(3):
            host.add(slot)
        torch.manual_seed(1)
        found = [host.step(dict.fromkeys(range(3), length))[1] for length in range(78, 84)]
        assert sum(cache.bytes_reserved for cache in caches) == taken
        return torch.cat(found), taken

    expected, ample = steps()
    found, tight = steps(kv_budget_gb=ample / 3 / 2**30)
    assert tight < 0.35 * ample
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_both_hosts_steer_as_the_engine_does_with_a_goal_critic(guided, assets, goal_run):
    run = goal_run
    asked = {"strength": 40, "proxy_strength": 9, "confidence": 0.6}
    decoder = Decoder(assets.llama, proxy=run)
    [row] = decoder.decode(["we s"], "guided", trees=1, **asked)
    expected = torch.zeros(tiny.VOCABULARY)
    for child in row["trees"][0]["children"]:
        expected[child["token"]] = child["chance"]
    assert row["trees"][0]["children"][0]["terms"].keys() == {"proxy", "goal"}

    ids = tiny.tokenizer()("we s").input_ids
    logits = plain.logits(tiny.language_model("llama"), ids).float()[None]
    host = Host(guided, assets.llama, proxy=str(run))
    host.tokens[0, :4] = torch.tensor(ids)
    host.add(0, **asked)
    context = SimpleNamespace(expanded_idx_mapping=torch.tensor([0]), pos=torch.tensor([3]))
    processor = decoder.logits_processor(**asked)
    for found in (
        host.plug_in.apply(logits.clone(), context),
        processor(torch.tensor([ids]), logits),
    ):
        torch.testing.assert_close(found[0].softmax(0), expected, atol=1e-4, rtol=0)
        assert found[0, tiny.EOS] == -torch.inf


def test_mistakes_are_refused_at_the_start_or_with_a_400(guided, assets, run):
    with pytest.raises(ValuetreeError, match="--additional-config"):
        Host(guided, assets.llama)
    with pytest.raises(ValuetreeError, match="--speculative-config"):
        Host(guided, assets.llama, speculative=object(), proxy=str(run))
    for asked in ({"strength": -1}, {"strength": float("nan")}, {"branching": 10**6}, {"mix": "a"}):
        with pytest.raises(ValueError, match=f"vllm_xargs: {next(iter(asked))}"):
            guided.validate_params(SimpleNamespace(extra_args=asked))
    with pytest.raises(ValueError, match="dial or dial_NAME"):
        guided.validate_params(SimpleNamespace(extra_args={"dial": 0, "dial_warm": 1}))
