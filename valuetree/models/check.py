"""Holding a faster way to run a model to its own forward pass, on a small tree of texts."""

from random import Random
from typing import Any

import torch
from torch import Tensor

from valuetree.errors import ValuetreeError
from valuetree.models.structure import (
    backbone,
    input_embeddings,
    twin,
    unwrapped,
    window_of,
    with_fp32_outputs,
)
from valuetree.models.texts import use_exact_attention
from valuetree.runtime.settings import MAX_TOKENS

# Two branches of a prompt, a longer prompt read beside it, and one read apart.
# Each ends in two generated tokens.
_TEXTS = [[3, 1, 4, 1, 5], [3, 1, 4, 2, 6], [2, 7, 1, 8, 2, 8, 1, 8, 2, 8, 4], [1, 6, 1, 8, 3, 3]]
_COMMON = 3  # How many tokens the first two share.
_LEAD_IN = 300
_FP32_TOLERANCE = 5e-3  # Of the outputs' size.
_NOISE_TOLERANCE = 3  # In half precision: times what rounding is seen to move an output.


def with_narrow_window(model: Any, long: bool = False) -> Any:
    """A twin whose sliding window a `Check`'s texts outrun. The model, if it has none."""
    width = 2 * _LEAD_IN // 3 if long else 4
    config = backbone(model).config
    window = getattr(config, "sliding_window", None)
    if not isinstance(window, int) or window <= width:
        return model
    if window >= getattr(config, "max_position_embeddings", window + 1):
        return model  # No text meets this window.
    narrow = twin(model)
    body = backbone(narrow)
    for holder in (body.config, *body.modules()):
        if getattr(holder, "sliding_window", None) == window:
            holder.sliding_window = width
    return narrow


class Check:
    """What a model itself gives on the test's texts: its logits or, for a critic, its states.

    A model that no back end could run is refused here, by its `name`.
    """

    def __init__(self, model: Any, is_critic: bool, name: str, long: bool = False) -> None:
        """With `long`, the texts follow several hundred other tokens, if the model has room."""
        window = window_of(backbone(model).config) or MAX_TOKENS
        count = min(_LEAD_IN, window - 1 - max(map(len, _TEXTS))) if long else 0
        self._lead_in = Random(0).choices(
            range(min(_LEAD_IN, len(input_embeddings(model)))), k=count
        )
        self.texts = [self._lead_in + text for text in _TEXTS]
        self._own = unwrapped(twin(model))
        self.is_critic = is_critic
        use_exact_attention(backbone(self._own).config)
        if self._own.config.is_encoder_decoder:
            raise ValuetreeError(f"the engine cannot run {name}: it is not a causal decoder")
        for child_name, child in list(self._own.named_children()):
            if not is_critic and child is self._own.get_output_embeddings():
                setattr(self._own, child_name, with_fp32_outputs(child))
        by_text = [self._read(text) for text in _TEXTS]
        outputs = torch.cat(by_text)
        if not outputs.isfinite().all():
            raise ValuetreeError(
                f"{name} gives NaN or infinity: check its weights, or try --dtype float32"
            )
        self.expected = torch.stack([each[-1] for each in by_text])
        self._spread = outputs.std(0) + 1e-3 * outputs.abs().mean() + 1e-12
        self._tolerance = self._tolerance_for(outputs)
        if not self._agree(by_text[0][:_COMMON], by_text[1][:_COMMON]):
            raise ValuetreeError(
                f"the engine cannot run {name}: it is not causal, "
                "since later tokens change earlier ones"
            )

    def is_met_by(self, found: Tensor) -> bool:
        """Whether these are the model's own outputs at the end of each of `texts`."""
        return self._agree(found.float(), self.expected)

    def _read(self, text: list[int]) -> Tensor:
        tokens = torch.tensor([self._lead_in + text], device=input_embeddings(self._own).device)
        if self.is_critic:
            output = backbone(self._own)(input_ids=tokens, use_cache=False).last_hidden_state
        else:
            output = self._own(input_ids=tokens, use_cache=False).logits
        return output[0, -len(text) :].to(tokens.device, torch.float32, copy=True)

    def _agree(self, found: Tensor, expected: Tensor) -> bool:
        # The mean forgives one row in which rounding sent a token to another expert.
        return bool(self._sizes(found - expected).mean() <= self._tolerance)

    def _sizes(self, rows: Tensor) -> Tensor:
        """Each row's norm, without what would drown a real difference.

        A shift of all logits changes no probability, and a few huge features fill GPT-2's states.
        """
        rows = rows / self._spread if self.is_critic else rows - rows.mean(1, keepdim=True)
        return rows.norm(dim=1)

    def _tolerance_for(self, outputs: Tensor) -> Tensor:
        # Measured from the average output, so that giving that for every text cannot pass.
        least = _FP32_TOLERANCE * self._sizes(outputs - outputs.mean(0)).mean()
        least += 64 * torch.finfo().eps * outputs.norm(dim=1).mean()  # fp32 rounds too.
        precision = torch.finfo(input_embeddings(self._own).dtype)
        if precision.bits >= 32:
            return least
        noise = self._sizes(self._jittered(precision.eps) - outputs)
        return least.maximum(_NOISE_TOLERANCE * noise.mean())

    def _jittered(self, step: float) -> Tensor:
        """The outputs with each embedding moved by a rounding step, so that all rounds anew."""
        generator = torch.Generator().manual_seed(0)

        def jitter(module: Any, inputs: Any, embedded: Tensor) -> Tensor:
            steps = torch.randint(-1, 2, embedded.shape, generator=generator)
            return (embedded * (1 + step * steps).to(embedded.device)).to(embedded.dtype)

        with backbone(self._own).get_input_embeddings().register_forward_hook(jitter):
            return torch.cat([self._read(text) for text in _TEXTS])
