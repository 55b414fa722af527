# mypy: disable-error-code="import-untyped"
"""Head norms, RoPE and the scattering of keys and values into the paged cache, in one pass."""

import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface import HeadNorms, KVCache, Rotation
from hotseat_kernels.triton.launch import (
    await_inputs,
    ceil_div,
    inline,
    kernel,
    next_power_of_2,
    rows_per_program,
    tile_side,
)


def write_kv(
    cache: KVCache,
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    slots: Tensor,
    rotation: Rotation | None = None,
    norms: HeadNorms | None = None,
) -> None:
    (tokens, heads, head_size), kv_heads = queries.shape, cache.keys.shape[2]
    half = (head_size if rotation is None else rotation.table.shape[1]) // 2
    tile_rows = rows_per_program(tokens * heads, next_power_of_2(half))
    query_tiles = 0 if rotation is None and norms is None else ceil_div(tokens * heads, tile_rows)
    kv_tiles = 0 if keys is None else ceil_div(tokens * kv_heads, tile_rows)
    positions, table = (None, None) if rotation is None else (rotation.positions, rotation.table)
    query_norm, key_norm, eps = (None, None, 0.0) if norms is None else (norms.queries, norms.keys, norms.eps)
    strides = [stride for x in (queries, keys, values) for stride in ((0, 0) if x is None else x.stride()[:2])]
    _write_kv[(query_tiles + 2 * kv_tiles,)](
        cache.keys, cache.values, queries, keys, values, slots, positions, table, query_norm, key_norm, eps,
        *strides, tokens, query_tiles, kv_tiles,
        HEADS=heads,
        KV_HEADS=kv_heads,
        HEAD_SIZE=head_size,
        HALF=half,
        INTERLEAVED=rotation is not None and rotation.interleaved,
        NORM_VALUES=norms is not None and norms.values,
        TILE_ROWS=tile_rows,
    )  # fmt: skip


def write_latent(
    cache: KVCache, queries: Tensor, keys: Tensor, slots: Tensor, rotation: Rotation, norm: Tensor, eps: float
) -> None:
    (tokens, heads, head_size), latent_size = queries.shape, len(norm)
    query_rows = rows_per_program(tokens * heads, next_power_of_2(head_size - latent_size))
    key_rows = rows_per_program(tokens, next_power_of_2(latent_size))
    query_tiles = ceil_div(tokens * heads, query_rows)
    _write_latent[(query_tiles + ceil_div(tokens, key_rows),)](
        cache.keys, queries, keys, slots, rotation.positions, rotation.table, norm, eps,
        *queries.stride()[:2], keys.stride(0), tokens, query_tiles,
        HEADS=heads,
        LATENT=latent_size,
        REST=head_size - latent_size,
        HALF=rotation.table.shape[1] // 2,
        INTERLEAVED=rotation.interleaved,
        QUERY_ROWS=query_rows,
        KEY_ROWS=key_rows,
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
    INTERLEAVED: tl.constexpr,
    NORM_VALUES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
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
            query, query, token, token < tokens, positions, table, query_norm, eps, HEAD_SIZE, HALF, INTERLEAVED
        )
    elif keys is not None:
        row = (tile - query_tiles) % kv_tiles * TILE_ROWS + rows
        token, head = row // KV_HEADS, row % KV_HEADS
        slot = tl.load(slots + token, token < tokens, other=-1).to(tl.int64)
        place = (slot * KV_HEADS + head) * HEAD_SIZE
        if tile < query_tiles + kv_tiles:
            key = keys + token * key_stride + head * key_head_stride
            _transform_head(
                key, cached_keys + place, token, slot >= 0, positions, table, key_norm, eps,
                HEAD_SIZE, HALF, INTERLEAVED,
            )  # fmt: skip
        else:
            value = values + token * value_stride + head * value_head_stride
            _transform_head(
                value, cached_values + place, token, slot >= 0, None, None, None, eps,
                HEAD_SIZE, HALF, INTERLEAVED=False, BARE_NORM=NORM_VALUES,
            )  # fmt: skip


@kernel("slots", "positions", "tokens", "query_tiles")
def _write_latent(
    cached: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    norm: tl.tensor,
    eps: float,
    query_stride: int,
    query_head_stride: int,
    key_stride: int,
    tokens: int,
    query_tiles: int,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    REST: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    QUERY_ROWS: tl.constexpr,
    KEY_ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    tile = tl.program_id(0).to(tl.int64)
    if tile < query_tiles:
        row = tile * QUERY_ROWS + tl.arange(0, QUERY_ROWS)[:, None]
        owner = row // HEADS
        query = queries + owner * query_stride + row % HEADS * query_head_stride + LATENT
        _transform_head(query, query, owner, owner < tokens, positions, table, None, eps, REST, HALF, INTERLEAVED)
    else:
        token = (tile - query_tiles) * KEY_ROWS + tl.arange(0, KEY_ROWS)[:, None]
        slot = tl.load(slots + token, token < tokens, other=-1).to(tl.int64)
        key, place = keys + token * key_stride, cached + slot * (LATENT + REST)
        _transform_head(key, place, token, slot >= 0, None, None, norm, eps, LATENT, LATENT // 2, INTERLEAVED=False)
        _transform_head(
            key + LATENT, place + LATENT, token, slot >= 0, positions, table, None, eps, REST, HALF, INTERLEAVED
        )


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
    INTERLEAVED: tl.constexpr,
    BARE_NORM: tl.constexpr = False,
) -> None:
    """Copies heads, with a norm and RoPE if given. RoPE turns HALF pairs of elements, and leaves the rest.

    BARE_NORM asks for a norm that has no weight.
    """
    pair, later = (
        tl.arange(0, tile_side(HALF))[None, :],
        2 * HALF + tl.arange(0, tile_side(HEAD_SIZE - 2 * HALF))[None, :],
    )
    column = 2 * pair if INTERLEAVED else pair
    PARTNER: tl.constexpr = 1 if INTERLEAVED else HALF
    in_half, in_rest = wanted & (pair < HALF), wanted & (later < HEAD_SIZE)
    first = tl.load(source + column, in_half, other=0.0).to(tl.float32)
    second = tl.load(source + PARTNER + column, in_half, other=0.0).to(tl.float32)
    if HEAD_SIZE > 2 * HALF:
        rest = tl.load(source + later, in_rest, other=0.0).to(tl.float32)

    if norm is not None or BARE_NORM:
        squares = tl.sum(first * first + second * second, 1)
        if HEAD_SIZE > 2 * HALF:
            squares += tl.sum(rest * rest, 1)
        scale = tl.rsqrt(squares / HEAD_SIZE + eps)[:, None]
        first = _weigh(first * scale, norm, column, pair < HALF)
        second = _weigh(second * scale, norm, PARTNER + column, pair < HALF)
        if HEAD_SIZE > 2 * HALF:
            rest = _weigh(rest * scale, norm, later, later < HEAD_SIZE)
    if table is not None:
        angles = table + tl.load(positions + token, wanted, other=0).to(tl.int64) * (2 * HALF) + pair
        cos, sin = tl.load(angles, in_half, other=0.0), tl.load(angles + HALF, in_half, other=0.0)
        first, second = first * cos - second * sin, second * cos + first * sin

    tl.store(target + column, first, in_half)
    tl.store(target + PARTNER + column, second, in_half)
    if HEAD_SIZE > 2 * HALF:
        tl.store(target + later, rest, in_rest)


@inline
def _weigh(x: tl.tensor, norm: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if norm is not None:
        x *= tl.load(norm + column, inside, other=0.0)
    return x
