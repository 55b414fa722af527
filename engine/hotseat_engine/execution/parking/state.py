"""All that one rank has parked, and what it keeps of that after waking."""

import ctypes
import functools
import gc
import platform
from collections.abc import Sequence

import torch

from hotseat_engine.execution.layout import Step
from hotseat_engine.execution.parking.cache import Caches, ParkedCache
from hotseat_engine.execution.parking.copies import FileCopy, PinnedCopy
from hotseat_engine.execution.parking.weights import CopiedWeights, MappedWeights, ParkedWeights, find_tensors

# A step may wait for a chunk of a CPU's cache. A GPU's is large, so that each layer's part is worth its launches.
_FILE_CHUNK_BYTES = 8 << 20
_PINNED_CHUNK_BYTES = 256 << 20


def parks_to_file(device: torch.device) -> bool:
    return device.type == "cpu"


class Parking:
    def __init__(self, device: torch.device) -> None:
        self._device, self._to_file = device, parks_to_file(device)
        self._weights: dict[object, ParkedWeights] = {}
        """By the object that holds them."""
        self._cache: ParkedCache | None = None

    def park(self, owners: Sequence[object], caches: Caches, kept: Sequence[Sequence[int]]) -> int:
        """Parks the owners' tensors, and the kept rows of the caches, which the caller then drops. Returns the size."""
        if self._cache is not None:
            self._cache.restore_all()
            self._cache = None
        # The weights go first, since freeing them makes room for the copy of a CPU's cache.
        for owner in owners:
            if owner in self._weights:
                self._weights[owner].park()
            elif tensors := find_tensors(owner, self._device):
                self._weights[owner] = MappedWeights(tensors) if self._to_file else CopiedWeights(tensors, self._device)
        if self._to_file:
            self._cache = ParkedCache(caches, kept, _FILE_CHUNK_BYTES, FileCopy)
        else:
            new_copy = functools.partial(PinnedCopy, device=self._device)
            self._cache = ParkedCache(caches, kept, _PINNED_CHUNK_BYTES, new_copy)
        self._synchronize()
        return self._weight_bytes() + self._cache.num_bytes

    def release_memory(self) -> None:
        """Gives the system what Python, torch and malloc keep of the memory that has been freed."""
        gc.collect()
        if self._device.type == "cuda":
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
        self._release_pinned_memory()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    def wake(self, caches: Caches) -> int:
        """Brings back the weights, and takes new caches. Returns the size of what it keeps for the next park."""
        assert self._cache is not None
        for weights in self._weights.values():
            weights.wake()
        self._cache.restore_to(caches)
        # A GPU's cache comes back much faster than a CPU's, and its copy holds memory that cannot be reclaimed.
        if not self._to_file:
            self._cache.restore_all()
        self._synchronize()
        return self._weight_bytes()

    def prepare_for(self, step: Step) -> None:
        """Call it before each step that has requests."""
        if self._cache is not None:
            self._cache.restore_for(step)

    def settle(self) -> bool:
        """Does a small part of what `wake` left for later. False if nothing was left."""
        if self._cache is None:
            return any(weights.settle() for weights in self._weights.values())
        if not self._cache.restore_next():
            self._cache = None
            self._release_pinned_memory()
        return True

    def forget(self, owner: object) -> None:
        """Drops the copy of an owner's tensors, which are about to change."""
        if weights := self._weights.pop(owner, None):
            while weights.settle():
                pass

    def _weight_bytes(self) -> int:
        return sum(each.num_bytes for each in self._weights.values())

    def _release_pinned_memory(self) -> None:
        if self._device.type == "cuda":
            torch._C._host_emptyCache()

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
