"""The heads on a critic's last hidden state."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_RANK = 32


class ValueHead(nn.Module):
    """A linear head that learns on standardised states, and is stored as a plain `score` layer.

    Stock sequence classifiers have no bias. So the constant 1 of the bias and of the centring is
    itself read off the state h, as `unit` . h, which is near 1 for every h. The head is then
    exactly linear in h.
    """

    mean: Tensor
    std: Tensor
    start: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(()))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))
        self.register_buffer("start", torch.zeros(width))  # An earlier critic's head, if any.

    def standardise_by(self, mean: Tensor, variance: Tensor) -> None:
        """Take the states' statistics, by feature. One that hardly varies gets a floor."""
        self.mean.copy_(mean)
        self.std.copy_((variance + 1e-4 * variance.median() + 1e-12).sqrt())

    def folded(self) -> Tensor:
        """The head as one vector [width], to multiply raw states by."""
        unit = self.mean / self.std**2 / (1 + (self.mean / self.std).square().sum())
        scaled = self.weight / self.std
        return self.start + scaled + (self.bias - (scaled * self.mean).sum()) * unit

    def forward(self, hidden: Tensor) -> Tensor:
        """States [..., width] to values [...], in fp32."""
        return hidden.float() @ self.folded()


class TokenHead(nn.Module):
    """The all-token head: at the state s, it estimates V(s a) - V(s) for any token a, by part.

    It is [tanh(D h), 1] U e(a), where h is the standardised state, and e(a) is the token's
    embedding, centred and of unit length.
    """

    mean: Tensor
    std: Tensor
    centre: Tensor

    def __init__(self, width: int, embeddings: Tensor, parts: int, seed: int = 0) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.down = nn.Parameter(torch.randn(width, _RANK, generator=generator) / (2 * width**0.5))
        self.up = nn.Parameter(torch.zeros(parts, _RANK + 1, embeddings.shape[1]))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))
        self.register_buffer("centre", embeddings.detach().mean(0, dtype=torch.float32))

    def forward(self, hidden: Tensor, embedded: Tensor) -> Tensor:
        """States [N, width] and embeddings [N, K, E] of K tokens for each, to [N, K, parts]."""
        standardised = (hidden.float() - self.mean) / self.std
        features = F.pad(torch.tanh(standardised @ self.down), (0, 1), value=1.0)
        directions = torch.einsum("nr,pre->nep", features, self.up)
        return F.normalize(embedded.float() - self.centre, dim=2) @ directions
