"""The logits of a few tokens, without those of the whole vocabulary."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from valuetree.models.cpu import FrozenLinear, bias_of, matrix
from valuetree.models.structure import input_embeddings, project, unwrapped

_CHECKED_TOKENS = 256
_PROBE_SCALE = 64  # A cap on the logits shows only when they are large.


class OutputRows:
    """Reads a frozen model's output layer by row, if the model adds no scale, cap or adapter."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @property
    def usable(self) -> bool:
        """Whether the rows give the model's own logits. This is checked on first use."""
        return self._layer is not None

    def logits(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """States [N, width] and K tokens for each, to their logits [N, K] in fp32."""
        assert self._layer is not None, "the rows are not usable"
        return _by_rows(*self._layer, hidden, tokens)

    @cached_property
    def _layer(self) -> tuple[Tensor, Tensor | None] | None:
        layer = unwrapped(self._model).get_output_embeddings()
        if type(layer) not in (nn.Linear, FrozenLinear):
            return None
        weight = matrix(layer)
        bias = bias_of(layer)
        embeddings = input_embeddings(self._model).data
        if weight.device != embeddings.device:
            return None
        if weight.equal(embeddings):  # They are tied, so an unpacked copy need not be kept.
            weight = embeddings
        return (weight, bias) if self._is_plain(weight, bias) else None

    def _is_plain(self, weight: Tensor, bias: Tensor | None) -> bool:
        probe = torch.randn(1, weight.shape[1], generator=torch.Generator().manual_seed(0))
        probe = (_PROBE_SCALE * probe).to(weight)
        whole = project(self._model, probe)
        if whole.shape[1] != len(weight):
            return False
        spread = torch.linspace(0, len(weight) - 1, _CHECKED_TOKENS)
        tokens = spread.long()[None].to(weight.device)
        expected = whole.gather(1, tokens)
        error = _by_rows(weight, bias, probe, tokens) - expected
        return bool(error.norm() <= 1e-4 * expected.norm())


def _by_rows(weight: Tensor, bias: Tensor | None, hidden: Tensor, tokens: Tensor) -> Tensor:
    rows = F.embedding(tokens, weight).float()
    logits = (hidden.float()[:, None] @ rows.mT)[:, 0]
    return logits if bias is None else logits + bias[tokens]
