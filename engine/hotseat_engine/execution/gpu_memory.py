"""Sizes the KV cache from what a card really has left, in place of the plan's estimate."""

from collections.abc import Callable

import torch
from torch import Tensor

# The context was there before anything could be measured.
_CONTEXT_BYTES = 600 << 20
# What libraries take outside torch, NCCL's buffers included. More than this is another program's doing.
_MOST_LIBRARY_BYTES = 1 << 30
# For the graphs, and for what libraries take later.
_SPARE_BYTES = 768 << 20
# Samplers make copies of the logits.
_LOGIT_COPIES = 3


class GpuMemory:
    """Make it before the weights are loaded."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._others = self._outside_torch()
        self._reserved_before = torch.cuda.memory_reserved(device)

    def room_for_cache(self, budget: int, run_largest_step: Callable[[], Tensor]) -> int:
        """The bytes that are left of the budget, or of the card if other programs hold more than the rest of it."""
        device = self._device
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        later = _SPARE_BYTES + _LOGIT_COPIES * run_largest_step().nbytes
        peak = torch.cuda.max_memory_reserved(device)
        torch.cuda.empty_cache()
        libraries = min(max(self._outside_torch() - self._others, 0), _MOST_LIBRARY_BYTES)
        own = peak - self._reserved_before + _CONTEXT_BYTES + libraries
        free = torch.cuda.mem_get_info(device)[0] - (peak - torch.cuda.memory_reserved(device))
        return min(budget - own, free) - later

    def _outside_torch(self) -> int:
        free, total = torch.cuda.mem_get_info(self._device)
        return total - free - torch.cuda.memory_reserved(self._device)
