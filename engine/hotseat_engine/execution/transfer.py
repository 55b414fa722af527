"""Asynchronous copies between host and device. On a CPU they cost nothing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device, into: Tensor | None = None) -> Tensor:
    """Starts copying the array to a new tensor on the device, or to the start of `into`."""
    source = torch.from_numpy(array)
    if device.type == "cuda":
        # Torch does not reuse this pinned buffer until the copy is done, so no reference to it need be kept.
        source = source.pin_memory()
    return source.to(device, non_blocking=True) if into is None else into[: len(array)].copy_(source, non_blocking=True)


class Download:
    """Starts one copy of several tensors to the host, where `wait` returns them. Each must have a 32-bit type."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._layouts = [(each.shape, np.float32 if each.is_floating_point() else np.int32) for each in tensors]
        words = [each.flatten().view(torch.int32) for each in tensors]
        joined = words[0] if len(words) == 1 else torch.cat(words)
        self._words = joined.to("cpu", non_blocking=True)
        self._done = torch.cuda.current_stream(joined.device).record_event() if joined.is_cuda else None

    def wait(self) -> list[NDArray[Any]]:
        if self._done is not None:
            self._done.synchronize()
        words, arrays = self._words.numpy(), []
        for shape, dtype in self._layouts:
            arrays.append(words[: math.prod(shape)].view(dtype).reshape(shape))
            words = words[math.prod(shape) :]
        return arrays
