# mypy: disable-error-code="import-untyped"
"""A mixture of experts in six launches, however many experts there are. The host never learns which were chosen."""

import dataclasses
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface import Experts, Matrix, Mixture
from hotseat_kernels.triton.activate import activate
from hotseat_kernels.triton.groups import find_groups
from hotseat_kernels.triton.launch import await_inputs, ceil_div, kernel, next_power_of_2, rows_per_program
from hotseat_kernels.triton.matmul import matmul


def stack(matrices: Sequence[Matrix]) -> Experts:
    """Stacks the experts into one matrix, whose tensors have a first dimension for the expert."""
    first = matrices[0]
    names = [field.name for field in dataclasses.fields(first) if isinstance(getattr(first, field.name), Tensor)]
    stacked = {name: torch.stack([getattr(each, name) for each in matrices]) for name in names}
    return Experts((dataclasses.replace(first, **stacked),))  # type: ignore[arg-type]


def mix_experts(x: Tensor, scores: Tensor, mixture: Mixture, counters: Tensor) -> Tensor:
    (tokens, width), count, top_k = x.shape, scores.shape[1], mixture.top_k
    out = x.new_empty(tokens, width)
    if not tokens:
        return out
    choices = torch.empty(tokens, top_k, dtype=torch.int32, device=x.device)
    weights = torch.empty_like(choices, dtype=torch.float32)
    tile_rows = rows_per_program(tokens, 4 * next_power_of_2(count))
    _route[(ceil_div(tokens, tile_rows),)](
        choices,
        weights,
        scores,
        scores.stride(0),
        tokens,
        EXPERTS=count,
        TOP_K=top_k,
        RENORMALIZE=mixture.renormalize,
        TILE_ROWS=tile_rows,
        TILE_EXPERTS=next_power_of_2(count),
        TILE_TOP_K=next_power_of_2(top_k),
    )
    groups, (up,), (down,) = find_groups(choices, count), mixture.up.matrices, mixture.down.matrices
    hidden = activate(matmul(x, up, None, x.dtype, counters, groups), mixture.activation, gated=True)
    results = matmul(hidden, down, None, x.dtype, counters, groups)
    tile_columns = min(next_power_of_2(width), 1024)
    tile_rows = rows_per_program(tokens, tile_columns)
    _combine[ceil_div(tokens, tile_rows), ceil_div(width, tile_columns)](
        out, results, weights, tokens, TOP_K=top_k, WIDTH=width, TILE_ROWS=tile_rows, TILE_COLUMNS=tile_columns
    )
    return out


@kernel("tokens")
def _route(
    choices: tl.tensor,
    weights: tl.tensor,
    scores: tl.tensor,
    stride: int,
    tokens: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    TILE_TOP_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    expert, place = tl.arange(0, TILE_EXPERTS)[None, :], tl.arange(0, TILE_TOP_K)[None, :]
    score = tl.load(scores + row * stride + expert, (row < tokens) & (expert < EXPERTS), other=0.0).to(tl.float32)
    # Scores are made finite, so that even a row of NaN is routed to distinct experts that exist.
    score = tl.where(expert < EXPERTS, tl.where(tl.abs(score) < 1e30, score, -1e30), float("-inf"))
    peak = tl.max(score, 1)[:, None]
    total = tl.sum(tl.exp(score - peak), 1)[:, None]
    choice = tl.full([TILE_ROWS, TILE_TOP_K], 0, tl.int32)
    weight = tl.full([TILE_ROWS, TILE_TOP_K], 0.0, tl.float32)
    for k in tl.static_range(TOP_K):
        best = tl.max(score, 1)[:, None]
        which = tl.min(tl.where(score == best, expert, EXPERTS), 1)[:, None]
        choice, weight = tl.where(place == k, which, choice), tl.where(place == k, tl.exp(best - peak), weight)
        score = tl.where(expert == which, float("-inf"), score)
    if RENORMALIZE:
        total = tl.sum(weight, 1)[:, None]
    inside = (row < tokens) & (place < TOP_K)
    tl.store(choices + row * TOP_K + place, choice, inside)
    tl.store(weights + row * TOP_K + place, weight / total, inside)


@kernel("tokens")
def _combine(
    out: tl.tensor,
    results: tl.tensor,
    weights: tl.tensor,
    tokens: int,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    inside = (row < tokens) & (column < WIDTH)
    total = tl.full([TILE_ROWS, TILE_COLUMNS], 0.0, tl.float32)
    for k in tl.static_range(TOP_K):
        item = row * TOP_K + k
        result = tl.load(results + item * WIDTH + column, inside, other=0.0).to(tl.float32)
        total += result * tl.load(weights + item, row < tokens, other=0.0)
    tl.store(out + row * WIDTH + column, total, inside)
