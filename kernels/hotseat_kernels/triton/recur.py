# mypy: disable-error-code="import-untyped"
"""The gated delta rule and Mamba-2, as a recurrent kernel and as a chunked one.

In both, a program keeps a tile of one head's state in registers while it walks a sequence. The tile has all the keys
and some of the values, and no other program touches it, so a sequence may store to its own source.

Each token decays the state S and adds an update u under its key. The chunked kernel takes up to 64 tokens at once.
With G the running sum of their log decays, token i sees exp(G[i]) * S, and exp(G[i] - G[j]) of the update of each
token j up to itself. In the delta rule an update depends on the earlier ones, which makes a triangular system.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface import Recurrence, StateSlots
from hotseat_kernels.triton.launch import (
    INTERPRETED,
    MIN_TILE_SIDE,
    await_inputs,
    ceil_div,
    inline,
    kernel,
    needs_small_tiles,
    next_power_of_2,
    sigmoid,
)

_MAX_RECURRENT_ROWS = 16
# The chunked kernel's programs are large, so few are launched, and each looks through a share of the sequences.
_MAX_LANES = 8


class Rows(NamedTuple):
    """The inputs of `Kernels.recur` that have a row for each token."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    steps: Tensor
    betas: Tensor | None


def recur(rows: Rows, rule: Recurrence, matrices: Tensor, slots: StateSlots, chunked: bool) -> Tensor:
    """`matrices` is [slots, heads, value_size, key_size]. Unless `chunked`, prompts too take the recurrent kernel."""
    (heads, value_size, key_size), count = matrices.shape[1:], len(slots.sources)
    out = rows.values.new_empty(rows.values.shape)
    chunked = chunked and slots.max_query_len > _MAX_RECURRENT_ROWS
    tile_values = max(next_power_of_2(value_size), MIN_TILE_SIDE) if INTERPRETED else 32
    strides = [stride for x in rows[:3] for stride in x.stride()[:2]]
    strides += [rows.steps.stride(0), 0 if rows.betas is None else rows.betas.stride(0)]

    def launch(lanes: int, chunk: int, lengths: tuple[int, int], warps: int) -> None:
        _recur[heads * ceil_div(value_size, tile_values), lanes](
            out, *rows, rule.rates, rule.step_bias, rule.skip, matrices,
            slots.query_starts, slots.sources, slots.targets,
            *strides, *map(float, rule.step_range), heads // rows.keys.shape[1], count, *lengths,
            HEADS=heads,
            KEY_SIZE=key_size,
            VALUE_SIZE=value_size,
            CHUNK=chunk,
            EXACT=out.dtype == torch.float32,
            TILE_KEYS=max(next_power_of_2(key_size), MIN_TILE_SIDE),
            TILE_VALUES=tile_values,
            num_warps=warps,
            num_stages=1,
        )  # fmt: skip

    if chunked:
        chunk = MIN_TILE_SIDE if needs_small_tiles(out.dtype) else 64
        launch(min(count, _MAX_LANES), chunk, (_MAX_RECURRENT_ROWS + 1, len(out)), warps=8)
    launch(count, 1, (1, _MAX_RECURRENT_ROWS if chunked else len(out)), warps=4)
    return out


@kernel("query_starts", "sources", "targets", "sharing", "num_sequences", "min_length", "max_length")
def _recur(
    out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    steps: tl.tensor,
    betas: tl.tensor,
    rates: tl.tensor,
    step_bias: tl.tensor,
    skip: tl.tensor,
    matrices: tl.tensor,
    query_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    query_stride: int,
    query_head_stride: int,
    key_stride: int,
    key_head_stride: int,
    value_stride: int,
    value_head_stride: int,
    step_stride: int,
    beta_stride: int,
    min_step: float,
    max_step: float,
    sharing: int,
    num_sequences: int,
    min_length: int,
    max_length: int,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    EXACT: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_VALUES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Takes the sequences whose lengths are in the given range. With a CHUNK of 1 it is the recurrent kernel."""
    await_inputs(PDL)
    TILES: tl.constexpr = (VALUE_SIZE + TILE_VALUES - 1) // TILE_VALUES
    head = (tl.program_id(0) // TILES).to(tl.int64)
    key_index = tl.arange(0, TILE_KEYS)[None, :]
    value_index = tl.program_id(0) % TILES * TILE_VALUES + tl.arange(0, TILE_VALUES)
    in_state = (value_index[:, None] < VALUE_SIZE) & (key_index < KEY_SIZE)
    within_slot = value_index[:, None] * KEY_SIZE + key_index
    rate, bias, offset = tl.load(rates + head), tl.load(step_bias + head), tl.arange(0, CHUNK)

    for sequence in range(tl.program_id(1), num_sequences, tl.num_programs(1)):
        first, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
        if (end - first >= min_length) & (end - first <= max_length):
            source = tl.load(sources + sequence).to(tl.int64)
            source_at = matrices + (source * HEADS + head) * (VALUE_SIZE * KEY_SIZE)
            state = tl.load(source_at + within_slot, in_state & (source >= 0), other=0.0)
            while first < end:
                row, length = (first + offset).to(tl.int64), 1
                if CHUNK > 1:
                    # A chunk ends at the first row whose state is stored.
                    is_kept = tl.load(targets + row, row < end, other=-1) >= 0
                    length = tl.minimum(tl.min(tl.where(is_kept, offset + 1, CHUNK), 0), end - first)
                exists, token = offset < length, row[:, None]
                in_keys = exists[:, None] & (key_index < KEY_SIZE)
                in_values = exists[:, None] & (value_index[None, :] < VALUE_SIZE)
                query_at = queries + token * query_stride + head // sharing * query_head_stride
                key_at = keys + token * key_stride + head // sharing * key_head_stride
                value_at = values + token * value_stride + head * value_head_stride
                query = tl.load(query_at + key_index, in_keys, other=0.0)
                key = tl.load(key_at + key_index, in_keys, other=0.0)
                value = tl.load(value_at + value_index[None, :], in_values, other=0.0).to(tl.float32)
                step = _softplus(tl.load(steps + row * step_stride + head, exists, other=0.0).to(tl.float32) + bias)
                step = tl.where(step < min_step, min_step, tl.where(step > max_step, max_step, step))
                # Rows past the chunk's end have no key and no step, so they leave the state as it is.
                step, beta = tl.where(exists, step, 0.0), None
                if betas is not None:
                    beta = sigmoid(tl.load(betas + row * beta_stride + head, exists, other=0.0).to(tl.float32))
                target = tl.load(targets + first + length - 1).to(tl.int64)

                if CHUNK > 1:
                    result, state = _take_chunk(state, query, key, value, step, rate, beta, EXACT)
                else:
                    result, state = _take_token(state, query, key, value, step, rate, beta)
                if betas is not None:
                    result *= KEY_SIZE**-0.5
                if skip is not None:
                    result += tl.load(skip + head) * value
                tl.store(out + (token * HEADS + head) * VALUE_SIZE + value_index[None, :], result, in_values)
                if target >= 0:
                    target_at = matrices + (target * HEADS + head) * (VALUE_SIZE * KEY_SIZE)
                    tl.store(target_at + within_slot, state, in_state)
                first += length


@inline
def _take_token(
    state: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    step: tl.tensor,
    rate: tl.tensor,
    beta: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """`_take_chunk` for one row, with no matmul."""
    query, key, update = query.to(tl.float32), key.to(tl.float32), tl.trans(value)
    state *= tl.exp(step * rate)[:, None]
    if beta is None:
        update *= step[:, None]
    else:
        query, key = query * _inverse_length(query), key * _inverse_length(key)
        update = (update - tl.sum(state * key, 1)[:, None]) * beta[:, None]
    state += update * key
    return tl.sum(state * query, 1)[None, :], state


@inline
def _take_chunk(
    state: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    step: tl.tensor,
    rate: tl.tensor,
    beta: tl.tensor,
    EXACT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The rows' outputs, and the state after them. With no `beta` the rule is Mamba-2."""
    later, earlier = tl.arange(0, key.shape[0])[:, None], tl.arange(0, key.shape[0])[None, :]
    # The floor still erases a state, and keeps the sums small enough for their differences to be accurate.
    log_decay = tl.where(step * rate < -20.0, -20.0, step * rate)
    running = tl.cumsum(log_decay, 0)
    between = tl.exp(tl.where(later >= earlier, running[:, None] - running[None, :], float("-inf")))
    from_start, whole = tl.exp(running)[:, None], tl.min(running, 0)

    # Queries and keys are multiplied as they are, which is exact. Their lengths scale the smaller matrices instead.
    if beta is None:
        update = value * step[:, None]
    else:
        key_scale = _inverse_length(key)
        strength = beta[:, None] * key_scale
        system = _dot(key, tl.trans(key), EXACT) * between * strength * tl.trans(key_scale)
        error = value * beta[:, None] - _dot(key.to(tl.float32), tl.trans(state), EXACT) * from_start * strength
        update = _dot(_invert(system, later, earlier, EXACT), error, EXACT) * key_scale
    result = _dot(query.to(tl.float32), tl.trans(state), EXACT) * from_start
    result += _dot(_dot(query, tl.trans(key), EXACT) * between, update, EXACT)
    if beta is not None:
        result *= _inverse_length(query)
    added = _dot(tl.trans(update * tl.exp(whole - running)[:, None]), key.to(tl.float32), EXACT)
    return result, state * tl.exp(whole) + added


@inline
def _invert(system: tl.tensor, row: tl.tensor, column: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus the part of `system` that is below the diagonal.

    It joins the inverses of diagonal blocks in pairs, doubling their size each time. A power series would take as
    many matmuls, but its terms grow huge when keys are alike, and then they do not cancel in floating point.
    """
    system, distance = tl.where(row > column, system, 0.0), row ^ column
    inverse = tl.where(distance == 0, 1.0, tl.where(distance == 1, -system, 0.0))
    size = 2
    while size < system.shape[0]:
        link = tl.where((distance >= size) & (distance < 2 * size), system, 0.0)
        inverse -= _dot(_dot(inverse, link, EXACT), inverse, EXACT)
        size *= 2
    return inverse


@inline
def _dot(left: tl.tensor, right: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """In a 16-bit model, float32 operands go to the tensor cores as TF32, since a state may overflow float16."""
    return tl.dot(left, right, input_precision="ieee" if EXACT else "tf32")


@inline
def _inverse_length(rows: tl.tensor) -> tl.tensor:
    rows = rows.to(tl.float32)
    return tl.rsqrt(tl.sum(rows * rows, 1) + 1e-6)[:, None]


@inline
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # Adding a tiny number to 1 would lose most of its digits, so there the logarithm's series is used.
    logarithm = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.maximum(x, 0.0) + logarithm
