# mypy: disable-error-code="import-untyped"
"""A mixture of experts in six launches, however many experts there are. The host never learns which were chosen."""

import dataclasses
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface import Activation, Experts, Matrix
from hotseat_kernels.triton.activate import activate
from hotseat_kernels.triton.groups import find_groups
from hotseat_kernels.triton.launch import await_inputs, ceil_div, kernel, padded, rows_per_program
from hotseat_kernels.triton.matmul import matmul


def stack(matrices: Sequence[Matrix]) -> Experts:
    """As one matrix, whose tensors have a first dimension for the expert."""
    first = matrices[0]
    names = [field.name for field in dataclasses.fields(first) if isinstance(getattr(first, field.name), Tensor)]
    stacked = {name: torch.stack([getattr(each, name) for each in matrices]) for name in names}
    return Experts((dataclasses.replace(first, **stacked),))  # type: ignore[arg-type]


def mix_experts(
    x: Tensor,
    scores: Tensor,
    up: Experts,
    down: Experts,
    activation: Activation,
    chosen: int,
    rescale: bool,
    tickets: Tensor,
) -> Tensor:
    (tokens, width), count = x.shape, scores.shape[1]
    out = x.new_empty(tokens, width)
    if not tokens:
        return out
    choices = torch.empty(tokens, chosen, dtype=torch.int32, device=x.device)
    shares = torch.empty_like(choices, dtype=torch.float32)
    tile_rows = rows_per_program(tokens, 4 * padded(count))
    _choose[(ceil_div(tokens, tile_rows),)](
        *(choices, shares, scores, scores.stride(0), tokens),
        EXPERTS=count,
        CHOSEN=chosen,
        RESCALE=rescale,
        TILE_ROWS=tile_rows,
        TILE_EXPERTS=padded(count),
        TILE_CHOSEN=padded(chosen),
    )
    groups = find_groups(choices, count)
    hidden = activate(matmul(x, up.matrices[0], None, x.dtype, tickets, groups), activation, gated=True)
    results = matmul(hidden, down.matrices[0], None, x.dtype, tickets, groups)
    tile_columns = min(padded(width), 1024)
    tile_rows = rows_per_program(tokens, tile_columns)
    _combine[ceil_div(tokens, tile_rows), ceil_div(width, tile_columns)](
        out, results, shares, tokens, CHOSEN=chosen, WIDTH=width, TILE_ROWS=tile_rows, TILE_COLUMNS=tile_columns
    )
    return out


@kernel("tokens")
def _choose(
    choices: tl.tensor,
    shares: tl.tensor,
    scores: tl.tensor,
    stride: int,
    tokens: int,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    RESCALE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    TILE_CHOSEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    expert, place = tl.arange(0, TILE_EXPERTS)[None, :], tl.arange(0, TILE_CHOSEN)[None, :]
    score = tl.load(scores + row * stride + expert, (row < tokens) & (expert < EXPERTS), other=0.0).to(tl.float32)
    # Finite, so that even a row of NaN chooses different experts that exist.
    score = tl.where(expert < EXPERTS, tl.where(tl.abs(score) < 1e30, score, -1e30), float("-inf"))
    peak = tl.max(score, 1)[:, None]
    total = tl.sum(tl.exp(score - peak), 1)[:, None]
    choice = tl.full([TILE_ROWS, TILE_CHOSEN], 0, tl.int32)
    share = tl.full([TILE_ROWS, TILE_CHOSEN], 0.0, tl.float32)
    for turn in tl.static_range(CHOSEN):
        best = tl.max(score, 1)[:, None]
        which = tl.min(tl.where(score == best, expert, EXPERTS), 1)[:, None]
        choice, share = tl.where(place == turn, which, choice), tl.where(place == turn, tl.exp(best - peak), share)
        score = tl.where(expert == which, float("-inf"), score)
    if RESCALE:
        total = tl.sum(share, 1)[:, None]
    inside = (row < tokens) & (place < CHOSEN)
    tl.store(choices + row * CHOSEN + place, choice, inside)
    tl.store(shares + row * CHOSEN + place, share / total, inside)


@kernel("tokens")
def _combine(
    out: tl.tensor,
    results: tl.tensor,
    shares: tl.tensor,
    tokens: int,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    inside = (row < tokens) & (column < WIDTH)
    total = tl.full([TILE_ROWS, TILE_COLUMNS], 0.0, tl.float32)
    for turn in tl.static_range(CHOSEN):
        item = row * CHOSEN + turn
        result = tl.load(results + item * WIDTH + column, inside, other=0.0).to(tl.float32)
        total += result * tl.load(shares + item, row < tokens, other=0.0)
    tl.store(out + row * WIDTH + column, total, inside)
