"""Output buffers for recorded kernel calls. Their addresses must stay valid, and reuse keeps them in the CPU cache."""

import math
import weakref
from collections import defaultdict

import torch
from torch import Tensor


class Buffers:
    """Never frees memory. Once a tensor and its views are gone, a later tensor takes its buffer, as in each replay."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._by_address: dict[int, Tensor] = {}

    def empty(self, *shape: int) -> Tensor:
        count = math.prod(shape)
        # Sizes are powers of two, so that recordings of different batch sizes share buffers.
        size = 1 << max(count - 1, 0).bit_length()
        free = self._free[size]
        buffer = free.pop() if free else torch.empty(size, dtype=torch.float32, device="cpu")
        self._by_address[buffer.data_ptr()] = buffer
        # The tensor's storage holds this array for as long as any view lives.
        part = buffer.numpy()[:count]
        weakref.finalize(part, free.append, buffer).atexit = False
        return torch.from_numpy(part).view(shape)

    def alias(self, tensor: Tensor) -> Tensor:
        """A view of a tensor from `empty` that does not keep its buffer from being reused."""
        if not tensor.numel():
            return tensor.clone()
        return self._by_address[tensor.data_ptr()][: tensor.numel()].view(tensor.shape)
