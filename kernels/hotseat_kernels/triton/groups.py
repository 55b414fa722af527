# mypy: disable-error-code="import-untyped"
"""Groups rows by their expert, adapter or sequence, with no sort, so that a kernel can take them a tile at a time."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from hotseat_kernels.triton.launch import await_inputs, ceil_div, inline, kernel


class Groups(NamedTuple):
    members: Tensor
    """int32 [groups, rows]: each group's items. An item is one choice of one row, numbered row by row."""
    sizes: Tensor
    items: int

    def max_tiles(self, tile_rows: int) -> int:
        """An upper bound, which allows each group one partial tile, since the true sizes stay on the device."""
        return min(ceil_div(self.items, tile_rows) + len(self.sizes) - 1, self.items)


def find_groups(choices: Tensor, count: int) -> Groups:
    """`choices` is int32 [rows] or [rows, n], with no row choosing a group twice."""
    groups = Groups(choices.new_empty(count, len(choices)), choices.new_empty(count), choices.numel())
    _find_groups[(count,)](groups.members, groups.sizes, choices, groups.items, len(choices), TILE=2048, num_warps=8)
    return groups


@kernel("choices", "items", "stride")
def _find_groups(
    members: tl.tensor,
    sizes: tl.tensor,
    choices: tl.tensor,
    items: int,
    stride: int,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    group, size = tl.program_id(0), 0
    for first in range(0, items, TILE):
        item = first + tl.arange(0, TILE)
        is_member = tl.load(choices + item, item < items, other=-1) == group
        tl.store(members + group * stride + size + tl.cumsum(is_member.to(tl.int32), 0) - 1, item, is_member)
        size += tl.sum(is_member.to(tl.int32), 0)
    tl.store(sizes + group, size)


@inline
def group_tile(
    members: tl.tensor,
    sizes: tl.tensor,
    stride: int,
    count: int,
    tile: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a tile's group and its items, padded with -1. Past the last tile, the group is `count` or more."""
    groups = tl.arange(0, TILE_GROUPS)
    each_size = tl.load(sizes + groups, groups < count, other=0)
    tiles = tl.cdiv(each_size, TILE_ROWS)
    is_before = tl.cumsum(tiles, 0) <= tile
    group = tl.sum(is_before.to(tl.int32), 0)
    place = (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    size = tl.sum(tl.where(groups == group, each_size, 0), 0)
    return group, tl.load(members + group * stride + place, place < size, other=-1)


@inline
def find_tile(
    query_starts: tl.tensor, num_sequences: int, tile: tl.tensor, GROUP: tl.constexpr, TILE_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's sequence and its first row. Sequence i's tiles begin at query_starts[i] * GROUP // TILE_ROWS + i."""
    sequence = -1
    for searched in range(0, num_sequences, 256):
        candidate = searched + tl.arange(0, 256)
        exists = candidate < num_sequences
        begins = tl.load(query_starts + candidate, exists, other=0) * GROUP // TILE_ROWS + candidate
        sequence += tl.sum((exists & (begins <= tile)).to(tl.int32), 0)
    return sequence, (tile - tl.load(query_starts + sequence) * GROUP // TILE_ROWS - sequence) * TILE_ROWS
