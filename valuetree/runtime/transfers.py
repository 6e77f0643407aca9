"""Moving small tables between the host and a device, without making either wait."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def has_streams(device: torch.device) -> bool:
    """Whether the device has CUDA's streams, events and graphs."""
    return device.type != "cpu" and hasattr(torch.get_device_module(device), "CUDAGraph")


def upload(values: ArrayLike | Tensor, device: torch.device) -> Tensor:
    """A copy from ordinary memory would wait for all the work that the device has queued."""
    if not isinstance(values, Tensor):
        values = torch.from_numpy(np.ascontiguousarray(values))
    if values.device == device:
        return values
    if values.device.type == "cpu" and has_streams(device):
        pinned = values.pin_memory() if device.type == "cuda" else values
        return pinned.to(device, non_blocking=True)
    return values.to(device)


class Download:
    """Copies that begin now, and are waited for only when they are read."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = [each.to("cpu", non_blocking=has_streams(each.device)) for each in tensors]
        self._events = []
        for device in filter(has_streams, {each.device for each in tensors}):
            cuda: Any = torch.get_device_module(device)
            self._events.append(cuda.current_stream(device).record_event())

    def arrays(self) -> list[np.ndarray]:
        """The tensors, on the host. Work that was queued after them is not waited for."""
        for event in self._events:
            event.synchronize()
        arrays = [each.numpy() for each in self._copies]
        # Pinned memory is slow to get more of, so a caller must not be left holding it.
        return [array.copy() for array in arrays] if self._events else arrays
