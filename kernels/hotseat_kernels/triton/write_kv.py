# mypy: disable-error-code="import-untyped"
"""Scattering a step's keys and values into the paged cache."""

import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface import KVCache
from hotseat_kernels.triton.launch import ceil_div, kernel, padded, rows_per_program


def write_kv(cache: KVCache, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    tokens, kv_heads, head_size = keys.shape
    tile_columns = padded(head_size)
    tile_rows = rows_per_program(tokens * kv_heads, tile_columns)
    _write_kv[(ceil_div(tokens * kv_heads, tile_rows),)](
        cache.keys,
        cache.values,
        keys,
        values,
        slots,
        keys.stride(0),
        keys.stride(1),
        values.stride(0),
        values.stride(1),
        tokens,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        TILE_ROWS=tile_rows,
        TILE_COLUMNS=tile_columns,
        enable_fp_fusion=True,
    )


@kernel("slots", "tokens")
def _write_kv(
    cached_keys: tl.tensor,
    cached_values: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    key_token_stride: int,
    key_head_stride: int,
    value_token_stride: int,
    value_head_stride: int,
    tokens: int,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    # A row of the tile is one head of one token.
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.arange(0, TILE_COLUMNS)[None, :]
    token, head = row // KV_HEADS, row % KV_HEADS
    in_batch = token < tokens
    inside = in_batch & (column < HEAD_SIZE)

    slot = tl.load(slots + token, in_batch, other=0).to(tl.int64)
    key = tl.load(keys + token * key_token_stride + head * key_head_stride + column, inside)
    value = tl.load(values + token * value_token_stride + head * value_head_stride + column, inside)
    offset = (slot * KV_HEADS + head) * HEAD_SIZE + column
    tl.store(cached_keys + offset, key, inside)
    tl.store(cached_values + offset, value, inside)
