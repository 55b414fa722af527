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

_MAX_CHUNK = 128


@dataclass(frozen=True, slots=True)
class PackedQuantized(Matrix):
    """The inputs are cut into chunks that have one scale, and `data` is int8 [chunks, out, a chunk's bytes].

    A tile is then contiguous. With 4 bits, a chunk's first half is in the low bits and its second in the high.
    """

    format: Literal["int8", "fp8", "int4"]
    chunk: int
    scales: Tensor
    """[chunks, out], as are the zero points."""
    zeros: Tensor | None
    order: Tensor | None


def pack(weight: Quantized, device: torch.device) -> PackedQuantized:
    out_features, in_features = weight.shape
    chunk = _MAX_CHUNK if weight.group >= in_features else math.gcd(weight.group, _MAX_CHUNK)
    values = F.pad(weight.values.to(device).view(torch.int8), (0, -in_features % chunk)).reshape(
        out_features, -1, chunk
    )
    groups = torch.arange(0, in_features, chunk, device=device) // weight.group
    scales, zeros, order = weight.scales.to(device).T[groups].contiguous(), None, None
    if weight.zeros is not None:
        values, zeros = (
            values[..., : chunk // 2] | values[..., chunk // 2 :] << 4,
            weight.zeros.to(device).T[groups].contiguous(),
        )
    if weight.order is not None:
        order = weight.order.to(device, copy=True)
    kind: Literal["int8", "fp8", "int4"] = (
        "int4" if zeros is not None else "int8" if weight.values.dtype == torch.int8 else "fp8"
    )
    data = values.transpose(0, 1).contiguous()
    return PackedQuantized(
        data, out_features, in_features, kind, chunk, scales.float() if INTERPRETED else scales, zeros, order
    )


def unpack(weight: PackedQuantized, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
    """Dequantizes the given rows, or all of them. The columns stay in the matrix's own order."""
    count = weight.out_features if rows is None else len(rows)
    out = torch.empty(count, weight.in_features, dtype=dtype, device=weight.data.device)
    tile_rows = 4 * rows_per_program(count, weight.chunk)
    _unpack[ceil_div(count, tile_rows), len(weight.data)](
        out, weight.data, weight.scales, weight.zeros, rows, count, weight.out_features, weight.in_features,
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
        result = raw.to(DTYPE)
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


@kernel("rows", "count")
def _unpack(
    out: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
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
    HALVES: tl.constexpr = 2 if FORMAT == "int4" else 1
    BYTES: tl.constexpr = CHUNK // HALVES
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    source = row if rows is None else tl.load(rows + row, row < count, other=0).to(tl.int64)
    place = tl.program_id(1).to(tl.int64) * out_features + source
    raw = tl.load(data + place[:, None] * BYTES + tl.arange(0, BYTES), (row < count)[:, None], other=0)
    scale = tl.load(scales + place, row < count, other=0.0).to(tl.float32)
    zero = None if zeros is None else tl.load(zeros + place, row < count, other=0)
    for half in tl.static_range(HALVES):
        column = tl.program_id(1) * CHUNK + half * BYTES + tl.arange(0, BYTES)
        weight = widen(raw, zero, FORMAT, half, tl.float32) * scale[:, None]
        tl.store(out + row[:, None] * in_features + column, weight, (row < count)[:, None] & (column < in_features))
