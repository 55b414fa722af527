"""Sizes the KV cache from what a GPU really has left, in place of the plan's estimate."""

from collections.abc import Callable

import torch
from torch import Tensor

# An estimate of the CUDA context, which exists before anything can be measured.
_CONTEXT_BYTES = 600 << 20
# The most that libraries such as NCCL allocate outside torch. Any more is taken to be another program's.
_MAX_LIBRARY_BYTES = 1 << 30
# Headroom for the CUDA graphs, and for what libraries allocate later.
_HEADROOM_BYTES = 768 << 20
# Samplers make copies of the logits.
_LOGIT_COPIES = 3


class GpuMemory:
    """Profiles this process's use of a GPU. Make it before the weights are loaded, since it takes a baseline."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._outside_before = self._outside_torch()
        self._reserved_before = torch.cuda.memory_reserved(device)

    def room_for_cache(self, budget: int, run_largest_step: Callable[[], Tensor], is_shared: bool) -> int:
        """The bytes left for the KV cache: the rest of the budget, or the GPU's free memory if that is less."""
        device = self._device
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        headroom = _HEADROOM_BYTES + _LOGIT_COPIES * run_largest_step().nbytes
        peak = torch.cuda.max_memory_reserved(device)
        torch.cuda.empty_cache()
        # On a shared GPU other engines allocate meanwhile, and the plan reserves the libraries' memory.
        libraries = 0 if is_shared else min(max(self._outside_torch() - self._outside_before, 0), _MAX_LIBRARY_BYTES)
        used = peak - self._reserved_before + _CONTEXT_BYTES + libraries
        free = torch.cuda.mem_get_info(device)[0] - (peak - torch.cuda.memory_reserved(device))
        return min(budget - used, free) - headroom

    def _outside_torch(self) -> int:
        free, total = torch.cuda.mem_get_info(self._device)
        return total - free - torch.cuda.memory_reserved(self._device)
