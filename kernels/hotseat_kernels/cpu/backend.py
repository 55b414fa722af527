"""Passes tensors to the C++ module by address, after checking that they are what it will take them for."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hotseat_kernels import BLOCK_SIZE, INT8_GROUP
from hotseat_kernels.cpu import _native
from hotseat_kernels.cpu.arena import Arena
from hotseat_kernels.cpu.buffers import Buffers
from hotseat_kernels.int8 import quantize
from hotseat_kernels.interface import (
    Activation,
    Adapters,
    Attention,
    Experts,
    HeadNorms,
    Kernels,
    KVCache,
    Matrix,
    Rotation,
    Routes,
    Sequences,
)
from hotseat_kernels.quantized import Quantized, Weight

assert (_native.PANEL, _native.GROUP) == (BLOCK_SIZE, INT8_GROUP)

# Rounding takes several float32 copies, so it goes a few panels at a time.
_PANELS_AT_ONCE = 8


@dataclass(frozen=True, slots=True)
class _Packed(Matrix):
    native: _native.Matrix


@dataclass(frozen=True, slots=True)
class _Cache(KVCache):
    native: _native.Cache
    kv_heads: int
    head_size: int


class CpuKernels(Kernels):
    name = "cpu"

    def __init__(self, dtype: torch.dtype, threads: int, portable: bool = False) -> None:
        """`portable` forces the code for CPUs that have no AVX2."""
        super().__init__(torch.device("cpu"), dtype)
        self._cpu = _native.Cpu(threads, portable)
        self._threads = threads
        self._arena = Arena()
        self._buffers = Buffers()
        self._empty: Callable[..., Tensor] = _new_floats

    def describe(self) -> str:
        return f"{self.name} ({self._cpu.instruction_set}, {self._threads} threads)"

    def pack(self, weight: Weight) -> Matrix:
        if isinstance(weight, Quantized):
            weight = weight.dequantize()
        source = weight.to(self.device, self.dtype).contiguous()
        out_features, in_features = source.shape
        data = self._arena.empty((_panels(out_features), in_features, BLOCK_SIZE), self.dtype)
        native = _native.Matrix(data.data_ptr(), _type(self.dtype), out_features, in_features)
        self._cpu.pack(native, source.data_ptr())
        return _Packed(data, out_features, in_features, native)

    def pack_int8(self, weight: Tensor) -> Matrix:
        """In the layout of Group in int8.h."""
        out_features, in_features = weight.shape
        groups, half = -(-in_features // INT8_GROUP), BLOCK_SIZE // 2
        data = self._arena.empty((_panels(out_features), groups, 1 + INT8_GROUP // 2, BLOCK_SIZE), torch.int16)
        for first in range(0, len(data), _PANELS_AT_ONCE):
            end = first + _PANELS_AT_ONCE
            panels, rows = data[first:end], weight[first * BLOCK_SIZE : end * BLOCK_SIZE]
            whole, scales = quantize(F.pad(rows, (0, 0, 0, -len(rows) % BLOCK_SIZE)))
            pairs = whole.contiguous().view(torch.int16)
            panels[:, :, 0] = scales.view(torch.int16).view(-1, 2, half, groups).permute(0, 3, 2, 1).flatten(2)
            panels[:, :, 1:] = pairs.view(-1, BLOCK_SIZE, groups, INT8_GROUP // 2).permute(0, 2, 3, 1)
        native = _native.Matrix(data.data_ptr(), _native.Type.int8, out_features, in_features)
        return _Packed(data, out_features, in_features, native)

    def record(self, work: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], None]]:
        tape = _native.Tape()
        try:
            self._cpu.record(tape)
            self._empty = self._buffers.empty
            result = work()
        finally:
            self._cpu.record(None)
            self._empty = _new_floats
        return self._buffers.alias(result), functools.partial(self._play, tape)

    def _play(self, tape: _native.Tape) -> None:
        """A method, so that whoever holds a tape keeps the threads and the buffers that it uses."""
        tape.play()

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        count, width = x.shape
        out = self._empty(len(rows), width)
        self._cpu.take(*_rows(x, count, width), count, width, _ints(rows, len(rows)), len(rows), out.data_ptr())
        return out

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        assert isinstance(weight, _Packed)
        rows = x.shape[0]
        address, stride = _rows(x, rows, weight.in_features)
        out = self._empty(rows, weight.out_features)
        self._cpu.linear(weight.native, address, stride, rows, _floats(bias, weight.out_features), out.data_ptr())
        return out

    def add_low_rank(self, out: Tensor, x: Tensor, adapters: Adapters, routes: Routes) -> None:
        raise NotImplementedError

    def mix_experts(
        self, x: Tensor, scores: Tensor, up: Experts, down: Experts, activation: Activation, chosen: int, rescale: bool
    ) -> Tensor:
        raise NotImplementedError

    def embed(self, ids: Tensor, weight: Matrix, scale: float = 1.0) -> Tensor:
        assert isinstance(weight, _Packed)
        rows = ids.shape[0]
        out = self._empty(rows, weight.in_features)
        self._cpu.embed(weight.native, _ints(ids, rows), rows, scale, out.data_ptr())
        return out

    def add_norm(
        self, residual: Tensor, x: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, centre: bool
    ) -> Tensor:
        rows, width = residual.shape
        out = self._empty(rows, width)
        self._cpu.add_norm(
            *_rows(residual, rows, width),
            *((0, 0) if x is None else _rows(x, rows, width)),
            *(rows, width, _floats(weight, width), _floats(bias, width), eps, centre, out.data_ptr()),
        )
        return out

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        rows, columns = x.shape
        width = columns // 2 if gated else columns
        out = self._empty(rows, width)
        self._cpu.activate(*_rows(x, rows, columns), rows, width, _native.Activation[activation], gated, out.data_ptr())
        return out

    def new_cache(self, num_blocks: int, kv_heads: int, head_size: int) -> KVCache:
        keys = torch.empty(num_blocks, kv_heads, head_size, BLOCK_SIZE, dtype=self.cache_dtype)
        values = torch.empty(num_blocks, kv_heads, _panels(head_size), BLOCK_SIZE, BLOCK_SIZE, dtype=self.cache_dtype)
        native = _native.Cache(keys.data_ptr(), values.data_ptr(), _type(keys.dtype), num_blocks, kv_heads, head_size)
        return _Cache(keys, values, native, kv_heads, head_size)

    def write_kv(
        self,
        cache: KVCache,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        slots: Tensor,
        rotation: Rotation | None = None,
        norms: HeadNorms | None = None,
    ) -> None:
        assert isinstance(cache, _Cache)
        (rows, heads, _), size = queries.shape, cache.head_size
        turning = (0, 0, 0, 0)
        if rotation is not None:
            length, turned = rotation.table.shape
            if turned > size or turned % 2:
                raise ValueError(f"cannot turn {turned} elements of a head of {size}")
            turning = (_ints(rotation.positions, rows), _floats(rotation.table, length * turned), length, turned)
        self._cpu.write_kv(
            cache.native,
            *_heads(queries, rows, heads, size),
            *_heads(keys, rows, cache.kv_heads, size),
            *_heads(values, rows, cache.kv_heads, size),
            *(rows, heads, _ints(slots, rows), *turning),
            *((0, 0, 0.0) if norms is None else (_floats(norms.queries, size), _floats(norms.keys, size), norms.eps)),
        )

    def attention(self, queries: Tensor, cache: KVCache, sequences: Sequences, kind: Attention) -> Tensor:
        assert isinstance(cache, _Cache)
        rows, heads, _ = queries.shape
        if heads % cache.kv_heads:
            raise ValueError(f"{heads} query heads cannot share {cache.kv_heads} KV heads evenly")
        count, blocks = sequences.context_lens.numel(), sequences.blocks.numel()
        out = self._empty(rows, heads, cache.head_size)
        self._cpu.attention(
            cache.native,
            *_heads(queries, rows, heads, cache.head_size),
            *(rows, heads, count, _ints(sequences.query_starts, count + 1), _ints(sequences.context_lens, count)),
            *(_ints(sequences.block_starts, count), _ints(sequences.blocks, blocks), blocks),
            *(kind.scale, kind.cap, kind.window, kind.causal, out.data_ptr()),
        )
        return out


def _new_floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def _panels(width: int) -> int:
    return -(-width // BLOCK_SIZE)


def _type(dtype: torch.dtype) -> _native.Type:
    return _native.Type[str(dtype).removeprefix("torch.")]


def _rows(x: Tensor, rows: int, width: int) -> tuple[int, int]:
    strides = x.stride()
    if x.dtype is not torch.float32 or x.shape != (rows, width) or (strides[1] != 1 and width > 1):
        raise _mismatch(x, f"{rows} contiguous float32 rows of {width}")
    return x.data_ptr(), strides[0]


def _heads(x: Tensor, rows: int, heads: int, size: int) -> tuple[int, int]:
    row, head, element = x.stride()
    if x.dtype is not torch.float32 or x.shape != (rows, heads, size) or element != 1 or (head != size and heads > 1):
        raise _mismatch(x, f"{rows} contiguous float32 rows of {heads} heads of {size}")
    return x.data_ptr(), row


def _floats(x: Tensor | None, count: int) -> int:
    if x is None:
        return 0
    if x.dtype is not torch.float32 or x.numel() != count or not x.is_contiguous():
        raise _mismatch(x, f"{count} contiguous float32 values")
    return x.data_ptr()


def _ints(x: Tensor, count: int) -> int:
    if x.dtype is not torch.int32 or x.numel() != count or not x.is_contiguous():
        raise _mismatch(x, f"{count} contiguous int32 values")
    return x.data_ptr()


def _mismatch(x: Tensor, expected: str) -> ValueError:
    return ValueError(f"expected {expected}, got {x.dtype} with shape {tuple(x.shape)} and strides {x.stride()}")
