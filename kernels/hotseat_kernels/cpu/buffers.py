"""Memory for what recorded kernel calls put out. It must stay where it is, and is reused while it is in the cache."""

import math
import weakref
from collections import defaultdict

import torch
from torch import Tensor


class Buffers:
    """Never frees. When a tensor and all its views are gone, a later one gets its place, as it will in each replay."""

    def __init__(self) -> None:
        self._spare: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._by_address: dict[int, Tensor] = {}

    def empty(self, *shape: int) -> Tensor:
        count = math.prod(shape)
        # Powers of two, so that recordings of different sizes share.
        size = 1 << max(count - 1, 0).bit_length()
        spare = self._spare[size]
        whole = spare.pop() if spare else torch.empty(size, dtype=torch.float32, device="cpu")
        self._by_address[whole.data_ptr()] = whole
        # The tensor's storage holds this array for as long as any view lives.
        part = whole.numpy()[:count]
        weakref.finalize(part, spare.append, whole).atexit = False
        return torch.from_numpy(part).view(shape)

    def alias(self, tensor: Tensor) -> Tensor:
        """The memory of a tensor from `empty`, with no claim on it."""
        if not tensor.numel():
            return tensor.clone()
        return self._by_address[tensor.data_ptr()][: tensor.numel()].view(tensor.shape)
