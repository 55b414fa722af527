"""Copies matrices into the panels that the C++ reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hotseat_kernels import BLOCK_SIZE, INT8_GROUP
from hotseat_kernels.cpu import _native, addresses
from hotseat_kernels.cpu.arena import Arena
from hotseat_kernels.int8 import quantize
from hotseat_kernels.interface import Matrix
from hotseat_kernels.quantized import Quantized

# Quantizing makes several float32 copies, so it is done a few panels at a time.
_PANELS_AT_ONCE = 8

_LINE_BYTES = 64
# For each type of quantized values: its name in the C++, and how many inputs of a panel fill a cache line.
_FORMATS = {
    torch.uint8: (_native.Type.nibbles, 8),
    torch.int8: (_native.Type.bytes, 4),
    torch.float8_e4m3fn: (_native.Type.float8, 4),
}
# How many inputs may share a stored scale. A longer group is cut into spans, so that integer sums cannot overflow.
_SPANS = range(_native.MAX_SPAN, 0, -_native.MIN_SPAN)


@dataclass(frozen=True, slots=True)
class PanelMatrix(Matrix):
    native: _native.Matrix
    order: Tensor | None


def panels(width: int) -> int:
    return -(-width // BLOCK_SIZE)


def float_type(dtype: torch.dtype) -> _native.Type:
    return _native.Type[str(dtype).removeprefix("torch.")]


def pack_floats(cpu: _native.Cpu, arena: Arena, weight: Tensor, dtype: torch.dtype) -> PanelMatrix:
    source = weight.to("cpu", dtype).contiguous()
    out_features, in_features = source.shape
    packed = _packed(
        arena.empty((panels(out_features), in_features, BLOCK_SIZE), dtype), float_type(dtype), source.shape
    )
    cpu.pack(packed.native, source.data_ptr())
    return packed


def pack_int8(arena: Arena, weight: Tensor) -> PanelMatrix:
    """Quantizes floats into the layout of Int8Group in int8.h."""
    out_features, in_features = weight.shape
    groups, half = -(-in_features // INT8_GROUP), BLOCK_SIZE // 2
    data = arena.empty((panels(out_features), groups, 1 + INT8_GROUP // 2, BLOCK_SIZE), torch.int16)
    for first in range(0, len(data), _PANELS_AT_ONCE):
        end = first + _PANELS_AT_ONCE
        target, rows = data[first:end], weight[first * BLOCK_SIZE : end * BLOCK_SIZE]
        values, scales = quantize(F.pad(rows, (0, 0, 0, -len(rows) % BLOCK_SIZE)))
        pairs = values.contiguous().view(torch.int16)
        target[:, :, 0] = scales.view(torch.int16).view(-1, 2, half, groups).permute(0, 3, 2, 1).flatten(2)
        target[:, :, 1:] = pairs.view(-1, BLOCK_SIZE, groups, INT8_GROUP // 2).permute(0, 2, 3, 1)
    return _packed(data, _native.Type.int8, weight.shape)


def pack_quantized(cpu: _native.Cpu, arena: Arena, weight: Quantized) -> PanelMatrix:
    """Copies a checkpoint's quantized matrix into the layout of quantized.h."""
    _check(weight)
    out_features, in_features = weight.shape
    kind, line_inputs = _FORMATS[weight.values.dtype]
    span = next(span for span in _SPANS if weight.group >= in_features or weight.group % span == 0)
    lines = -(-in_features // span) + -(-in_features // line_inputs)
    data = arena.empty((panels(out_features), lines, _LINE_BYTES), torch.uint8)
    order = None if weight.order is None else weight.order.to("cpu", copy=True).contiguous()
    packed = _packed(data, kind, weight.shape, span, order)
    values, scales = weight.values.cpu().contiguous(), weight.scales.to("cpu", torch.float32).contiguous()
    zeros = None if weight.zeros is None else weight.zeros.cpu().contiguous()
    zeros_address = 0 if zeros is None else zeros.data_ptr()
    cpu.pack_quantized(packed.native, values.data_ptr(), scales.data_ptr(), zeros_address, weight.group)
    return packed


def _check(weight: Quantized) -> None:
    (out_features, in_features), dtype, zeros = weight.shape, weight.values.dtype, weight.zeros
    if dtype not in _FORMATS or (dtype is torch.uint8) != (zeros is not None):
        raise ValueError(f"cannot pack {dtype} values {'without' if zeros is None else 'with'} zeros")
    if weight.group < 1 or (weight.group < in_features and weight.group % _SPANS[-1]):
        raise ValueError(f"a group of {weight.group} is neither a multiple of {_SPANS[-1]} nor the whole row")
    shape = (out_features, -(-in_features // weight.group))
    if weight.scales.shape != shape:
        raise addresses.mismatch(weight.scales, f"scales of {shape}")
    if zeros is not None and (zeros.shape != shape or zeros.dtype is not torch.uint8):
        raise addresses.mismatch(zeros, f"uint8 zeros of {shape}")


def _packed(
    data: Tensor, kind: _native.Type, shape: Sequence[int], span: int = 0, order: Tensor | None = None
) -> PanelMatrix:
    out_features, in_features = shape
    panel_bytes = data.stride(0) * data.itemsize
    order_address = 0 if order is None else addresses.ints(order, in_features)
    native = _native.Matrix(data.data_ptr(), kind, out_features, in_features, panel_bytes, span, order_address)
    return PanelMatrix(data, out_features, in_features, native, order)
