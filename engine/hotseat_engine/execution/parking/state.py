"""All that one rank has parked, and what it keeps of that after waking."""

import ctypes
import gc
import platform
from collections.abc import Sequence

import torch

from hotseat_engine.execution.parking.cache import ParkedCache
from hotseat_engine.execution.parking.copies import FileCopy, HostCopy, PinnedCopy
from hotseat_engine.execution.parking.weights import CopiedWeights, MappedWeights, ParkedWeights, find_tensors
from hotseat_engine.models.batch import LayerCache


def parks_to_file(device: torch.device) -> bool:
    return device.type == "cpu"


class Parking:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._weights: dict[object, ParkedWeights] = {}
        """By the object that holds them."""
        self._cache: ParkedCache | None = None
        self._used_cache: ParkedCache | None = None
        """Freeing pinned memory or a large file takes time, so a copy that has been restored waits for `settle`."""

    @property
    def num_bytes(self) -> int:
        return sum(each.num_bytes for each in self._weights.values()) + (self._cache.num_bytes if self._cache else 0)

    def park(
        self, owners: Sequence[object], caches: Sequence[LayerCache | None], kept: Sequence[Sequence[int]]
    ) -> None:
        """Copies the kept rows of the caches, which the caller then drops, and parks the tensors of the owners."""
        self._used_cache = None
        self._cache = ParkedCache(caches, kept, self._new_copy)
        for owner in owners:
            if owner in self._weights:
                self._weights[owner].park()
            elif tensors := find_tensors(owner, self._device):
                to_file = parks_to_file(self._device)
                self._weights[owner] = MappedWeights(tensors) if to_file else CopiedWeights(tensors, self._device)
        self._synchronize()

    def release_memory(self) -> None:
        """Gives the system what Python, torch and malloc keep of the memory that has been freed."""
        gc.collect()
        if self._device.type == "cuda":
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
            torch._C._host_emptyCache()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    def wake(self, caches: Sequence[LayerCache | None]) -> None:
        """Brings back the weights, and fills new caches."""
        assert self._cache is not None
        for weights in self._weights.values():
            weights.wake()
        self._cache.restore(caches)
        self._synchronize()
        self._used_cache, self._cache = self._cache, None

    def settle(self) -> bool:
        """Does a small part of what `wake` left for later. False if nothing was left."""
        if self._used_cache is None:
            return any(weights.settle() for weights in self._weights.values())
        self._used_cache = None
        if self._device.type == "cuda":
            torch._C._host_emptyCache()
        return True

    def forget(self, owner: object) -> None:
        """Drops the copy of an owner's tensors, which are about to change."""
        if weights := self._weights.pop(owner, None):
            while weights.settle():
                pass

    def _new_copy(self, size: int) -> HostCopy:
        return FileCopy(size) if parks_to_file(self._device) else PinnedCopy(size, self._device)

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
