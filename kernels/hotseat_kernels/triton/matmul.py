# mypy: disable-error-code="import-untyped"
"""The matmuls that cuBLAS does not have: of quantized weights, and of rows that each have their own expert.

Weights are the left operand, which tensor cores take from registers and in tall tiles. The few rows of a decode step
are the right one. If there are too few tiles to fill the GPU, several programs split each tile's inputs (split-K), and
the last to finish adds up their partial sums in a fixed order.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface import Matrix
from hotseat_kernels.triton.groups import Groups, group_tile
from hotseat_kernels.triton.launch import (
    MIN_TILE_SIDE,
    await_inputs,
    ceil_div,
    current_gpu,
    inline,
    kernel,
    needs_small_tiles,
    next_power_of_2,
)
from hotseat_kernels.triton.packed import PackedQuantized, load_fp4_scales, widen, widen_fp4

MAX_SPLIT_TILES = 4096
_MAX_SPLITS = 8


class _MatmulTiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    programs: int
    """How many programs split-K aims to give each SM."""


def _tiling(rows_each: int, weight: Matrix, dtype: torch.dtype) -> _MatmulTiling:
    chunk = weight.chunk if isinstance(weight, PackedQuantized) else 0
    if needs_small_tiles(dtype):
        return _MatmulTiling(MIN_TILE_SIDE, 32, chunk or 32, warps=4, stages=1, programs=2)
    if rows_each <= MIN_TILE_SIDE:
        return _MatmulTiling(MIN_TILE_SIDE, 64, chunk or 128, warps=4, stages=4, programs=4 if chunk else 2)
    if rows_each <= 64 or chunk:
        return _MatmulTiling(64, 128 if chunk else 64, chunk or 64, warps=8 if chunk else 4, stages=3, programs=2)
    return _MatmulTiling(128, 128, 64, warps=8, stages=3, programs=1)


def matmul(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    counters: Tensor,
    groups: Groups | None = None,
    item_scales: Tensor | None = None,
) -> Tensor:
    """x @ weight.T + bias as `dtype`.

    `counters` is int32 [MAX_SPLIT_TILES], and all zero before and after. It counts each tile's finished splits.

    With groups, the weight's tensors and the bias have a first dimension for them, and the result has a row for each
    item. Items share the rows of x evenly, in order. `item_scales` has a float32 factor for each item's inputs.
    """
    rows = len(x) if groups is None else groups.items
    out = x.new_empty(rows, weight.out_features, dtype=dtype)
    if not rows:
        return out
    tiling = _tiling(rows if groups is None else ceil_div(rows, len(groups.sizes)), weight, x.dtype)
    row_tiles = ceil_div(rows, tiling.rows) if groups is None else groups.max_tiles(tiling.rows)
    tiles, chunks = (
        row_tiles * ceil_div(weight.out_features, tiling.outputs),
        ceil_div(weight.in_features, tiling.inputs),
    )
    splits = max(min(tiling.programs * current_gpu().num_sms // tiles, ceil_div(chunks, 4), _MAX_SPLITS), 1)
    sums = x.new_empty(tiles * splits * tiling.rows * tiling.outputs if splits > 1 else 1, dtype=torch.float32)
    scales = zeros = row_scales = order = None
    if isinstance(weight, PackedQuantized):
        scales, zeros, row_scales = weight.scales, weight.zeros, weight.row_scales
        # Without groups, the caller has already permuted x.
        order = weight.order if groups else None
    grouping = (None, None, 0, 0) if groups is None else (groups.members, groups.sizes, *groups.members.shape)
    _matmul[tiles, splits](
        out, sums, counters, x, weight.data, bias, scales, zeros, row_scales, order, item_scales,
        *grouping, x.stride(0), rows, row_tiles,
        OUT=weight.out_features,
        IN=weight.in_features,
        FORMAT=weight.format if isinstance(weight, PackedQuantized) else "float",
        ITEMS_PER_ROW=rows // len(x),
        TILE_ROWS=tiling.rows,
        TILE_OUT=tiling.outputs,
        TILE_IN=tiling.inputs,
        TILE_GROUPS=1 if groups is None else next_power_of_2(len(groups.sizes)),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )  # fmt: skip
    return out


@kernel("count", "members_stride", "rows", "row_tiles")
def _matmul(
    out: tl.tensor,
    sums: tl.tensor,
    counters: tl.tensor,
    x: tl.tensor,
    data: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    order: tl.tensor,
    item_scales: tl.tensor,
    members: tl.tensor,
    sizes: tl.tensor,
    count: int,
    members_stride: int,
    x_stride: int,
    rows: int,
    row_tiles: int,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    FORMAT: tl.constexpr,
    ITEMS_PER_ROW: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUT: tl.constexpr,
    TILE_IN: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    CHUNKS: tl.constexpr = (IN + TILE_IN - 1) // TILE_IN
    HALVES: tl.constexpr = 1 if FORMAT == "int8" or FORMAT == "fp8" else 2
    WIDTH: tl.constexpr = TILE_IN // HALVES
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    # Programs that run together cover a band of rows, so that they find both operands in the L2 cache.
    band, within = tile // (8 * tl.cdiv(OUT, TILE_OUT)), tile % (8 * tl.cdiv(OUT, TILE_OUT))
    height = tl.minimum(row_tiles - 8 * band, 8)
    row_tile, output = 8 * band + within % height, within // height * TILE_OUT + tl.arange(0, TILE_OUT)
    if members is None:
        group, item = tl.full([], 0, tl.int32), row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
        item = tl.where(item < rows, item, -1)
    else:
        group, item = group_tile(members, sizes, members_stride, count, row_tile, TILE_ROWS, TILE_GROUPS)
        if group >= count:
            return
    x_rows = x + (item // ITEMS_PER_ROW).to(tl.int64)[:, None] * x_stride
    # Outputs past the end read the first ones again, and are not stored.
    source = output if OUT % TILE_OUT == 0 else output % OUT
    first, end = split * CHUNKS // splits, (split + 1) * CHUNKS // splits

    total = tl.full([TILE_OUT, TILE_ROWS], 0.0, tl.float32)
    if FORMAT == "float":
        weight_rows = data + (group.to(tl.int64) * OUT + source)[:, None] * IN
        for chunk in range(first, end):
            column = chunk * TILE_IN + tl.arange(0, TILE_IN)[None, :]
            inside = column < IN
            weight = tl.load(weight_rows + column, inside, other=0.0)
            inputs = tl.load(x_rows + column, (item >= 0)[:, None] & inside, other=0.0)
            total = tl.dot(weight, tl.trans(inputs), total, input_precision="ieee")
    elif FORMAT == "nvfp4" or FORMAT == "mxfp4":
        place = (group.to(tl.int64) * CHUNKS + first) * OUT + source
        scale_bits = load_fp4_scales(scales, place, FORMAT, TILE_IN)
        for chunk in range(first, end):
            raw = _load_chunk(data, group, chunk, source, CHUNKS, OUT, WIDTH)
            place += tl.where(chunk + 1 < end, OUT, 0)
            next_bits = load_fp4_scales(scales, place, FORMAT, TILE_IN)
            for half in tl.static_range(HALVES):
                weight, column = widen_fp4(raw, scale_bits, FORMAT, half, x.dtype.element_ty)
                inputs = _load_inputs(x_rows, item, chunk * TILE_IN + column, order, group, IN)
                total = tl.dot(weight, tl.trans(inputs), total, input_precision="ieee")
            scale_bits = next_bits
        if row_scales is not None:
            total *= tl.load(row_scales + group * OUT + source)[:, None]
    else:
        place = (group.to(tl.int64) * CHUNKS + first) * OUT + source
        # Scales and zero points are prefetched by hand, since they are too small for Triton to pipeline.
        scale = tl.load(scales + place)
        zero = scale if zeros is None else tl.load(zeros + place)
        for chunk in range(first, end):
            raw = _load_chunk(data, group, chunk, source, CHUNKS, OUT, WIDTH)
            place += tl.where(chunk + 1 < end, OUT, 0)
            next_scale = tl.load(scales + place)
            next_zero = zero if zeros is None else tl.load(zeros + place)
            product = tl.full([TILE_OUT, TILE_ROWS], 0.0, tl.float32)
            for half in tl.static_range(HALVES):
                column = chunk * TILE_IN + half * WIDTH + tl.arange(0, WIDTH)[None, :]
                inputs = _load_inputs(x_rows, item, column, order, group, IN)
                weight = widen(raw, None if zeros is None else zero, FORMAT, half, inputs.dtype)
                product = tl.dot(weight, tl.trans(inputs), product, input_precision="ieee")
            total += product * scale.to(tl.float32)[:, None]
            scale, zero = next_scale, next_zero

    if splits > 1:
        own = (
            sums
            + (tile * splits * TILE_ROWS + tl.arange(0, TILE_ROWS)[None, :]) * TILE_OUT
            + tl.arange(0, TILE_OUT)[:, None]
        )
        tl.store(own + split * (TILE_ROWS * TILE_OUT), total, (item >= 0)[None, :])
        tl.debug_barrier()
        if tl.atomic_add(counters + tile, 1) < splits - 1:
            return
        tl.store(counters + tile, 0)
        total = tl.full([TILE_OUT, TILE_ROWS], 0.0, tl.float32)
        for each in tl.static_range(8):
            wanted = tl.where(each < splits, item, -1)[None, :] >= 0
            total += tl.load(own + each * (TILE_ROWS * TILE_OUT), wanted, other=0.0, cache_modifier=".cg")
    if item_scales is not None:
        total *= tl.load(item_scales + item, item >= 0, other=0.0)[None, :]
    if bias is not None:
        total += tl.load(bias + group * OUT + source).to(tl.float32)[:, None]
    tl.store(
        out + item.to(tl.int64)[None, :] * OUT + output[:, None], total, (item >= 0)[None, :] & (output < OUT)[:, None]
    )


@inline
def _load_chunk(
    data: tl.tensor,
    group: tl.tensor,
    chunk: int,
    output: tl.tensor,
    CHUNKS: tl.constexpr,
    OUT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    return tl.load(data + ((group.to(tl.int64) * CHUNKS + chunk) * OUT + output)[:, None] * WIDTH + tl.arange(0, WIDTH))


@inline
def _load_inputs(
    x_rows: tl.tensor, item: tl.tensor, column: tl.tensor, order: tl.tensor, group: tl.tensor, IN: tl.constexpr
) -> tl.tensor:
    """The inputs that these columns of a quantized matrix multiply."""
    inside = column < IN
    if order is not None:
        column = tl.load(order + group * IN + column, inside, other=0)
    return tl.load(x_rows + column, (item >= 0)[:, None] & inside, other=0.0)
