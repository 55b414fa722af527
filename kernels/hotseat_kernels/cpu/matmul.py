"""Packing weights, and the operations that read them: linear layers, embeddings, LoRA and experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from hotseat_kernels import MAX_RANK
from hotseat_kernels.cpu import _native, addresses, packing
from hotseat_kernels.cpu.arena import Arena
from hotseat_kernels.cpu.base import NativeKernels
from hotseat_kernels.cpu.packing import PanelMatrix
from hotseat_kernels.cpu.rowwise import native_activation
from hotseat_kernels.interface import Adapters, Experts, LowRank, Matrix, Mixture, Routes
from hotseat_kernels.quantized import Quantized, Weight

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


class MatmulKernels(NativeKernels):
    def __init__(self, dtype: torch.dtype, threads: int, portable: bool, avx512: bool) -> None:
        super().__init__(dtype, threads, portable, avx512)
        self._arena = Arena(_WEIGHT_CHUNK_BYTES)
        self._adapter_arena = Arena(_ADAPTER_CHUNK_BYTES)

    def pack(self, weight: Weight) -> Matrix:
        if isinstance(weight, Quantized):
            return packing.pack_quantized(self._cpu, self._arena, weight)
        # The portable code has no instruction that multiplies two integers at once, so floats are faster there.
        if self.dtype == torch.bfloat16 and self._cpu.instruction_set != "portable":
            return packing.pack_int16(self._cpu, self._arena, weight)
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

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        assert isinstance(weight, PanelMatrix)
        rows = x.shape[0]
        address, stride = addresses.rows(x, rows, weight.in_features)
        out = self._empty(rows, weight.out_features)
        self._cpu.linear(
            weight.native, address, stride, rows, addresses.floats(bias, weight.out_features), out.data_ptr()
        )
        return out

    def linear_by_head(self, x: Tensor, weights: Experts) -> Tensor:
        assert isinstance(weights, _CpuExperts)
        (rows, _, size), heads, first = x.shape, len(weights.matrices), weights.matrices[0]
        if size < first.in_features:
            raise addresses.mismatch(x, f"heads of at least {first.in_features}")
        inputs = addresses.strided_heads(x, rows, heads, size)
        out = self._empty(rows, heads, first.out_features + size - first.in_features)
        self._cpu.linear_by_head(weights.native, inputs, rows, size, out.data_ptr())
        return out

    def embed(self, ids: Tensor, weight: Matrix, scale: float = 1.0) -> Tensor:
        assert isinstance(weight, PanelMatrix)
        rows = ids.shape[0]
        out = self._empty(rows, weight.in_features)
        self._cpu.embed(weight.native, addresses.ints(ids, rows), rows, scale, out.data_ptr())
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
        (rows, _), experts, width = x.shape, len(mixture.up.matrices), mixture.up.matrices[0].in_features
        out = self._empty(rows, width)
        self._cpu.mix_experts(
            _native_mixture(mixture),
            *addresses.rows(x, rows, width),
            *addresses.rows(scores, rows, experts),
            rows, out.data_ptr(),
        )  # fmt: skip
        return out


def _native_mixture(mixture: Mixture) -> _native.Mixture:
    up, down, groups = mixture.up, mixture.down, mixture.groups
    assert isinstance(up, _CpuExperts)
    assert isinstance(down, _CpuExperts)
    experts, first, second = len(up.matrices), up.matrices[0], down.matrices[0]
    up_outputs = second.in_features * (2 if mixture.gated else 1)
    if (len(down.matrices), second.out_features, up_outputs) != (experts, first.in_features, first.out_features):
        raise ValueError("the experts' up and down matrices do not fit each other")
    if not 0 < mixture.top_k <= experts:
        raise ValueError(f"cannot choose {mixture.top_k} of {experts} experts")
    if groups != 1 and (not 0 < mixture.top_groups <= groups <= experts // 2 or experts % groups):
        raise ValueError(f"cannot choose {mixture.top_groups} of {groups} groups among {experts} experts")
    if not mixture.sigmoid and (groups > 1 or mixture.choice_bias is not None):
        raise ValueError("groups of experts and a choice bias need sigmoid routing")
    return _native.Mixture(
        up=up.native,
        down=down.native,
        activation=native_activation(mixture.activation, gated_experts=mixture.gated),
        top_k=mixture.top_k,
        renormalize=mixture.renormalize,
        gated=mixture.gated,
        limit=mixture.limit,
        up_bias=addresses.floats(mixture.up_bias, experts * first.out_features),
        down_bias=addresses.floats(mixture.down_bias, experts * second.out_features),
        sigmoid=mixture.sigmoid,
        choice_bias=addresses.floats(mixture.choice_bias, experts),
        groups=groups,
        top_groups=mixture.top_groups,
        scales=addresses.floats(mixture.scales, experts),
        weights_inputs=mixture.weights_inputs,
    )
