# mypy: disable-error-code="import-untyped"
"""Rotary position embedding, in place."""

import triton.language as tl
from torch import Tensor

from hotseat_kernels.triton.launch import ceil_div, kernel, padded, rows_per_program


def rope(x: Tensor, positions: Tensor, table: Tensor) -> None:
    tokens, heads, head_size = x.shape
    tile_columns = padded(head_size // 2)
    tile_rows = rows_per_program(tokens * heads, tile_columns)
    _rope[(ceil_div(tokens * heads, tile_rows),)](
        x,
        positions,
        table,
        x.stride(0),
        x.stride(1),
        table.stride(0),
        tokens,
        HEADS=heads,
        HALF=head_size // 2,
        TILE_ROWS=tile_rows,
        TILE_COLUMNS=tile_columns,
        enable_fp_fusion=True,
    )


@kernel("positions", "tokens")
def _rope(
    x: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    token_stride: int,
    head_stride: int,
    table_stride: int,
    tokens: int,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    # A row of the tile is one head of one token.
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.arange(0, TILE_COLUMNS)[None, :]
    token, head = row // HEADS, row % HEADS
    in_batch = token < tokens
    inside = in_batch & (column < HALF)

    position = tl.load(positions + token, in_batch, other=0).to(tl.int64)
    cos_at = table + position * table_stride + column
    cos = tl.load(cos_at, inside, other=0.0)
    sin = tl.load(cos_at + HALF, inside, other=0.0)

    first_at = x + token * token_stride + head * head_stride + column
    first = tl.load(first_at, inside, other=0.0).to(tl.float32)
    second = tl.load(first_at + HALF, inside, other=0.0).to(tl.float32)
    tl.store(first_at, first * cos - second * sin, inside)
    tl.store(first_at + HALF, second * cos + first * sin, inside)
