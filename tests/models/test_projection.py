"""From hidden states to logits: accurate in half precision, and with the model left alone."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support import families, plain, tiny
from valuetree.decode.backends.choose import verified
from valuetree.decode.text.task import Task
from valuetree.decode.tree import Node
from valuetree.models.inference import for_inference
from valuetree.models.structure import project


def far_from_zero(kind="gpt2", **changes):
    """A model and states whose logits lie near -100, as GPT-2's do."""
    model = tiny.language_model(kind, **changes).requires_grad_(False)
    model.get_output_embeddings().weight[:, 0] = 1
    hidden = torch.randn(5, 16)
    hidden[:, 0] = -100
    return model, hidden


@pytest.mark.parametrize("prepare", [copy.copy, for_inference])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["gpt2", "phi"])  # phi's output layer has a bias.
def test_half_precision_logits_are_not_rounded(kind, dtype, prepare):
    model, hidden = far_from_zero(kind, intermediate_size=32)
    if kind == "phi":
        model.lm_head.bias.normal_(0, 0.3)
    model, hidden = model.to(dtype), hidden.to(dtype)
    expected = copy.deepcopy(model).float().lm_head(hidden.float())
    torch.testing.assert_close(project(prepare(model), hidden), expected, atol=5e-3, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("prepare", [copy.copy, for_inference])
def test_an_adapter_on_the_output_layer_counts_in_half_precision(prepare):
    model, hidden = far_from_zero("llama")
    model = get_peft_model(model.bfloat16(), LoraConfig(target_modules=["lm_head"]))
    model.lm_head.lora_B["default"].weight.data.normal_(0, 0.01)
    hidden = hidden.bfloat16()
    expected = copy.deepcopy(model).float().lm_head(hidden.float())
    torch.testing.assert_close(project(prepare(model), hidden), expected, atol=0.02, rtol=0)


def test_under_autocast_the_logits_are_not_rounded_and_have_gradients():
    model, hidden = far_from_zero()
    model = model.bfloat16().float().requires_grad_(True)
    hidden = hidden.bfloat16().float().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        found = project(model, hidden)
    expected = model.lm_head(hidden)
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=0)
    leaves = [hidden, model.lm_head.weight]
    ours, theirs = (torch.autograd.grad(each.sum(), leaves) for each in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0.02)


def test_another_thread_can_run_the_model_in_the_middle_of_a_projection():
    model = tiny.language_model("opt")
    expected = plain.logits(model, [4, 5, 6])
    found = []

    def interrupt(layer, inputs):
        hook.remove()
        with ThreadPoolExecutor(1) as pool:
            found.append(pool.submit(plain.logits, model, [4, 5, 6]).result())

    hook = model.lm_head.register_forward_pre_hook(interrupt)
    project(model, torch.ones(3, 8))
    assert found[0].equal(expected)


@pytest.mark.parametrize(
    ("family", "dtype", "by_rows"),
    [
        ("gpt2", torch.float32, True),
        ("gpt2", torch.bfloat16, True),
        ("phi", torch.float32, True),
        ("gemma2", torch.float32, False),
        ("granite", torch.float32, False),
    ],
)
def test_the_logits_of_a_few_tokens_are_the_models_own(family, dtype, by_rows):
    runner = verified(families.build(family).to(dtype))
    prefixes = [Node.root(Task(ids, 1)).prefix for ids in ([4, 5, 6], [7])]
    tokens = torch.tensor([[3, 9, 3], [0, 33, 1]])
    found = runner.logits_of(prefixes, tokens)
    assert runner._output.is_plain == by_rows
    expected = runner.logits(prefixes).gather(1, tokens)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
