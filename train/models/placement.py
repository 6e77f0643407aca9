"""Where the models of one architecture run, and in which way."""

from itertools import accumulate
from typing import Any

import torch

from valuetree.decode.backends.choose import verified
from valuetree.errors import is_out_of_memory
from valuetree.models.check import Check, with_narrow_window
from valuetree.models.cpu import PackedWeight, speed_up
from valuetree.models.critics import CriticModel
from valuetree.models.structure import twin
from valuetree.models.texts import read_packed, read_padded
from valuetree.runtime.devices import device_of, resolved
from valuetree.runtime.processes import World
from valuetree.train.settings import FitSettings


class Placement:
    """The fastest ways to sample from such a model, and to read whole texts, that give its outputs.

    Those that share `packed` pack each frozen weight once.
    """

    def __init__(
        self,
        model: Any,
        settings: FitSettings,
        world: World,
        packed: dict[int, PackedWeight],
        critic: CriticModel | None = None,
    ) -> None:
        loading = settings.loading
        self.settings = settings
        self.world = world
        self.device = device_of(loading)
        self.dtype: torch.dtype = getattr(torch, resolved(loading).dtype)
        self._packed = packed
        model = self.on_device(model)
        quiet = critic is not None
        self.new_runner = verified(model, critic, loading.backend, quiet, loading.cuda_graphs).kind
        with torch.inference_mode():
            model = with_narrow_window(model)
            check = Check(model, is_critic=True, name=type(model).__name__)
            is_packed = loading.backend != "stock" and _can_pack(model, check)
        self.read = read_packed if is_packed else read_padded
        self.width = check.expected.shape[1]

    def on_device(self, model: Any) -> Any:
        """Under FSDP, the frozen models are loaded on the host."""
        return twin(model).to(self.device) if self.world.fsdp else model

    def speed_up(self, model: Any) -> None:
        """Swap a model's frozen layers for faster ones, if it was seen to allow that."""
        if self.read is read_packed:
            speed_up(model, self._packed, few_rows=False)

    def autocast(self) -> torch.autocast:
        """The context in which products take the training's dtype."""
        is_bf16 = self.dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, enabled=is_bf16)


def _can_pack(model: Any, check: Check) -> bool:
    """Whether texts laid end to end, and read by our attention and layers, keep their states."""
    fast = twin(model)
    speed_up(fast, few_rows=False)
    ends = [end - 1 for end in accumulate(map(len, check.texts))]
    try:
        return check.is_met_by(read_packed(fast, check.texts)[ends])
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return False
