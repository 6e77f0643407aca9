"""The check that chooses a back end passes right ones, in any precision, and no wrong one."""

import pytest
import torch

from tests.support import families, tiny
from valuetree.decode.backends.choose import verified
from valuetree.decode.backends.runner import Runner
from valuetree.decode.backends.stock import StockRunner
from valuetree.decode.backends.tree import TreeRunner
from valuetree.errors import ValuetreeError
from valuetree.models.critics import CriticModel

FAULTS = {
    "a constant row": lambda logits: logits.mean(1, keepdim=True).expand_as(logits),
    "one row for all": lambda logits: logits.mean(0).expand_as(logits),
    "a fifth off": lambda logits: logits + 0.2 * (logits - logits.mean(1, keepdim=True)),
}


def gpt2_like(dtype):
    """Its logits lie near -100."""
    model = tiny.language_model("gpt2", initializer_range=0.1, tie_word_embeddings=False)
    model.lm_head.weight.data *= 10
    model.lm_head.weight.data[:, 0] = 1
    model.transformer.ln_f.weight.data[0] = 0
    model.transformer.ln_f.bias.data[0] = -100
    return model.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_logits_are_seen_however_far_from_zero_they_lie(fault, dtype, monkeypatch):
    model = gpt2_like(dtype)
    assert isinstance(verified(model), TreeRunner)
    monkeypatch.setattr(TreeRunner, "logits", lambda *given: FAULTS[fault](Runner.logits(*given)))
    with pytest.raises(ValuetreeError, match="not its own"):
        verified(model, backend="tree")


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
def test_a_right_back_end_passes_in_half_precision(family):
    model = families.build(family).bfloat16()
    assert isinstance(verified(model), TreeRunner)
    assert isinstance(verified(model, CriticModel(model, torch.nn.Linear(16, 1))), TreeRunner)


def test_a_window_that_the_model_ignores_is_seen_although_no_test_text_reaches_it():
    model = tiny.language_model("gpt_neox", sliding_window=50)
    assert isinstance(verified(model, quiet=True), StockRunner)


def test_the_runner_has_the_models_own_window():
    runner = verified(tiny.language_model("mistral", sliding_window=50))
    assert isinstance(runner, TreeRunner)
    assert runner.body.config.sliding_window == 50


def test_attention_is_kept_off_cudnn():
    torch.backends.cuda.enable_cudnn_sdp(True)
    verified(tiny.language_model("gpt2"))
    assert not torch.backends.cuda.cudnn_sdp_enabled()
