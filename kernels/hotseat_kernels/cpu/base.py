"""What the parts of the cpu back end share: the C++ module's threads, and the recording of calls."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from hotseat_kernels import BLOCK_SIZE, INT8_GROUP, MAX_RANK
from hotseat_kernels.cpu import _native
from hotseat_kernels.cpu.buffers import Buffers
from hotseat_kernels.interface import Kernels

assert (_native.PANEL, _native.GROUP, _native.MAX_RANK) == (BLOCK_SIZE, INT8_GROUP, MAX_RANK)


class NativeKernels(Kernels):
    """Each operation checks its tensors, takes its output from `_empty`, and passes their addresses to `_cpu`."""

    def __init__(self, dtype: torch.dtype, threads: int, portable: bool, avx512: bool) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self._threads, self._portable, self._avx512 = threads, portable, avx512
        self._empty: Callable[..., Tensor] = self._empty_for_step
        self.release_memory()

    def release_memory(self) -> None:
        # The C++ object's scratch space never shrinks, so it is replaced too.
        self._cpu = _native.Cpu(self._threads, self._portable, self._avx512)
        self._buffers = Buffers()
        self._step_rows, self._step_buffers = 0, Buffers()

    def describe(self) -> str:
        return f"{self.name} ({self._cpu.instruction_set}, {self._threads} threads)"

    def record(self, work: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], None]]:
        tape = _native.Tape()
        try:
            self._cpu.record(tape)
            self._empty = self._buffers.empty
            result = work()
        finally:
            self._cpu.record(None)
            self._empty = self._empty_for_step
        return self._buffers.alias(result), functools.partial(_play, tape, self._cpu, self._buffers)

    def _empty_for_step(self, rows: int, *shape: int) -> Tensor:
        """A step's layers share their buffers, since malloc would return them to the kernel and fault them in again."""
        if rows != self._step_rows:
            self._step_rows, self._step_buffers = rows, Buffers()
        return self._step_buffers.empty(rows, *shape)


def _play(tape: _native.Tape, *used: object) -> None:
    """Whoever holds a replay also keeps alive what is `used` by it: the threads and the buffers."""
    tape.play()
