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
# How many spans' scales fill a cache line in FP4. Other formats have a line for each span.
_FP4_LINE_SPANS = 4
# How many inputs may share a stored scale. A longer group is cut into spans, so that integer sums cannot overflow.
_SPANS = range(_native.MAX_SPAN, 0, -_native.MIN_SPAN)


@dataclass(frozen=True, slots=True)
class _Format:
    kind: _native.Type
    line_inputs: int
    """How many inputs of a panel fill a cache line."""
    zero_range: tuple[int, int] = (0, 0)


# By the types of the values and of the zeros.
_FORMATS = {
    (torch.uint8, torch.uint8): _Format(_native.Type.nibbles, 8, (0, 16)),
    (torch.int8, None): _Format(_native.Type.bytes, 4),
    (torch.int8, torch.int16): _Format(_native.Type.offset_bytes, 4, (-128, 128)),
    (torch.float8_e4m3fn, None): _Format(_native.Type.float8, 4),
}
# By the type of the scales.
_FP4_FORMATS = {
    torch.float8_e4m3fn: _Format(_native.Type.nvfp4, 8),
    torch.float8_e8m0fnu: _Format(_native.Type.mxfp4, 8),
}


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


def pack_int16(cpu: _native.Cpu, arena: Arena, weight: Tensor) -> PanelMatrix:
    """Rounds floats to bfloat16, and scales those into the layout of Int16Line in int16.h."""
    source = weight.to("cpu", torch.bfloat16).contiguous()
    out_features, in_features = source.shape
    data = arena.empty((panels(out_features), 1 + 2 * -(-in_features // 4), _LINE_BYTES), torch.uint8)
    packed = _packed(data, _native.Type.int16, source.shape, _native.INT16_SPAN)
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
    """Copies a checkpoint's quantized matrix into the layout of quantized.h or fp4.h."""
    form = _format_of(weight)
    span = _span(weight, form)
    _check_scales(weight, form)
    out_features, in_features = weight.shape
    spans = -(-in_features // span)
    scale_lines = 1 + -(-spans // _FP4_LINE_SPANS) if weight.fp4 else spans
    data = arena.empty(
        (panels(out_features), scale_lines + -(-in_features // form.line_inputs), _LINE_BYTES), torch.uint8
    )
    order = None if weight.order is None else weight.order.to("cpu", copy=True).contiguous()
    packed = _packed(data, form.kind, weight.shape, span, order)
    values = weight.values.cpu().contiguous()
    scales = weight.scales.to("cpu", weight.scales.dtype if weight.fp4 else torch.float32).contiguous()
    zeros = None if weight.zeros is None else weight.zeros.to("cpu", torch.int16).contiguous()
    row_scales = None if weight.row_scales is None else weight.row_scales.cpu().contiguous()
    cpu.pack_quantized(
        packed.native,
        values.data_ptr(),
        scales.data_ptr(),
        0 if zeros is None else zeros.data_ptr(),
        addresses.floats(row_scales, out_features),
        weight.group,
    )
    return packed


def _format_of(weight: Quantized) -> _Format:
    dtype, zeros = weight.values.dtype, None if weight.zeros is None else weight.zeros.dtype
    with_zeros = "without zeros" if zeros is None else f"with {zeros} zeros"
    if weight.fp4:
        if (dtype, zeros) != (torch.uint8, None) or weight.scales.dtype not in _FP4_FORMATS:
            raise ValueError(f"cannot pack FP4 from {dtype} values and {weight.scales.dtype} scales, {with_zeros}")
        return _FP4_FORMATS[weight.scales.dtype]
    if (dtype, zeros) not in _FORMATS:
        raise ValueError(f"cannot pack {dtype} values {with_zeros}")
    if weight.row_scales is not None:
        raise ValueError("only FP4 can have row scales")
    return _FORMATS[dtype, zeros]


def _span(weight: Quantized, form: _Format) -> int:
    group, in_features = weight.group, weight.shape[1]
    if weight.fp4:
        if not 0 < group <= _native.MAX_SPAN or group % form.line_inputs:
            raise ValueError(f"cannot pack FP4 in groups of {group}")
        return group
    if group < 1 or (group < in_features and group % _SPANS[-1]):
        raise ValueError(f"a group of {group} is neither a multiple of {_SPANS[-1]} nor the whole row")
    return next(span for span in _SPANS if group >= in_features or group % span == 0)


def _check_scales(weight: Quantized, form: _Format) -> None:
    (out_features, in_features), zeros, (low, high) = weight.shape, weight.zeros, form.zero_range
    shape = (out_features, -(-in_features // weight.group))
    if weight.scales.shape != shape:
        raise addresses.mismatch(weight.scales, f"scales of {shape}")
    if zeros is not None and (zeros.shape != shape or ((zeros < low) | (zeros > high)).any()):
        raise addresses.mismatch(zeros, f"zeros of {shape} from {low} to {high}")


def _packed(
    data: Tensor, kind: _native.Type, shape: Sequence[int], span: int = 0, order: Tensor | None = None
) -> PanelMatrix:
    out_features, in_features = shape
    panel_bytes = data.stride(0) * data.itemsize
    order_address = 0 if order is None else addresses.ints(order, in_features)
    native = _native.Matrix(data.data_ptr(), kind, out_features, in_features, panel_bytes, span, order_address)
    return PanelMatrix(data, out_features, in_features, native, order)
