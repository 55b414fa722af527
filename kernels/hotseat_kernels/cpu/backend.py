"""The cpu back end: checks each call's tensors, and passes their addresses to the C++ module."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from hotseat_kernels import BLOCK_SIZE, INT8_GROUP, MAX_RANK
from hotseat_kernels.cpu import _native, addresses, packing
from hotseat_kernels.cpu.arena import Arena
from hotseat_kernels.cpu.buffers import Buffers
from hotseat_kernels.cpu.packing import PanelMatrix
from hotseat_kernels.interface import (
    Activation,
    Adapters,
    Attention,
    Experts,
    HeadNorms,
    Kernels,
    KVCache,
    LowRank,
    Matrix,
    Mixture,
    Rotation,
    Routes,
    Sequences,
)
from hotseat_kernels.quantized import Quantized, Weight

assert (_native.PANEL, _native.GROUP, _native.MAX_RANK) == (BLOCK_SIZE, INT8_GROUP, MAX_RANK)

_WEIGHT_CHUNK_BYTES = 256 << 20
# These chunks are small because one adapter that stays loaded keeps every chunk that it touches mapped.
_ADAPTER_CHUNK_BYTES = 8 << 20


@dataclass(frozen=True, slots=True)
class _CpuExperts(Experts):
    native: _native.Experts


@dataclass(frozen=True, slots=True)
class _CpuLowRank(LowRank):
    native: _native.LowRank


@dataclass(frozen=True, slots=True)
class _CpuAdapters(Adapters):
    native: _native.Adapters


@dataclass(frozen=True, slots=True)
class _CpuRoutes(Routes):
    count: int


@dataclass(frozen=True, slots=True)
class _CpuCache(KVCache):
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
        self._arena = Arena(_WEIGHT_CHUNK_BYTES)
        self._adapter_arena = Arena(_ADAPTER_CHUNK_BYTES)
        self._buffers = Buffers()
        self._empty: Callable[..., Tensor] = _new_floats

    def describe(self) -> str:
        return f"{self.name} ({self._cpu.instruction_set}, {self._threads} threads)"

    def pack(self, weight: Weight) -> Matrix:
        if isinstance(weight, Quantized):
            return packing.pack_quantized(self._cpu, self._arena, weight)
        return packing.pack_floats(self._cpu, self._arena, weight, self.dtype)

    def pack_int8(self, weight: Tensor) -> Matrix:
        return packing.pack_int8(self._arena, weight)

    def pack_experts(self, matrices: Sequence[Matrix]) -> Experts:
        if len({(each.out_features, each.in_features) for each in matrices}) != 1:
            raise ValueError("experts must have one shape")
        return _CpuExperts(tuple(matrices), _native.Experts([cast(PanelMatrix, each).native for each in matrices]))

    def pack_low_rank(self, start: int, down: Tensor, up: Tensor) -> LowRank:
        if start < 0 or not 0 < len(down) == up.shape[1] <= MAX_RANK:
            raise ValueError(f"{tuple(down.shape)} and {tuple(up.shape)} from output {start} are no low-rank update")
        first, second = (packing.pack_floats(self._cpu, self._adapter_arena, each, self.dtype) for each in (down, up))
        return _CpuLowRank(start, first, second, _native.LowRank(start, first.native, second.native))

    def pack_adapters(self, updates: Sequence[Sequence[LowRank]]) -> Adapters:
        native = _native.Adapters([[cast(_CpuLowRank, each).native for each in adapter] for adapter in updates])
        return _CpuAdapters(tuple(map(tuple, updates)), native)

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
        """This is a method so that whoever holds a replay also keeps alive the threads and buffers that it uses."""
        tape.play()

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        count, width = x.shape
        out = self._empty(len(rows), width)
        self._cpu.take(
            *addresses.rows(x, count, width), count, width, addresses.ints(rows, len(rows)), len(rows), out.data_ptr()
        )
        return out

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        assert isinstance(weight, PanelMatrix)
        rows = x.shape[0]
        address, stride = addresses.rows(x, rows, weight.in_features)
        out = self._empty(rows, weight.out_features)
        self._cpu.linear(
            weight.native, address, stride, rows, addresses.floats(bias, weight.out_features), out.data_ptr()
        )
        return out

    def route(self, choices: Tensor, count: int) -> Routes:
        """Grouping the rows by adapter is so cheap here that each `add_low_rank` does it."""
        return _CpuRoutes(choices, count)

    def add_low_rank(self, out: Tensor, x: Tensor, adapters: Adapters, routes: Routes) -> None:
        assert isinstance(adapters, _CpuAdapters)
        assert isinstance(routes, _CpuRoutes)
        (rows, out_width), (_, width) = out.shape, x.shape
        self._cpu.add_low_rank(
            adapters.native,
            *addresses.rows(out, rows, out_width), out_width,
            *addresses.rows(x, rows, width), width,
            rows, addresses.ints(routes.choices, rows), routes.count,
        )  # fmt: skip

    def mix_experts(self, x: Tensor, scores: Tensor, mixture: Mixture) -> Tensor:
        up, down, top_k = mixture.up, mixture.down, mixture.top_k
        assert isinstance(up, _CpuExperts)
        assert isinstance(down, _CpuExperts)
        (rows, _), experts, first, second = x.shape, len(up.matrices), up.matrices[0], down.matrices[0]
        width = first.in_features
        if (len(down.matrices), second.out_features, 2 * second.in_features) != (experts, width, first.out_features):
            raise ValueError("the experts' up and down matrices do not fit each other")
        if not 0 < top_k <= experts:
            raise ValueError(f"cannot choose {top_k} of {experts} experts")
        out = self._empty(rows, width)
        self._cpu.mix_experts(
            up.native,
            down.native,
            *addresses.rows(x, rows, width),
            *addresses.rows(scores, rows, experts),
            rows, _native.Activation[mixture.activation], top_k, mixture.renormalize, out.data_ptr(),
        )  # fmt: skip
        return out

    def embed(self, ids: Tensor, weight: Matrix, scale: float = 1.0) -> Tensor:
        assert isinstance(weight, PanelMatrix)
        rows = ids.shape[0]
        out = self._empty(rows, weight.in_features)
        self._cpu.embed(weight.native, addresses.ints(ids, rows), rows, scale, out.data_ptr())
        return out

    def add_norm(
        self, residual: Tensor, x: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, centre: bool
    ) -> Tensor:
        rows, width = residual.shape
        out = self._empty(rows, width)
        self._cpu.add_norm(
            *addresses.rows(residual, rows, width),
            *((0, 0) if x is None else addresses.rows(x, rows, width)),
            rows, width, addresses.floats(weight, width), addresses.floats(bias, width), eps, centre, out.data_ptr(),
        )  # fmt: skip
        return out

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        rows, columns = x.shape
        width = columns // 2 if gated else columns
        out = self._empty(rows, width)
        self._cpu.activate(
            *addresses.rows(x, rows, columns), rows, width, _native.Activation[activation], gated, out.data_ptr()
        )
        return out

    def new_cache(self, num_blocks: int, kv_heads: int, head_size: int) -> KVCache:
        keys = torch.empty(num_blocks, kv_heads, head_size, BLOCK_SIZE, dtype=self.cache_dtype)
        values = torch.empty(
            num_blocks, kv_heads, packing.panels(head_size), BLOCK_SIZE, BLOCK_SIZE, dtype=self.cache_dtype
        )
        native = _native.Cache(
            keys.data_ptr(), values.data_ptr(), packing.float_type(keys.dtype), num_blocks, kv_heads, head_size
        )
        return _CpuCache(keys, values, native, kv_heads, head_size)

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
        assert isinstance(cache, _CpuCache)
        (rows, heads, _), size = queries.shape, cache.head_size
        rope = (0, 0, 0, 0)
        if rotation is not None:
            length, rotary_dim = rotation.table.shape
            if rotary_dim > size or rotary_dim % 2:
                raise ValueError(f"cannot rotate {rotary_dim} elements of a head of {size}")
            rope = (
                addresses.ints(rotation.positions, rows),
                addresses.floats(rotation.table, length * rotary_dim),
                length,
                rotary_dim,
            )
        head_norms = (0, 0, 0.0)
        if norms is not None:
            head_norms = (addresses.floats(norms.queries, size), addresses.floats(norms.keys, size), norms.eps)
        self._cpu.write_kv(
            cache.native,
            *addresses.heads(queries, rows, heads, size),
            *addresses.heads(keys, rows, cache.kv_heads, size),
            *addresses.heads(values, rows, cache.kv_heads, size),
            rows, heads, addresses.ints(slots, rows), *rope, *head_norms,
        )  # fmt: skip

    def attention(self, queries: Tensor, cache: KVCache, sequences: Sequences, kind: Attention) -> Tensor:
        assert isinstance(cache, _CpuCache)
        rows, heads, _ = queries.shape
        if heads % cache.kv_heads:
            raise ValueError(f"{heads} query heads cannot share {cache.kv_heads} KV heads evenly")
        count, blocks = sequences.context_lens.numel(), sequences.blocks.numel()
        out = self._empty(rows, heads, cache.head_size)
        self._cpu.attention(
            cache.native,
            *addresses.heads(queries, rows, heads, cache.head_size),
            rows, heads, count,
            addresses.ints(sequences.query_starts, count + 1),
            addresses.ints(sequences.context_lens, count),
            addresses.ints(sequences.block_starts, count),
            addresses.ints(sequences.blocks, blocks), blocks,
            kind.scale, kind.cap, kind.window, kind.causal, out.data_ptr(),
        )  # fmt: skip
        return out


def _new_floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")
