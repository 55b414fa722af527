"""Memory for weights and states, on huge pages where the system has them.

A decode step reads every weight once. With 4 KiB pages, that is a TLB miss every 4 KiB.
"""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_ALIGNMENT = 64


class Arena:
    """A bump allocator of tensors. Each mapped chunk is unmapped when its last tensor is freed."""

    def __init__(self, chunk_bytes: int) -> None:
        self._chunk_bytes = chunk_bytes
        self._rest = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            # Pages that are never touched cost nothing, so the end of the old chunk is no loss.
            chunk = mmap.mmap(-1, max(size, self._chunk_bytes), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):
                chunk.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(chunk, dtype=torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % _ALIGNMENT :]
        return taken.view(dtype).view(shape)
