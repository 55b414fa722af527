# mypy: disable-error-code="import-untyped"
"""Head norms, RoPE and the scattering of keys and values into the paged cache, in one pass."""

import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface import HeadNorms, KVCache, Rotation
from hotseat_kernels.triton.launch import await_inputs, ceil_div, inline, kernel, next_power_of_2, rows_per_program


def write_kv(
    cache: KVCache,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    rotation: Rotation | None = None,
    norms: HeadNorms | None = None,
) -> None:
    tokens, kv_heads, head_size = keys.shape
    half = (head_size if rotation is None else rotation.table.shape[1]) // 2
    tile_rows = rows_per_program(tokens * queries.shape[1], next_power_of_2(half))
    query_tiles = 0 if rotation is None and norms is None else ceil_div(tokens * queries.shape[1], tile_rows)
    kv_tiles = ceil_div(tokens * kv_heads, tile_rows)
    positions, table = (None, None) if rotation is None else (rotation.positions, rotation.table)
    query_norm, key_norm, eps = (None, None, 0.0) if norms is None else (norms.queries, norms.keys, norms.eps)
    _write_kv[(query_tiles + 2 * kv_tiles,)](
        cache.keys, cache.values, queries, keys, values, slots, positions, table, query_norm, key_norm, eps,
        *queries.stride()[:2], *keys.stride()[:2], *values.stride()[:2], tokens, query_tiles, kv_tiles,
        HEADS=queries.shape[1],
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        HALF=half,
        TILE_ROWS=tile_rows,
        TILE_HALF=next_power_of_2(half),
        TILE_REST=next_power_of_2(head_size - 2 * half),
    )  # fmt: skip


@kernel("slots", "positions", "tokens", "query_tiles", "kv_tiles")
def _write_kv(
    cached_keys: tl.tensor,
    cached_values: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: float,
    query_stride: int,
    query_head_stride: int,
    key_stride: int,
    key_head_stride: int,
    value_stride: int,
    value_head_stride: int,
    tokens: int,
    query_tiles: int,
    kv_tiles: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_HALF: tl.constexpr,
    TILE_REST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    # A row of a tile is one head of one token. The queries' tiles come first, then the keys', then the values'.
    tile, rows = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_ROWS)[:, None]
    if tile < query_tiles:
        row = tile * TILE_ROWS + rows
        token = row // HEADS
        query = queries + token * query_stride + row % HEADS * query_head_stride
        _transform_head(
            query, query, token, token < tokens, positions, table, query_norm, eps,
            HEAD_SIZE, HALF, TILE_HALF, TILE_REST,
        )  # fmt: skip
    else:
        row = (tile - query_tiles) % kv_tiles * TILE_ROWS + rows
        token, head = row // KV_HEADS, row % KV_HEADS
        slot = tl.load(slots + token, token < tokens, other=-1).to(tl.int64)
        place = (slot * KV_HEADS + head) * HEAD_SIZE
        if tile < query_tiles + kv_tiles:
            key = keys + token * key_stride + head * key_head_stride
            _transform_head(
                key, cached_keys + place, token, slot >= 0, positions, table, key_norm, eps,
                HEAD_SIZE, HALF, TILE_HALF, TILE_REST,
            )  # fmt: skip
        else:
            value = values + token * value_stride + head * value_head_stride
            _transform_head(
                value, cached_values + place, token, slot >= 0, None, None, None, eps,
                HEAD_SIZE, HALF, TILE_HALF, TILE_REST,
            )  # fmt: skip


@inline
def _transform_head(
    source: tl.tensor,
    target: tl.tensor,
    token: tl.tensor,
    wanted: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    norm: tl.tensor,
    eps: float,
    HEAD_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    TILE_HALF: tl.constexpr,
    TILE_REST: tl.constexpr,
) -> None:
    """Copies heads, with a norm and RoPE if given. RoPE pairs up two halves of HALF elements, and leaves the rest."""
    column, later = tl.arange(0, TILE_HALF)[None, :], 2 * HALF + tl.arange(0, TILE_REST)[None, :]
    in_half, in_rest = wanted & (column < HALF), wanted & (later < HEAD_SIZE)
    first = tl.load(source + column, in_half, other=0.0).to(tl.float32)
    second = tl.load(source + HALF + column, in_half, other=0.0).to(tl.float32)
    if HEAD_SIZE > 2 * HALF:
        rest = tl.load(source + later, in_rest, other=0.0).to(tl.float32)

    if norm is not None:
        squares = tl.sum(first * first + second * second, 1)
        if HEAD_SIZE > 2 * HALF:
            squares += tl.sum(rest * rest, 1)
        scale = tl.rsqrt(squares / HEAD_SIZE + eps)[:, None]
        first = first * scale * tl.load(norm + column, column < HALF, other=0.0)
        second = second * scale * tl.load(norm + HALF + column, column < HALF, other=0.0)
        if HEAD_SIZE > 2 * HALF:
            rest = rest * scale * tl.load(norm + later, later < HEAD_SIZE, other=0.0)
    if table is not None:
        angles = table + tl.load(positions + token, wanted, other=0).to(tl.int64) * (2 * HALF) + column
        cos, sin = tl.load(angles, in_half, other=0.0), tl.load(angles + HALF, in_half, other=0.0)
        first, second = first * cos - second * sin, second * cos + first * sin

    tl.store(target + column, first, in_half)
    tl.store(target + HALF + column, second, in_half)
    if HEAD_SIZE > 2 * HALF:
        tl.store(target + later, rest, in_rest)
