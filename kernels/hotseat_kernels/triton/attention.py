# mypy: disable-error-code="import-untyped"
"""Attention over the paged cache, for any mix of prefill and decode.

For one KV head, a sequence's queries form a matrix with a row for each token and each query head in the group. A
program takes one tile of those rows, so the group shares every read of the cache and may have any size. It walks the
context a tile of keys at a time, with an online softmax as in FlashAttention, so no score ever reaches memory.

The one kernel is launched with short tiles for the sequences that fit in one, and with tall tiles for the others. If
the short ones are too few to fill the GPU, several programs split each context (as in Flash-Decoding), and a second
kernel merges their parts by each part's log-sum-exp.

In a latent cache, a key is its value followed by a short rest. The two parts are multiplied apart, so that each is
a tile whose side is a power of two, and the value is loaded only once.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from hotseat_kernels import BLOCK_SIZE
from hotseat_kernels.interface import Attention, KVCache, Sequences
from hotseat_kernels.triton.groups import find_tile
from hotseat_kernels.triton.launch import (
    MIN_TILE_SIDE,
    await_inputs,
    current_gpu,
    inline,
    kernel,
    needs_small_tiles,
    next_power_of_2,
)

_MAX_SPLITS = 32
_LOG2_E = math.log2(math.e)  # The hardware's exponential is base 2.


class _AttentionTiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def _tiling(is_short: bool, tile_columns: int, dtype: torch.dtype) -> _AttentionTiling:
    """Tiles that fit in registers and in the GPU's shared memory, which is 99 KB on an L4 or an RTX 4090.

    Loading a key takes two dependent loads, the block number and then the key, which share the pipeline's stages. So
    it takes five stages to load one tile of keys while the previous one is multiplied.
    """
    wide, is_roomy = tile_columns > 128, current_gpu().shared_bytes >= 160 << 10
    if needs_small_tiles(dtype):
        return _AttentionTiling(rows=MIN_TILE_SIDE, keys=16 if wide else 32, warps=4, stages=1)
    if tile_columns > 256:
        rows = MIN_TILE_SIDE if is_short else 32
        return _AttentionTiling(rows=rows, keys=32 if is_roomy else 16, warps=4 if is_short else 8, stages=3)
    if is_short:
        return _AttentionTiling(rows=MIN_TILE_SIDE, keys=32 if wide else 64, warps=4, stages=5)
    if wide:
        return _AttentionTiling(rows=64, keys=32, warps=8, stages=3)
    return _AttentionTiling(rows=128, keys=32 if tile_columns > 64 and not is_roomy else 64, warps=8, stages=5)


def _splits(programs: int) -> int:
    return min(max(2 * current_gpu().num_sms // programs, 1), _MAX_SPLITS)


def attention(queries: Tensor, cache: KVCache, sequences: Sequences, kind: Attention) -> Tensor:
    (tokens, heads, head_size), count = queries.shape, sequences.context_lens.shape[0]
    kv_heads, value_size = cache.values.shape[2:]
    group, tile_columns = heads // kv_heads, max(next_power_of_2(value_size), MIN_TILE_SIDE)
    short_rows, max_rows = max(next_power_of_2(group), MIN_TILE_SIDE), sequences.max_query_len * group
    # One token's heads may be more than a tile can hold. Several programs then share them.
    short_tile_rows = min(short_rows, _tiling(False, tile_columns, queries.dtype).rows)
    short_tiles = short_rows // short_tile_rows
    out = queries.new_empty(tokens, heads, value_size)
    shape = {"KV_HEADS": kv_heads, "GROUP": group, "VALUE_SIZE": value_size, "TILE_COLUMNS": tile_columns}

    def launch(is_short: bool, splits: int, parts: Tensor | None, lse: Tensor | None) -> None:
        tiling = _tiling(is_short, tile_columns, queries.dtype)
        # Lengths stay on the device, so the grid allows each sequence one partial tile beyond the full ones.
        tiles = count if is_short else tokens * group // tiling.rows + count
        _attention[tiles * kv_heads, splits, short_tiles if is_short else 1](
            out, parts, lse, queries, cache.keys, cache.values, kind.sinks, kind.position_bias,
            sequences.query_starts, sequences.context_lens, sequences.block_starts, sequences.blocks,
            queries.stride(0), queries.stride(1), count,
            **shape,
            HEAD_SIZE=head_size,
            TILE_REST=max(next_power_of_2(head_size - value_size), MIN_TILE_SIDE),
            SCALE=kind.scale * (2 / kind.cap if kind.cap else 1) * _LOG2_E,
            CAP=kind.cap * _LOG2_E,
            REACH=0 if kind.position_bias is None else kind.position_bias.shape[1] // 2,
            BIAS_SCALE=1 / kind.scale,
            WINDOW=kind.window,
            CHUNKED=kind.chunked,
            CAUSAL=kind.causal,
            BLOCK_SIZE=BLOCK_SIZE,
            IS_SHORT=is_short,
            SHORT_ROWS=short_rows,
            TILE_ROWS=short_tile_rows if is_short else tiling.rows,
            TILE_KEYS=tiling.keys,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )  # fmt: skip

    if max_rows > short_rows:
        launch(False, 1, None, None)
    if (splits := _splits(count * kv_heads * short_tiles)) == 1:
        launch(True, 1, None, None)
        return out
    lse = torch.empty(count * kv_heads, short_rows, splits, dtype=torch.float32, device=out.device)
    parts = lse.new_empty(*lse.shape, tile_columns)
    launch(True, splits, parts, lse)
    _merge[count * kv_heads, min(max_rows, short_rows)](
        out, parts, lse, sequences.query_starts, splits,
        **shape,
        SHORT_ROWS=short_rows,
        TILE_SPLITS=_MAX_SPLITS,
        num_warps=8 if tile_columns > 256 else 4,
    )  # fmt: skip
    return out


@kernel("query_starts", "context_lens", "block_starts", "blocks", "num_sequences")
def _attention(
    out: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    bias: tl.tensor,
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    block_starts: tl.tensor,
    blocks: tl.tensor,
    token_stride: int,
    head_stride: int,
    num_sequences: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE_REST: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    REACH: tl.constexpr,
    BIAS_SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    CAUSAL: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    IS_SHORT: tl.constexpr,
    SHORT_ROWS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    kv_head = tl.program_id(0) % KV_HEADS
    if IS_SHORT:
        sequence, first_row = (
            tl.program_id(0) // KV_HEADS,
            tl.program_id(2) * TILE_ROWS if SHORT_ROWS > TILE_ROWS else 0,
        )
    else:
        # Tiles are taken backwards, so that the tiles with the most keys start first.
        tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
        sequence, first_row = find_tile(query_starts, num_sequences, tile, GROUP, TILE_ROWS)
    query_start = tl.load(query_starts + sequence)
    query_len = tl.load(query_starts + sequence + 1) - query_start
    context_len = tl.load(context_lens + sequence)
    table = blocks + tl.load(block_starts + sequence)
    if (first_row >= query_len * GROUP) | ((query_len * GROUP <= SHORT_ROWS) != IS_SHORT):
        return

    row = first_row + tl.arange(0, TILE_ROWS)
    column = tl.arange(0, TILE_COLUMNS)[None, :]
    inside = (row < query_len * GROUP)[:, None] & (column < VALUE_SIZE)
    token = (query_start + row // GROUP).to(tl.int64)[:, None]
    head = (kv_head * GROUP + row % GROUP).to(tl.int64)[:, None]
    query_at = queries + token * token_stride + head * head_stride
    query, query_rest = tl.load(query_at + column, inside, other=0.0), None
    if HEAD_SIZE > VALUE_SIZE:
        later = VALUE_SIZE + tl.arange(0, TILE_REST)[None, :]
        query_rest = tl.load(query_at + later, (row < query_len * GROUP)[:, None] & (later < HEAD_SIZE), other=0.0)

    # Each row sees the keys up to its `last`. Together, the tile's rows see those from `start` to `end`.
    earlier = context_len - query_len
    own, min_own = earlier + row // GROUP, earlier + first_row // GROUP
    if CAUSAL:
        last, min_last = own, min_own
        end = tl.minimum(earlier + (first_row + TILE_ROWS - 1) // GROUP + 1, context_len)
    elif WINDOW:
        last, min_last = tl.minimum(own + WINDOW, context_len) - 1, min_own
        end = tl.minimum(earlier + (first_row + TILE_ROWS - 1) // GROUP + WINDOW, context_len)
    else:
        last, min_last, end = context_len - 1 + 0 * row, context_len - 1, context_len
    start = tl.maximum(_behind_window(min_own, WINDOW, CHUNKED) + 1, 0) // TILE_KEYS * TILE_KEYS if WINDOW else 0
    if parts is not None:
        keys_each = tl.cdiv(tl.cdiv(end - start, TILE_KEYS), tl.num_programs(1)) * TILE_KEYS
        start += tl.program_id(1) * keys_each
        end = tl.minimum(end, start + keys_each)

    # The running maximum starts finite, since a row that sees none of a tile's keys would otherwise get NaN.
    row_max = tl.full([TILE_ROWS], -1e30, tl.float32)
    row_sum = tl.full([TILE_ROWS], 0.0, tl.float32)
    if sinks is not None:
        # A sink is a first key whose value is zero. If the context is split, only the first part has it.
        sink = tl.load(sinks + kv_head * GROUP + row % GROUP) * 1.4426950408889634
        row_max = tl.where(tl.program_id(1) == 0, tl.maximum(sink, row_max), row_max)
        row_sum += tl.where(tl.program_id(1) == 0, 1.0, 0.0)
    acc = tl.full([TILE_ROWS, TILE_COLUMNS], 0.0, tl.float32)
    keys += kv_head * HEAD_SIZE
    values += kv_head * HEAD_SIZE
    if bias is not None:
        bias += head * (2 * REACH + 1) + REACH
    if not IS_SHORT and not WINDOW:
        # Up to here every row sees every key, and nothing needs a mask.
        start = (min_last + 1) // TILE_KEYS * TILE_KEYS
        row_max, row_sum, acc = _online_softmax(
            row_max, row_sum, acc, query, query_rest, keys, values, bias, table, 0, start, own, None,
            KV_HEADS, HEAD_SIZE, VALUE_SIZE, SCALE, CAP, REACH, BIAS_SCALE, WINDOW, CHUNKED, BLOCK_SIZE, TILE_KEYS,
        )  # fmt: skip
    row_max, row_sum, acc = _online_softmax(
        row_max, row_sum, acc, query, query_rest, keys, values, bias, table, start, end, own, last,
        KV_HEADS, HEAD_SIZE, VALUE_SIZE, SCALE, CAP, REACH, BIAS_SCALE, WINDOW, CHUNKED, BLOCK_SIZE, TILE_KEYS,
    )  # fmt: skip

    row_sum = tl.maximum(row_sum, 1e-30)
    result = acc / row_sum[:, None]
    if parts is None:
        tl.store(out + (token * (KV_HEADS * GROUP) + head) * VALUE_SIZE + column, result, inside)
    else:
        part = (tl.program_id(0) * SHORT_ROWS + row) * tl.num_programs(1) + tl.program_id(1)
        tl.store(lse + part, row_max + tl.log2(row_sum), row < query_len * GROUP)
        tl.store(parts + part[:, None] * TILE_COLUMNS + column, result, inside)


@inline
def _behind_window(position: tl.tensor, WINDOW: tl.constexpr, CHUNKED: tl.constexpr) -> tl.tensor:
    """The latest key that is too early for a query at this position."""
    return position - position % WINDOW - 1 if CHUNKED else position - WINDOW


@inline
def _online_softmax(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    acc: tl.tensor,
    query: tl.tensor,
    query_rest: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    bias: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    own: tl.tensor,
    last: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    REACH: tl.constexpr,
    BIAS_SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes the keys from `start` to `end` into the online softmax. `own` has the rows' positions.

    With no `last`, no key is masked.
    """
    column = tl.arange(0, query.shape[1])[None, :]
    for first_key in range(start, end, TILE_KEYS):
        position = first_key + tl.arange(0, TILE_KEYS)
        if last is None:
            block = tl.load(table + position // BLOCK_SIZE)
            readable = column < VALUE_SIZE
        else:
            is_stored = position < end
            if WINDOW:
                # The blocks behind every row's window may have been freed.
                is_stored &= position > _behind_window(tl.min(own, 0), WINDOW, CHUNKED)
            block = tl.load(table + position // BLOCK_SIZE, is_stored, other=0)
            # Masking the scores is not enough: an unwritten value may be NaN, which a weight of zero does not remove.
            readable = is_stored[:, None] & (column < VALUE_SIZE)
        slot = block.to(tl.int64) * BLOCK_SIZE + tl.arange(0, TILE_KEYS) % BLOCK_SIZE
        offset = slot[:, None] * (KV_HEADS * HEAD_SIZE) + column
        key = tl.load(keys + offset, readable, other=0.0).to(query.dtype)

        # "ieee" keeps float32 from being cut to TF32; 16-bit operands use the tensor cores regardless.
        score = tl.dot(query, tl.trans(key), input_precision="ieee")
        if query_rest is not None:
            later = VALUE_SIZE + tl.arange(0, query_rest.shape[1])[None, :]
            in_rest = later < HEAD_SIZE if last is None else is_stored[:, None] & (later < HEAD_SIZE)
            key_rest = tl.load(keys + slot[:, None] * HEAD_SIZE + later, in_rest, other=0.0).to(query.dtype)
            score = tl.dot(query_rest, tl.trans(key_rest), score, input_precision="ieee")
        if bias is not None:
            distance = tl.minimum(tl.maximum(position[None, :] - own[:, None], -REACH), REACH)
            score += tl.load(bias + distance) * BIAS_SCALE
        if CAP > 0:
            # tanh(u) is 1 - 2 / (1 + exp(2u)).
            score = (CAP - 2 * CAP / (1 + tl.exp2(tl.minimum(score * SCALE, 64.0)))) / SCALE
        if last is not None:
            visible = position[None, :] <= last[:, None]
            if WINDOW:
                visible &= position[None, :] > _behind_window(own[:, None], WINDOW, CHUNKED)
            score = tl.where(visible, score, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(score, 1) * SCALE)
        weight = tl.exp2(score * SCALE - new_max[:, None])
        correction = tl.exp2(row_max - new_max)
        row_sum = row_sum * correction + tl.sum(weight, 1)
        value = tl.load(values + offset, readable, other=0.0).to(query.dtype) if query_rest is None else key
        acc = tl.dot(weight.to(query.dtype), value, acc * correction[:, None], input_precision="ieee")
        row_max = new_max
    return row_max, row_sum, acc


@kernel("query_starts", "splits")
def _merge(
    out: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    query_starts: tl.tensor,
    splits: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    SHORT_ROWS: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    sequence, kv_head, row = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS, tl.program_id(1)
    query_start = tl.load(query_starts + sequence)
    rows = (tl.load(query_starts + sequence + 1) - query_start) * GROUP
    if (row < rows) & (rows <= SHORT_ROWS):
        split, column = tl.arange(0, TILE_SPLITS), tl.arange(0, TILE_COLUMNS)
        part = (tl.program_id(0) * SHORT_ROWS + row) * splits + split
        inside = (split < splits)[:, None] & (column < VALUE_SIZE)
        results = tl.load(parts + part[:, None] * TILE_COLUMNS + column, inside, other=0.0)
        part_lse = tl.load(lse + part, split < splits, other=float("-inf"))
        weight = tl.exp2(part_lse - tl.max(part_lse, 0))
        merged = tl.sum(results * weight[:, None], 0) / tl.sum(weight, 0)
        head = ((query_start + row // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
        tl.store(out + head * VALUE_SIZE + column, merged, column < VALUE_SIZE)
