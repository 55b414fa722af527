# mypy: disable-error-code="import-untyped"
"""Causal attention over the paged cache, for any mix of prefill and decode in one launch.

For one KV head, a sequence's queries form a matrix with a row for each token and each query head in the group. A
program takes one tile of those rows, so the group shares every read of the cache and may have any size. It walks the
context a tile of keys at a time, rescaling a running softmax, so no score ever reaches memory.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from hotseat_kernels import BLOCK_SIZE
from hotseat_kernels.interface import KVCache, Sequences
from hotseat_kernels.triton.launch import INTERPRETED, kernel, padded

_SMALLEST_SIDE = 16
"""Of a tile that tensor cores multiply."""


class _Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def _tiling(most_rows: int, tile_columns: int, dtype: torch.dtype) -> _Tiling:
    """Tiles that fit in registers and in the 99 KB of shared memory that an L4 or an RTX 4090 allows.

    A model meets at most two of them, so warming up with one short and one long step compiles all it needs.
    """
    wide = tile_columns > 128
    # The interpreter takes the 16-bit tiles: they are the ones worth testing, and make fewer programs.
    if dtype == torch.float32 and not INTERPRETED:
        # Exact float32 products bypass the tensor cores and keep their operands in registers.
        return _Tiling(rows=_SMALLEST_SIDE, keys=16 if wide else 32, warps=4, stages=1)
    # Block numbers and the keys they lead to divide the stages between them: it takes five to load one tile of keys
    # while the previous one is multiplied.
    if most_rows <= _SMALLEST_SIDE:
        return _Tiling(rows=_SMALLEST_SIDE, keys=32 if wide else 64, warps=4, stages=5)
    if wide:
        return _Tiling(rows=64, keys=32, warps=8, stages=3)
    return _Tiling(rows=128, keys=32 if tile_columns > 64 else 64, warps=8, stages=5)


def attention(queries: Tensor, cache: KVCache, sequences: Sequences, scale: float) -> Tensor:
    tokens, heads, head_size = queries.shape
    kv_heads = cache.keys.shape[2]
    group = heads // kv_heads
    num_sequences = sequences.context_lens.shape[0]
    tile_columns = max(padded(head_size), _SMALLEST_SIDE)
    tiling = _tiling(sequences.max_query_len * group, tile_columns, queries.dtype)
    out = queries.new_empty(queries.shape)
    # Lengths stay on the device, so the grid allows each sequence one partial tile beyond the full ones.
    _attention[tokens * group // tiling.rows + num_sequences, kv_heads](
        out,
        queries,
        cache.keys,
        cache.values,
        sequences.query_starts,
        sequences.context_lens,
        sequences.block_tables,
        queries.stride(0),
        queries.stride(1),
        sequences.block_tables.stride(0),
        num_sequences,
        scale * math.log2(math.e),  # The hardware's exponential is base 2.
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_SIZE=head_size,
        BLOCK_SIZE=BLOCK_SIZE,
        TILE_ROWS=tiling.rows,
        TILE_KEYS=tiling.keys,
        TILE_COLUMNS=tile_columns,
        TILE_SEQUENCES=256,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        enable_fp_fusion=True,
    )
    return out


@kernel("query_starts", "context_lens", "block_tables", "table_stride", "num_sequences")
def _attention(
    out: tl.tensor,
    queries: tl.tensor,
    cached_keys: tl.tensor,
    cached_values: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    block_tables: tl.tensor,
    token_stride: int,
    head_stride: int,
    table_stride: int,
    num_sequences: int,
    scale_base2: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_SEQUENCES: tl.constexpr,
) -> None:
    tile, kv_head = tl.program_id(0), tl.program_id(1)

    # Sequence i's tiles begin at query_starts[i] * GROUP // TILE_ROWS + i. Ours is the last to begin by `tile`.
    sequence = -1
    for searched in range(0, num_sequences, TILE_SEQUENCES):
        candidate = searched + tl.arange(0, TILE_SEQUENCES)
        exists = candidate < num_sequences
        begins = tl.load(query_starts + candidate, exists, other=0) * GROUP // TILE_ROWS + candidate
        sequence += tl.sum((exists & (begins <= tile)).to(tl.int32), 0)
    query_start = tl.load(query_starts + sequence)
    query_len = tl.load(query_starts + sequence + 1) - query_start
    first_row = (tile - (query_start * GROUP // TILE_ROWS + sequence)) * TILE_ROWS
    if first_row >= query_len * GROUP:
        return

    row = first_row + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.arange(0, TILE_COLUMNS)[None, :]
    in_head = column < HEAD_SIZE
    inside = (row < query_len * GROUP) & in_head
    token = (query_start + row // GROUP).to(tl.int64)
    head = (kv_head * GROUP + row % GROUP).to(tl.int64)
    query = tl.load(queries + token * token_stride + head * head_stride + column, inside, other=0.0)

    context_len = tl.load(context_lens + sequence)
    earlier_tokens = context_len - query_len
    query_position = earlier_tokens + row // GROUP
    visible_keys = tl.minimum(earlier_tokens + (first_row + TILE_ROWS - 1) // GROUP + 1, context_len)
    block_table = block_tables + tl.cast(sequence, tl.int64) * table_stride

    # Every row sees key 0, so `highest` is finite from the first round on.
    highest = tl.full([TILE_ROWS], float("-inf"), tl.float32)
    total = tl.full([TILE_ROWS], 0.0, tl.float32)
    weighted = tl.full([TILE_ROWS, TILE_COLUMNS], 0.0, tl.float32)
    for first_key in range(0, visible_keys, TILE_KEYS):
        position = first_key + tl.arange(0, TILE_KEYS)
        written = position < visible_keys
        block = tl.load(block_table + position // BLOCK_SIZE, written, other=0).to(tl.int64)
        slot = block * BLOCK_SIZE + position % BLOCK_SIZE
        offset = (slot[:, None] * KV_HEADS + kv_head) * HEAD_SIZE + column
        # Masking the scores is not enough: an unwritten value may be NaN, which a weight of zero does not remove.
        readable = written[:, None] & in_head
        key = tl.load(cached_keys + offset, readable, other=0.0).to(query.dtype)
        value = tl.load(cached_values + offset, readable, other=0.0).to(query.dtype)

        # "ieee" keeps float32 from being cut to TF32; 16-bit operands use the tensor cores regardless.
        score = tl.dot(query, tl.trans(key), input_precision="ieee") * scale_base2
        score = tl.where(position[None, :] <= query_position, score, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(score, 1))
        weight = tl.exp2(score - new_highest[:, None])
        fade = tl.exp2(highest - new_highest)
        total = total * fade + tl.sum(weight, 1)
        weighted = tl.dot(weight.to(query.dtype), value, weighted * fade[:, None], input_precision="ieee")
        highest = new_highest

    tl.store(out + (token * (KV_HEADS * GROUP) + head) * HEAD_SIZE + column, weighted / total[:, None], inside)
