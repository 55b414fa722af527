"""All that one rank has parked, and what it keeps of that after waking."""

import ctypes
import functools
import gc
import platform
from collections.abc import Sequence

import torch

from hotseat_engine.execution.layout import Step
from hotseat_engine.execution.parking.cache import ParkedRows, group_tensors
from hotseat_engine.execution.parking.copies import FileCopy, PinnedCopy
from hotseat_engine.execution.parking.weights import CopiedWeights, MappedWeights, ParkedWeights, find_tensors
from hotseat_engine.models.batch import LayerCache

# A step may wait for a chunk of a CPU's cache. A GPU's is large, so that each layer's part is worth its launches.
_FILE_CHUNK_BYTES = 8 << 20
_PINNED_CHUNK_BYTES = 256 << 20


def parks_to_file(device: torch.device) -> bool:
    return device.type == "cpu"


class Parking:
    def __init__(self, device: torch.device, num_groups: int) -> None:
        self._device, self._to_file = device, parks_to_file(device)
        self._weights: dict[object, ParkedWeights] = {}
        """By the object that holds them."""
        new_pinned = functools.partial(PinnedCopy, device=device)
        self._groups = [
            ParkedRows(_FILE_CHUNK_BYTES, FileCopy) if self._to_file else ParkedRows(_PINNED_CHUNK_BYTES, new_pinned)
            for _ in range(num_groups)
        ]
        self._has_unused_pinned_memory = False

    @property
    def num_bytes(self) -> int:
        return sum(each.num_bytes for each in self._weights.values()) + sum(each.num_bytes for each in self._groups)

    def park(
        self, owners: Sequence[object], caches: Sequence[LayerCache | None], kept: Sequence[Sequence[int]]
    ) -> None:
        """Parks the owners' tensors, and the kept rows of the caches, which the caller then drops."""
        # The weights go first, since freeing them makes room for the copy of a CPU's cache.
        for owner in owners:
            if owner in self._weights:
                self._weights[owner].park()
            elif tensors := find_tensors(owner, self._device):
                self._weights[owner] = MappedWeights(tensors) if self._to_file else CopiedWeights(tensors, self._device)
        for index, group in enumerate(self._groups):
            group.tensors = group_tensors(caches, index)
            group.park(kept[index] if kept else ())
        self._synchronize()

    def release_memory(self) -> None:
        """Gives the system what Python, torch and malloc keep of the memory that has been freed."""
        gc.collect()
        if self._device.type == "cuda":
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
        self._release_pinned_memory()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    def wake(self, caches: Sequence[LayerCache | None]) -> None:
        """Brings back the weights, and takes new caches that have the shapes of the parked ones."""
        for weights in self._weights.values():
            weights.wake()
        for index, group in enumerate(self._groups):
            group.tensors = group_tensors(caches, index)
            # A GPU's cache comes back much faster than a CPU's, and its copy holds memory that cannot be reclaimed.
            if not self._to_file:
                group.restore_all()
        self._has_unused_pinned_memory = True
        self._synchronize()

    def restore_for(self, step: Step) -> None:
        """Brings back what the step uses of the cache. A step lists the blocks of all paged groups together."""
        for index, group in enumerate(self._groups):
            has_states = step.has_states and group is self._groups[-1]
            group.restore(step.slots[index] + step.block_starts[index] if has_states else step.blocks)

    def settle(self) -> bool:
        """Does a small part of what `wake` left for later. False if nothing was left."""
        if self._has_unused_pinned_memory:
            self._release_pinned_memory()
        return any(weights.settle() for weights in self._weights.values())

    def forget(self, owner: object) -> None:
        """Drops the copy of an owner's tensors, which are about to change."""
        if weights := self._weights.pop(owner, None):
            while weights.settle():
                pass

    def _release_pinned_memory(self) -> None:
        self._has_unused_pinned_memory = False
        if self._device.type == "cuda":
            torch._C._host_emptyCache()

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
