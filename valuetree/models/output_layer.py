"""A frozen model's logits: of the whole vocabulary, or of a few tokens alone."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from valuetree.models.cpu import FrozenLinear, bias_of, matrix
from valuetree.models.precision import in_fp32
from valuetree.models.structure import input_embeddings, project, unwrapped

_PROBE_SCALE = 64  # A cap on the logits shows only when they are large.


class OutputLayer:
    """Calls the output layer directly, if the model is seen to add no scale, cap or adapter."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._layer = unwrapped(model).get_output_embeddings()

    def logits(self, hidden: Tensor) -> Tensor:
        """States [N, width] to logits [N, vocabulary], in fp32."""
        return in_fp32(self._layer, hidden) if self.is_plain else project(self._model, hidden)

    def logits_of(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """States [N, width] and K tokens for each, to their logits [N, K] in fp32."""
        if not self.is_plain:
            return project(self._model, hidden).gather(1, tokens)
        rows = F.embedding(tokens, self._weight).float()
        logits = (rows @ hidden.float()[:, :, None])[..., 0]
        bias = bias_of(self._layer)
        return logits if bias is None else logits + bias[tokens]

    @cached_property
    def is_plain(self) -> bool:
        """Whether the layer alone gives the model's logits."""
        layer = self._layer
        embeddings = input_embeddings(self._model)
        if type(layer) not in (nn.Linear, FrozenLinear) or layer.weight.device != embeddings.device:
            return False
        probe = torch.randn(1, layer.in_features, generator=torch.Generator().manual_seed(0))
        probe = (_PROBE_SCALE * probe).to(embeddings)
        expected = project(self._model, probe)
        found = in_fp32(layer, probe)
        return found.shape == expected.shape and bool(
            (found - expected).norm() <= 1e-4 * expected.norm()
        )

    @cached_property
    def _weight(self) -> Tensor:
        weight = matrix(self._layer)
        embeddings = input_embeddings(self._model).data
        is_tied = weight.shape == embeddings.shape and weight.equal(embeddings.to(weight.dtype))
        return embeddings if is_tied else weight  # An unpacked copy need not be kept.
