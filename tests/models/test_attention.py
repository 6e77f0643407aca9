"""Our causal attention against its definition."""

import pytest
import torch

from valuetree.models.attention import Layer, causal

LENGTH = 600


def defined(query, key, value, window, cap):
    scores = query @ key.mT
    if cap:
        scores = cap * torch.tanh(scores / cap)
    behind = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
    unseen = (behind < 0) | (behind >= (window or LENGTH))
    return scores.masked_fill(unseen, -torch.inf).softmax(-1) @ value


@pytest.mark.parametrize(("window", "cap"), [(None, None), (70, None), (None, 2.0), (300, 2.0)])
def test_it_is_right_and_keeps_no_scores_for_the_backward_pass(window, cap):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 4, LENGTH, 4, requires_grad=True) for _ in range(3)]
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        found = causal(Layer(0, window, cap), *inputs)
    one_head = 4 * LENGTH**2
    assert sum(kept.values()) < 1.5 * one_head  # The mask, which all texts and heads share.
    expected = defined(*inputs, window, cap)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    ours, theirs = (torch.autograd.grad(each.square().sum(), inputs) for each in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)
