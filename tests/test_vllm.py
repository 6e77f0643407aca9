"""The plug-in, called as vLLM calls it. tests/servers/ has it in the real vLLM."""

import importlib
import logging
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support import tiny
from valuetree import Decoder
from valuetree.decode.logits_processor import Steering
from valuetree.errors import ValuetreeError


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
        whole = SimpleNamespace(model_config=model, speculative_config=speculative)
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


def test_a_fault_leaves_only_its_own_row_unsteered(guided, assets, run, monkeypatch, caplog):
    host = Host(guided, assets.llama, critic=str(run))
    host.add(0, strength=1, branching=5)
    host.add(1, strength=13)
    host.add(2, mix="1,2,3")
    apply = Steering.apply

    def unlucky(self, prefixes, scores, guidance):
        if any(each.method.strength == 13 for each in guidance):
            raise RuntimeError("unlucky")
        return apply(self, prefixes, scores, guidance)

    monkeypatch.setattr(Steering, "apply", unlucky)
    before, after = host.step({0: 4, 1: 4, 2: 4})
    assert after.isfinite().sum(1).tolist() == [5, tiny.VOCABULARY, 30]
    assert torch.equal(after[1], before[1])
    assert "left unsteered" in caplog.text
    assert "do not suit this run" in caplog.text


def test_mistakes_are_refused_at_the_start_or_with_a_400(guided, assets, run):
    with pytest.raises(ValuetreeError, match="--additional-config"):
        Host(guided, assets.llama)
    with pytest.raises(ValuetreeError, match="--speculative-config"):
        Host(guided, assets.llama, speculative=object(), proxy=str(run))
    for asked in ({"strength": -1}, {"strength": float("nan")}, {"branching": 10**6}, {"mix": "a"}):
        with pytest.raises(ValueError, match=f"vllm_xargs: {next(iter(asked))}"):
            guided.validate_params(SimpleNamespace(extra_args=asked))
