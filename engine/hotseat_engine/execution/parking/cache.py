"""Parks the prefix cache. Only the blocks and slots that it can find are copied, and the rest is never touched."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from hotseat_engine.execution.parking.copies import HostCopy
from hotseat_engine.execution.transfer import upload
from hotseat_engine.models.batch import LayerCache
from hotseat_kernels.interface import States


class ParkedRows:
    """The blocks or slots of one cache group. A chunk has some of these rows, gathered from all the group's layers.

    Chunks come back one by one. One that no step has used is still in the copy, so the next park need not write it.
    """

    def __init__(self, chunk_bytes: int, new_copy: Callable[[int], HostCopy]) -> None:
        self.tensors: list[Tensor] = []
        """The group's storage on the device, from `group_tensors`. It is empty while the engine is parked."""
        self.num_bytes = 0
        self._chunk_bytes, self._new_copy = chunk_bytes, new_copy
        self._copy: HostCopy | None = None
        self._chunks: dict[int, Sequence[int]] = {}
        """The rows that are only in the copy, by their chunk's offset there."""
        self._offsets: dict[int, int] = {}
        """The same, by row."""

    def park(self, kept: Sequence[int]) -> None:
        if row_bytes := sum(each[0].nbytes for each in self.tensors):
            count = max(self._chunk_bytes // row_bytes, 1)
            # A chunk that is not full is written again with the new rows, so the copy never outgrows the cache.
            self.restore([rows[0] for rows in self._chunks.values() if len(rows) < count])
            if new := [row for row in kept if row not in self._offsets]:
                self._write(new, count, row_bytes)
        self.tensors = []

    def restore(self, rows: Iterable[int]) -> None:
        """Brings back the chunks that have these rows. Call it before a row is read, and also before it is written."""
        if self._copy is None:
            return
        for offset in {self._offsets[row] for row in rows if row in self._offsets}:
            for tensor, indices, start in self._parts(offset):
                gathered = tensor.new_empty(len(indices), *tensor.shape[1:])
                self._copy.read(start, gathered.view(-1).view(torch.uint8))
                tensor.index_copy_(0, indices, gathered)
            for row in self._chunks.pop(offset):
                del self._offsets[row]
        if not self._chunks:
            self._copy, self.num_bytes = None, 0

    def restore_all(self) -> None:
        self.restore(self._offsets)

    def _write(self, rows: Sequence[int], count: int, row_bytes: int) -> None:
        self._copy = self._copy or self._new_copy(len(rows) * row_bytes)
        free = (offset for offset in itertools.count(0, count * row_bytes) if offset not in self._chunks)
        for first, offset in zip(range(0, len(rows), count), free, strict=False):
            self._chunks[offset] = chunk = rows[first : first + count]
            self._offsets |= dict.fromkeys(chunk, offset)
            self.num_bytes = max(self.num_bytes, offset + len(chunk) * row_bytes)
            for tensor, indices, start in self._parts(offset):
                self._copy.write(start, tensor.index_select(0, indices).view(-1).view(torch.uint8))
        self._copy.finish()

    def _parts(self, offset: int) -> Iterator[tuple[Tensor, Tensor, int]]:
        """Each tensor, with the rows of the chunk at this offset, and where that tensor's part of it starts."""
        indices = upload(np.array(self._chunks[offset], np.int64), self.tensors[0].device)
        for tensor in self.tensors:
            yield tensor, indices, offset
            offset += len(indices) * tensor[0].nbytes


def group_tensors(caches: Sequence[LayerCache | None], group: int) -> list[Tensor]:
    """Each tensor once. Layers may share a cache, and latent values lie within their keys."""
    tensors: dict[int, Tensor] = {}
    for own in (cache.stored for cache in caches if cache is not None and cache.group == group):
        for each in (own.inputs, own.matrices) if isinstance(own, States) else (own.keys, own.values):
            if each.numel():
                tensors.setdefault(each.data_ptr(), each)
    return list(tensors.values())
