"""Parks the prefix cache. Only the blocks and slots that it can find are copied, and the rest is never touched."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotseat_engine.execution.layout import Step
from hotseat_engine.execution.parking.copies import HostCopy
from hotseat_engine.execution.transfer import upload
from hotseat_engine.models.batch import LayerCache
from hotseat_kernels.interface import States

Caches = Sequence[LayerCache | None]


class _Chunk(NamedTuple):
    """Some blocks or slots of a cache group, in all its layers. They are gathered, so they take few copies."""

    group: int
    rows: Sequence[int]
    offset: int


class ParkedCache:
    """It comes back a chunk at a time, so that a step need wait only for the chunks that it uses."""

    def __init__(
        self, caches: Caches, kept: Sequence[Sequence[int]], chunk_bytes: int, new_copy: Callable[[int], HostCopy]
    ) -> None:
        """`kept` has the numbers of the blocks or slots to keep, for each cache group."""
        self.num_bytes = 0
        self._chunks: list[_Chunk] = []
        """Those that have yet to be restored."""
        self._tensors = _by_group(caches)
        for group, own in enumerate(kept):
            if row_bytes := sum(each[0].nbytes for each in self._tensors[group]):
                count = max(chunk_bytes // row_bytes, 1)
                for start in range(0, len(own), count):
                    self._chunks.append(_Chunk(group, own[start : start + count], self.num_bytes))
                    self.num_bytes += len(self._chunks[-1].rows) * row_bytes
        self._copy = new_copy(self.num_bytes)
        for chunk in self._chunks:
            for tensor, rows, offset in self._parts(chunk):
                self._copy.write(offset, tensor.index_select(0, rows).view(-1).view(torch.uint8))
        self._copy.finish()
        self._tensors = {}

    def restore_to(self, caches: Caches) -> None:
        """Names the new caches, which have the shapes of the parked ones. It copies nothing yet."""
        self._tensors = _by_group(caches)

    def restore_for(self, step: Step) -> None:
        """Restores all that the step reads. What it overwrites is restored first too, since later would undo that."""
        used = [set(step.blocks)] * len(step.slots)
        if step.has_states:
            used[-1] = {*step.slots[-1], *step.block_starts[-1]}
        chunks, self._chunks = self._chunks, []
        for chunk in chunks:
            if used[chunk.group].isdisjoint(chunk.rows):
                self._chunks.append(chunk)
            else:
                self._restore(chunk)

    def restore_next(self) -> bool:
        """Restores one chunk. False if none was left."""
        if not self._chunks:
            return False
        self._restore(self._chunks.pop())
        return True

    def restore_all(self) -> None:
        while self.restore_next():
            pass

    def _restore(self, chunk: _Chunk) -> None:
        for tensor, rows, offset in self._parts(chunk):
            gathered = tensor.new_empty(len(rows), *tensor.shape[1:])
            self._copy.read(offset, gathered.view(-1).view(torch.uint8))
            tensor.index_copy_(0, rows, gathered)

    def _parts(self, chunk: _Chunk) -> Iterator[tuple[Tensor, Tensor, int]]:
        """Each of the group's tensors, with the chunk's rows and their offset in the copy."""
        tensors, offset = self._tensors[chunk.group], chunk.offset
        rows = upload(np.array(chunk.rows, np.int64), tensors[0].device)
        for tensor in tensors:
            yield tensor, rows, offset
            offset += len(rows) * tensor[0].nbytes


def _by_group(caches: Caches) -> dict[int, list[Tensor]]:
    """Each tensor once. Layers may share a cache, and latent values lie within their keys."""
    tensors, seen = defaultdict(list), set()
    for cache in filter(None, caches):
        own = cache.stored
        for each in (own.inputs, own.matrices) if isinstance(own, States) else (own.keys, own.values):
            if each.numel() and each.data_ptr() not in seen:
                seen.add(each.data_ptr())
                tensors[cache.group].append(each)
    return tensors
