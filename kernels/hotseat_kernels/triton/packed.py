# mypy: disable-error-code="import-untyped"
"""The layout of quantized matrices on the GPU, and their dequantization."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface import Matrix
from hotseat_kernels.quantized import Quantized
from hotseat_kernels.triton.launch import INTERPRETED, await_inputs, ceil_div, inline, kernel, rows_per_program

Format = Literal["int8", "fp8", "int4", "nvfp4", "mxfp4"]

_MAX_CHUNK = 128
_MIN_CHUNK = 32


@dataclass(frozen=True, slots=True)
class PackedQuantized(Matrix):
    """The inputs are cut into chunks that have one scale, and `data` is int8 [chunks, out, a chunk's bytes].

    A tile is then contiguous. With 4 bits, a chunk's first half is in the low bits and its second in the high.

    FP4's groups are too short to be chunks. There a chunk has several groups, and each group is halved in that way.
    """

    format: Format
    chunk: int
    scales: Tensor
    """[chunks, out], as are the zero points. In FP4 they are int8 bits, [chunks, out, a chunk's groups]."""
    zeros: Tensor | None
    order: Tensor | None
    row_scales: Tensor | None = None


def pack(weight: Quantized, device: torch.device) -> PackedQuantized:
    order = None if weight.order is None else weight.order.to(device, copy=True)
    if weight.fp4:
        return _pack_fp4(weight, order, device)
    out_features, in_features = weight.shape
    chunk = _MAX_CHUNK if weight.group >= in_features else math.gcd(weight.group, _MAX_CHUNK)
    kind: Format = (
        "int4" if weight.values.dtype == torch.uint8 else "int8" if weight.values.dtype == torch.int8 else "fp8"
    )
    data = _in_chunks(weight.values.to(device), chunk)
    groups = torch.arange(0, in_features, chunk, device=device) // weight.group
    scales = weight.scales.to(device).T[groups].contiguous()
    zeros = None if weight.zeros is None else weight.zeros.to(device).T[groups].contiguous()
    data = (_in_nibbles(data, chunk) if kind == "int4" else data).contiguous()
    return PackedQuantized(
        data, out_features, in_features, kind, chunk, scales.float() if INTERPRETED else scales, zeros, order
    )


def _pack_fp4(weight: Quantized, order: Tensor | None, device: torch.device) -> PackedQuantized:
    out_features, in_features = weight.shape
    kind: Format = "mxfp4" if weight.scales.dtype == torch.float8_e8m0fnu else "nvfp4"
    # The chunk divides the row if it can, so that no memory goes to padding.
    chunk = math.gcd(ceil_div(in_features, _MIN_CHUNK) * _MIN_CHUNK, _MAX_CHUNK)
    data = _in_nibbles(_in_chunks(weight.values.to(device), chunk), weight.group).contiguous()
    scales = _in_chunks(weight.scales.to(device), chunk // weight.group).contiguous()
    row_scales = None if weight.row_scales is None else weight.row_scales.to(device, copy=True).contiguous()
    return PackedQuantized(data, out_features, in_features, kind, chunk, scales, None, order, row_scales)


def _in_chunks(matrix: Tensor, chunk: int) -> Tensor:
    """A matrix of bytes as int8 [chunks, out, chunk], padded with zeros."""
    return F.pad(matrix.view(torch.int8), (0, -matrix.shape[1] % chunk)).reshape(len(matrix), -1, chunk).transpose(0, 1)


def _in_nibbles(chunks: Tensor, run: int) -> Tensor:
    """Puts the first half of each run of values in the low bits, and the second half in the high bits."""
    low, high = torch.unflatten(chunks, 2, (-1, 2, run // 2)).unbind(3)
    return (low | high << 4).flatten(2)


def as_quantized(weight: PackedQuantized, outputs: slice) -> Quantized:
    """Undoes `pack` for these outputs, with no kernel."""

    def in_rows(chunks: Tensor) -> Tensor:
        return chunks[:, outputs].transpose(0, 1).flatten(1)

    values, scales, fp4 = in_rows(weight.data), in_rows(weight.scales), weight.format in ("nvfp4", "mxfp4")
    group = weight.chunk // weight.scales.shape[2] if fp4 else weight.chunk
    if fp4:
        scales = scales.view(torch.float8_e4m3fn if weight.format == "nvfp4" else torch.float8_e8m0fnu).float()
    if weight.format == "fp8":
        values = values.view(torch.float8_e4m3fn)
    elif weight.format != "int8":
        runs = torch.unflatten(values.view(torch.uint8), 1, (-1, group // 2))
        values = torch.cat([runs & 15, runs >> 4], 2).flatten(1)
    zeros = None if weight.zeros is None else in_rows(weight.zeros)
    row_scales = None if weight.row_scales is None else weight.row_scales[outputs]
    return Quantized(values[:, : weight.in_features], scales, group, zeros, weight.order, fp4, row_scales)


def unpack(weight: PackedQuantized, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
    """Dequantizes the given rows, or all of them. The columns stay in the matrix's own order."""
    count = weight.out_features if rows is None else len(rows)
    out = torch.empty(count, weight.in_features, dtype=dtype, device=weight.data.device)
    tile_rows = 4 * rows_per_program(count, weight.chunk)
    _unpack[ceil_div(count, tile_rows), len(weight.data)](
        out, weight.data, weight.scales, weight.zeros, weight.row_scales, rows,
        count, weight.out_features, weight.in_features,
        FORMAT=weight.format,
        CHUNK=weight.chunk,
        TILE_ROWS=tile_rows,
    )  # fmt: skip
    return out


@inline
def widen(raw: tl.tensor, zero: tl.tensor, FORMAT: tl.constexpr, HALF: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Turns packed bytes into floats, exactly and not yet scaled.

    It shifts bits into place where it can. Conversion instructions are several times slower, and older GPUs lack FP8.
    """
    if FORMAT == "int8":
        # A difference is at most 256, so even bfloat16 holds it exactly.
        result = raw.to(DTYPE) if zero is None else raw.to(DTYPE) - zero.to(DTYPE)[:, None]
    elif FORMAT == "fp8":
        if tl.bfloat16 == DTYPE:
            result = ((raw.to(tl.int16) << 4) & -0x7810).to(DTYPE, bitcast=True) * tl.full([1], 2.0**120, DTYPE)
        else:
            result = (((raw.to(tl.int16) << 7) & -0x4080).to(tl.float16, bitcast=True) * 256).to(DTYPE)
    else:
        # OR-ing an integer into the mantissa of 128 (bf16) or 1024 (fp16) adds the two. The offsets then cancel.
        nibble, zero = (raw.to(tl.int16) >> 4 * HALF) & 15, zero.to(tl.int16)[:, None]
        if tl.bfloat16 == DTYPE:
            result = (nibble | 0x4300).to(DTYPE, bitcast=True) - (zero | 0x4300).to(DTYPE, bitcast=True)
        else:
            result = ((nibble | 0x6400).to(tl.float16, bitcast=True) - (zero | 0x6400).to(tl.float16, bitcast=True)).to(
                DTYPE
            )
    return result


@inline
def load_fp4_scales(scales: tl.tensor, place: tl.tensor, FORMAT: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """The bits of one chunk's scales for each output."""
    GROUPS: tl.constexpr = CHUNK // (16 if FORMAT == "nvfp4" else 32)
    return tl.load(scales + place[:, None] * GROUPS + tl.arange(0, GROUPS)[None, :])


@inline
def widen_fp4(
    raw: tl.tensor, scale_bits: tl.tensor, FORMAT: tl.constexpr, HALF: tl.constexpr, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Half of a chunk's values times their scales, and the columns that they have in the chunk.

    A product has at most 6 significant bits, so it is exact in any float type.
    """
    RUN: tl.constexpr = raw.shape[1] // scale_bits.shape[1]
    if FORMAT == "nvfp4":
        scale = widen(scale_bits, None, "fp8", 0, DTYPE)
    else:
        scale = ((scale_bits.to(tl.int32) & 255) << 23).to(tl.float32, bitcast=True).to(DTYPE)
    scale = tl.reshape(tl.broadcast_to(scale[:, :, None], (raw.shape[0], scale_bits.shape[1], RUN)), raw.shape)
    # The code goes to the top of 16 bits. A signed shift then keeps its sign there, and moves the rest into place.
    code = raw.to(tl.int16) << (12 - 4 * HALF)
    if tl.bfloat16 == DTYPE:
        value = ((code >> 6) & -0x7E40).to(DTYPE, bitcast=True) * tl.full([1], 2.0**126, DTYPE)
    else:
        value = (((code >> 3) & -0x7200).to(tl.float16, bitcast=True) * 16384).to(DTYPE)
    byte = tl.arange(0, raw.shape[1])[None, :]
    return value * scale, byte // RUN * (2 * RUN) + HALF * RUN + byte % RUN


@kernel("rows", "count")
def _unpack(
    out: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    rows: tl.tensor,
    count: int,
    out_features: int,
    in_features: int,
    FORMAT: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    HALVES: tl.constexpr = 1 if FORMAT == "int8" or FORMAT == "fp8" else 2
    BYTES: tl.constexpr = CHUNK // HALVES
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    source = row if rows is None else tl.load(rows + row, row < count, other=0).to(tl.int64)
    place = tl.program_id(1).to(tl.int64) * out_features + source
    raw = tl.load(data + place[:, None] * BYTES + tl.arange(0, BYTES), (row < count)[:, None], other=0)
    if FORMAT == "nvfp4" or FORMAT == "mxfp4":
        scale_bits = load_fp4_scales(scales, tl.where(row < count, place, 0), FORMAT, CHUNK)
        for half in tl.static_range(HALVES):
            weight, column = widen_fp4(raw, scale_bits, FORMAT, half, tl.float32)
            if row_scales is not None:
                weight *= tl.load(row_scales + source, row < count, other=0.0)[:, None]
            column += tl.program_id(1) * CHUNK
            tl.store(out + row[:, None] * in_features + column, weight, (row < count)[:, None] & (column < in_features))
    else:
        scale = tl.load(scales + place, row < count, other=0.0).to(tl.float32)
        zero = None if zeros is None else tl.load(zeros + place, row < count, other=0)
        for half in tl.static_range(HALVES):
            column = tl.program_id(1) * CHUNK + half * BYTES + tl.arange(0, BYTES)
            weight = widen(raw, zero, FORMAT, half, tl.float32) * scale[:, None]
            tl.store(out + row[:, None] * in_features + column, weight, (row < count)[:, None] & (column < in_features))
