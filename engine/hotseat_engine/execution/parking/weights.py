"""Parks tensors that never change. They are copied once, so every park after the first only frees memory."""

import ctypes
import errno
import gc
import itertools
import mmap
import os
import sys
from typing import Protocol

import torch
from torch import Tensor, nn

from hotseat_engine.distributed.group import Group
from hotseat_engine.execution.parking.copies import FileCopy, PinnedCopy
from hotseat_kernels.interface import Kernels

_HUGE_PAGE_BYTES = 2 << 20
# A request may wait for one piece to be copied, which takes a few milliseconds.
_PIECE_BYTES = 4 * _HUGE_PAGE_BYTES
# Python's mmap cannot map at a given address, and has no names for these.
_MAP_FIXED, _MADV_HUGEPAGE, _MADV_POPULATE_READ = 0x10, 14, 22

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_void_p
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class ParkedWeights(Protocol):
    """Making one parks the tensors. They stay the same objects, but must not be read until `wake`."""

    num_bytes: int

    def park(self) -> None: ...

    def wake(self) -> None: ...

    def settle(self) -> bool:
        """Does a small part of what `wake` left for later. False if nothing was left."""


def find_tensors(owner: object, device: torch.device) -> list[Tensor]:
    """Those on the device that the object holds, however deeply. So no layer or format has to list its own."""
    tensors, seen, waiting = [], set(), [owner]
    while waiting:
        each = waiting.pop()
        if id(each) in seen or isinstance(each, Kernels | Group):
            continue
        seen.add(id(each))
        if isinstance(each, Tensor):
            tensors.append(each)
        elif isinstance(each, dict | list | tuple | nn.Module) or type(each).__module__.startswith("hotseat_"):
            waiting += gc.get_referents(each)
    return [each for each in tensors if each.device.type == device.type and each.numel()]


class CopiedWeights:
    """For a GPU. Each storage is resized to nothing, and comes back at another address."""

    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        self._storages = list({each.data_ptr(): each for each in map(Tensor.untyped_storage, tensors)}.values())
        self._sizes = [each.nbytes() for each in self._storages]
        *self._offsets, self.num_bytes = itertools.accumulate(self._sizes, initial=0)
        self._copy = PinnedCopy(self.num_bytes, device)
        for storage, offset in zip(self._storages, self._offsets, strict=True):
            self._copy.write(offset, _as_bytes(storage))
        self.park()

    def park(self) -> None:
        for storage in self._storages:
            storage.resize_(0)

    def wake(self) -> None:
        for storage, size, offset in zip(self._storages, self._sizes, self._offsets, strict=True):
            storage.resize_(size)
            self._copy.read(offset, _as_bytes(storage))

    def settle(self) -> bool:
        return False


class MappedWeights:
    """For a CPU. A file is mapped in place of the tensors' pages, so the addresses that the C++ holds stay valid.

    A woken model runs from that mapping at once. Settling puts it back in anonymous memory, which has huge pages on any
    file system, and which the kernel does not reclaim from under a running model.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        pieces = _pieces(tensors)
        self.num_bytes = sum(map(len, pieces))
        self._copy = FileCopy(self.num_bytes)
        self._pieces: list[tuple[Tensor, int]] = []
        """Each with its offset in the file."""
        end = 0
        for piece in pieces:
            # A file's huge page can be mapped whole only if its offset is aligned as its address is.
            offset = end + ((piece.data_ptr() - end) % _HUGE_PAGE_BYTES if len(piece) >= _HUGE_PAGE_BYTES else 0)
            self._copy.write(offset, piece)
            # Each piece is freed as soon as it is written, since there may be no room for the model twice.
            self._map_file(piece, offset)
            self._pieces.append((piece, offset))
            end = offset + len(piece)
        self._copy.finish()
        self._unsettled: list[tuple[Tensor, int]] = []

    def park(self) -> None:
        self._unsettled = []
        for piece, offset in self._pieces:
            self._map_file(piece, offset)

    def wake(self) -> None:
        with self._copy.explaining_errors():
            for piece, _ in self._pieces:
                # This is faster than page faults, and a page that cannot be read is an error here and not a signal.
                _advise(piece, _MADV_POPULATE_READ)
        self._unsettled = self._pieces[::-1]

    def settle(self) -> bool:
        if not self._unsettled:
            return False
        piece, offset = self._unsettled.pop()
        with self._copy.explaining_errors():
            _map(piece, mmap.MAP_ANONYMOUS, -1, 0)
        self._copy.read(offset, piece)
        return True

    def _map_file(self, piece: Tensor, offset: int) -> None:
        with self._copy.explaining_errors():
            _map(piece, 0, self._copy.descriptor, offset)


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _pieces(tensors: list[Tensor]) -> list[Tensor]:
    """The whole pages that the tensors lie in, cut where huge pages end. The unused end of a storage is left out."""
    extents: dict[int, tuple[torch.UntypedStorage, int, int]] = {}
    for each in tensors:
        storage, start = each.untyped_storage(), each.data_ptr()
        last = sum((size - 1) * stride for size, stride in zip(each.shape, each.stride(), strict=True))
        _, low, high = extents.get(storage.data_ptr(), (storage, start, start))
        extents[storage.data_ptr()] = storage, min(low, start), max(high, start + (last + 1) * each.itemsize)
    pieces = []
    for base, (storage, low, high) in extents.items():
        start, end = low + -low % mmap.PAGESIZE, high - high % mmap.PAGESIZE
        if start < end:
            cuts = [start, *range(start - start % _PIECE_BYTES + _PIECE_BYTES, end, _PIECE_BYTES), end]
            pieces += [_as_bytes(storage)[first - base : after - base] for first, after in itertools.pairwise(cuts)]
    return pieces


def _map(piece: Tensor, flags: int, descriptor: int, offset: int) -> None:
    """Replaces the piece's pages. They stay writable, since malloc may get them back."""
    address, access = piece.data_ptr(), mmap.PROT_READ | mmap.PROT_WRITE
    if _libc.mmap(address, len(piece), access, flags | mmap.MAP_PRIVATE | _MAP_FIXED, descriptor, offset) != address:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    _advise(piece, _MADV_HUGEPAGE)


def _advise(piece: Tensor, advice: int) -> None:
    """Advice that this system does not know is no error."""
    has_failed = sys.platform == "linux" and _libc.madvise(piece.data_ptr(), len(piece), advice)
    if has_failed and (number := ctypes.get_errno()) != errno.EINVAL:
        # EFAULT stands for the SIGBUS that reading the page would have raised.
        number = errno.EIO if number == errno.EFAULT else number
        raise OSError(number, os.strerror(number))
