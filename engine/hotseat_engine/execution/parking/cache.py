"""Parks the prefix cache. Only the blocks and slots that it can find are copied, and the rest is never touched."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from hotseat_engine.execution.parking.copies import HostCopy
from hotseat_engine.models.batch import LayerCache
from hotseat_kernels.interface import States

# Rows are gathered into pieces of this size, so that scattered blocks take few copies and little scratch memory.
_PIECE_BYTES = 8 << 20


class ParkedCache:
    def __init__(
        self,
        caches: Sequence[LayerCache | None],
        kept: Sequence[Sequence[int]],
        new_copy: Callable[[int], HostCopy],
    ) -> None:
        """`kept` has the numbers of the blocks or slots to keep, for each cache group."""
        self._kept = kept
        pieces = list(self._pieces(caches))
        self.num_bytes = sum(len(rows) * tensor[0].nbytes for tensor, rows in pieces)
        self._copy, offset = new_copy(self.num_bytes), 0
        for tensor, rows in pieces:
            piece = tensor.index_select(0, rows)
            self._copy.write(offset, piece.view(-1).view(torch.uint8))
            offset += piece.nbytes
        self._copy.finish()

    def restore(self, caches: Sequence[LayerCache | None]) -> None:
        """Fills new caches that have the shapes of the parked ones."""
        offset = 0
        for tensor, rows in self._pieces(caches):
            piece = tensor.new_empty(len(rows), *tensor.shape[1:])
            self._copy.read(offset, piece.view(-1).view(torch.uint8))
            tensor.index_copy_(0, rows, piece)
            offset += piece.nbytes

    def _pieces(self, caches: Sequence[LayerCache | None]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each tensor with some of its kept rows. Layers may share a cache, and latent values lie within the keys."""
        tensors: dict[int, tuple[Tensor, int]] = {}
        for cache in filter(None, caches):
            own = cache.stored
            for each in (own.inputs, own.matrices) if isinstance(own, States) else (own.keys, own.values):
                if each.numel() and self._kept and self._kept[cache.group]:
                    tensors.setdefault(each.data_ptr(), (each, cache.group))
        # One upload for each group, since an upload from pageable memory waits for the copies that are queued.
        rows: dict[int, Tensor] = {}
        for tensor, group in tensors.values():
            if group not in rows:
                rows[group] = torch.tensor(self._kept[group], dtype=torch.int64, device=tensor.device)
            for some in torch.split(rows[group], max(_PIECE_BYTES // tensor[0].nbytes, 1)):
                yield tensor, some
