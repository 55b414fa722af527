# mypy: disable-error-code="import-untyped"
"""The LoRA updates of any mix of adapters, in two launches: shrink by the down matrix, and expand by the up matrix.

A table on the GPU has each update's addresses and sizes. So adapters keep their own ranks, take no room until they
are loaded, and need no kernel of their own.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface import Adapters, LowRank, Routes
from hotseat_kernels.triton.groups import Groups, group_tile
from hotseat_kernels.triton.launch import MIN_TILE_SIDE, await_inputs, ceil_div, inline, kernel, next_power_of_2

RANK_MULTIPLE = MIN_TILE_SIDE
"""Ranks are padded to a multiple of this."""

_FEW_ROWS = 512
_TILE_OUT = 128


@dataclass(frozen=True, slots=True)
class LoraTable(Adapters):
    entries: Tensor
    """int64 [adapters, updates, 5]: the addresses of down and up, the rank, the first output and the width."""
    max_rank: int
    max_width: int


@dataclass(frozen=True, slots=True)
class GroupedRoutes(Routes):
    groups: Groups


def make_table(updates: Sequence[Sequence[LowRank]], device: torch.device) -> LoraTable:
    entries = torch.zeros(len(updates), max(map(len, updates)), 5, dtype=torch.int64)
    for number, own in enumerate(updates):
        for place, each in enumerate(own):
            addresses = (each.down.data.data_ptr(), each.up.data.data_ptr())
            entries[number, place] = torch.tensor([*addresses, each.up.in_features, each.start, each.up.out_features])
    max_rank, max_width = (int(entries[..., column].max()) for column in (2, 4))
    return LoraTable(tuple(map(tuple, updates)), entries.to(device), max_rank, max_width)


def add_low_rank(out: Tensor, x: Tensor, table: LoraTable, groups: Groups) -> None:
    rows, in_features = x.shape
    if not rows:
        return
    # Few rows make few tiles, so each tile's inputs are split among several programs (split-K).
    tile_rows, splits = (MIN_TILE_SIDE, 8) if rows <= _FEW_ROWS else (64, 1)
    tiles, parts = groups.max_tiles(tile_rows), table.entries.shape[1]
    hidden = x.new_empty(rows, parts, table.max_rank * splits, dtype=torch.float32)
    shared = (hidden, table.entries, groups.members, groups.sizes, *groups.members.shape, table.max_rank)
    tiling = {"TILE_ROWS": tile_rows, "TILE_GROUPS": max(next_power_of_2(len(groups.sizes)), 128), "SPLITS": splits}
    _shrink[tiles, parts, splits](x, x.stride(0), in_features, *shared, **tiling, TILE_IN=128, num_stages=3)
    _expand[tiles, parts, ceil_div(table.max_width, _TILE_OUT)](
        out, out.stride(0), x, *shared, **tiling, TILE_OUT=_TILE_OUT
    )


@inline
def _matrix(entry: tl.tensor, like: tl.tensor) -> tl.tensor:
    # Torch aligns what it allocates, which Triton cannot know of an address that it loads.
    return tl.multiple_of(tl.load(entry).to(like.dtype), 16)


@kernel("count", "members_stride")
def _shrink(
    x: tl.tensor,
    x_stride: int,
    in_features: int,
    hidden: tl.tensor,
    entries: tl.tensor,
    members: tl.tensor,
    sizes: tl.tensor,
    count: int,
    members_stride: int,
    max_rank: int,
    TILE_ROWS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_IN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    adapter, row = group_tile(members, sizes, members_stride, count, tl.program_id(0), TILE_ROWS, TILE_GROUPS)
    if adapter >= count:
        return
    part, parts, split = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    entry, row = entries + (adapter * parts + part) * 5, row.to(tl.int64)[:, None]
    down, chunks = _matrix(entry, x), tl.cdiv(in_features, TILE_IN)
    for first_rank in range(0, tl.load(entry + 2).to(tl.int32), 16):
        rank = first_rank + tl.arange(0, 16)
        total = tl.full([TILE_ROWS, 16], 0.0, tl.float32)
        for chunk in range(split * chunks // SPLITS, (split + 1) * chunks // SPLITS):
            column = chunk * TILE_IN + tl.arange(0, TILE_IN)[None, :]
            inputs = tl.load(x + row * x_stride + column, (row >= 0) & (column < in_features), other=0.0)
            weight = tl.load(down + rank[:, None] * in_features + column, column < in_features, other=0.0)
            total = tl.dot(inputs, tl.trans(weight), total, input_precision="ieee")
        tl.store(hidden + ((row * parts + part) * SPLITS + split) * max_rank + rank, total, row >= 0)


@kernel("count", "members_stride")
def _expand(
    out: tl.tensor,
    out_stride: int,
    like: tl.tensor,
    hidden: tl.tensor,
    entries: tl.tensor,
    members: tl.tensor,
    sizes: tl.tensor,
    count: int,
    members_stride: int,
    max_rank: int,
    TILE_ROWS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_OUT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    adapter, row = group_tile(members, sizes, members_stride, count, tl.program_id(0), TILE_ROWS, TILE_GROUPS)
    if adapter >= count:
        return
    part, parts = tl.program_id(1), tl.num_programs(1)
    entry, row = entries + (adapter * parts + part) * 5, row.to(tl.int64)[:, None]
    width = tl.load(entry + 4).to(tl.int32)
    if tl.program_id(2) * TILE_OUT >= width:
        return
    up, ranks = _matrix(entry + 1, like), tl.multiple_of(tl.load(entry + 2).to(tl.int32), 16)
    output = tl.program_id(2) * TILE_OUT + tl.arange(0, TILE_OUT)
    target, inside = out + row * out_stride + tl.load(entry + 3) + output, (row >= 0) & (output < width)
    total = tl.load(target, inside, other=0.0).to(tl.float32)
    for first_rank in range(0, ranks, 16):
        rank = first_rank + tl.arange(0, 16)[None, :]
        inputs = tl.full([TILE_ROWS, 16], 0.0, tl.float32)
        for split in tl.static_range(SPLITS):
            inputs += tl.load(hidden + ((row * parts + part) * SPLITS + split) * max_rank + rank, row >= 0, other=0.0)
        weight = tl.load(up + output[:, None] * ranks + rank, (output < width)[:, None], other=0.0)
        total = tl.dot(inputs.to(weight.dtype), tl.trans(weight), total, input_precision="ieee")
    tl.store(target, total, inside)
