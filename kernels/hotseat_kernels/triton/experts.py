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
from hotseat_kernels.triton.launch import (
    await_inputs,
    ceil_div,
    elementwise_grid,
    elementwise_tile,
    inline,
    kernel,
    next_power_of_2,
    rows_per_program,
    sigmoid,
)
from hotseat_kernels.triton.matmul import matmul


def stack(matrices: Sequence[Matrix]) -> Experts:
    """Stacks the experts into one matrix, whose tensors have a first dimension for the expert."""
    first = matrices[0]
    stacked = {name: torch.stack([getattr(each, name) for each in matrices]) for name in _tensors(first)}
    return Experts((dataclasses.replace(first, **stacked),))  # type: ignore[arg-type]


def unstack(experts: Experts) -> Experts:
    """Undoes `stack`, with views."""
    (stacked,) = experts.matrices
    tensors = _tensors(stacked)
    parts = (dict(zip(tensors, own, strict=True)) for own in zip(*tensors.values(), strict=True))
    return Experts(tuple(dataclasses.replace(stacked, **own) for own in parts))


def _tensors(matrix: Matrix) -> dict[str, Tensor]:
    fields = {field.name: getattr(matrix, field.name) for field in dataclasses.fields(matrix)}
    return {name: value for name, value in fields.items() if isinstance(value, Tensor)}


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
        mixture.choice_bias,
        mixture.scales,
        scores.stride(0),
        tokens,
        EXPERTS=count,
        TOP_K=top_k,
        RENORMALIZE=mixture.renormalize,
        SIGMOID=mixture.sigmoid,
        GROUPS=mixture.groups,
        TOP_GROUPS=mixture.top_groups,
        TILE_ROWS=tile_rows,
        TILE_EXPERTS=next_power_of_2(count),
        TILE_TOP_K=next_power_of_2(top_k),
    )
    groups, (up,), (down,) = find_groups(choices, count), mixture.up.matrices, mixture.down.matrices
    before, after = (weights, None) if mixture.weights_inputs else (None, weights)
    hidden = matmul(x, up, mixture.up_bias, x.dtype, counters, groups, before)
    hidden = activate(hidden, mixture.activation, mixture.gated, mixture.limit)
    results = matmul(hidden, down, mixture.down_bias, x.dtype, counters, groups)
    grid, tiling = elementwise_grid(out)
    _combine[grid](out, results, after, tokens, TOP_K=top_k, **tiling)
    return out


def linear_by_head(x: Tensor, weights: Experts) -> Tensor:
    """One batched cuBLAS call, which reads and writes the heads where they lie."""
    (stacked,), (tokens, heads, size) = weights.matrices, x.shape
    outputs, inputs = stacked.out_features, stacked.in_features
    out = x.new_empty(tokens, heads, outputs + size - inputs)
    torch.bmm(x[..., :inputs].transpose(0, 1), stacked.data.mT, out=out[..., :outputs].transpose(0, 1))
    if size > inputs:
        out[..., outputs:] = x[..., inputs:]
    return out


@kernel("tokens")
def _route(
    choices: tl.tensor,
    weights: tl.tensor,
    scores: tl.tensor,
    choice_bias: tl.tensor,
    scales: tl.tensor,
    stride: int,
    tokens: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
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
    rating = score
    if SIGMOID:
        each_weight, total = sigmoid(score), 1.0
        if choice_bias is not None or GROUPS > 1:
            rating = tl.where(expert < EXPERTS, each_weight, float("-inf"))
        if choice_bias is not None:
            rating += tl.load(choice_bias + expert, expert < EXPERTS, other=0.0)
        if GROUPS > 1:
            rating = _keep_best_groups(rating, expert, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)
    else:
        peak = tl.max(score, 1)[:, None]
        total = tl.sum(tl.exp(score - peak), 1)[:, None]
    choice = tl.full([TILE_ROWS, TILE_TOP_K], 0, tl.int32)
    weight = tl.full([TILE_ROWS, TILE_TOP_K], 0.0, tl.float32)
    for k in tl.static_range(TOP_K):
        best, which = _first_max(rating, expert, EXPERTS)
        choice = tl.where(place == k, which, choice)
        found = tl.sum(tl.where(expert == which, each_weight, 0.0), 1)[:, None] if SIGMOID else tl.exp(best - peak)
        weight = tl.where(place == k, found, weight)
        rating = tl.where(expert == which, float("-inf"), rating)
    if RENORMALIZE:
        total = tl.sum(weight, 1)[:, None]
        if SIGMOID:
            # Every sigmoid of a row may round to zero.
            total += 1e-20
    inside = (row < tokens) & (place < TOP_K)
    tl.store(choices + row * TOP_K + place, choice, inside)
    if scales is not None:
        weight *= tl.load(scales + choice, inside, other=0.0)
    tl.store(weights + row * TOP_K + place, weight / total, inside)


@inline
def _first_max(rating: tl.tensor, index: tl.tensor, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each row's best rating, and the lowest index that has it. No index that has it may be above COUNT."""
    best = tl.max(rating, 1)[:, None]
    return best, tl.min(tl.where(rating == best, index, COUNT), 1)[:, None]


@inline
def _keep_best_groups(
    rating: tl.tensor, expert: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    """Rates the experts of all other groups below any real rating, but above an expert that is already chosen."""
    group = expert // SIZE
    group_rating = tl.full(rating.shape, float("-inf"), tl.float32)
    for number in range(GROUPS):
        own = tl.where(group == number, rating, float("-inf"))
        best, which = _first_max(own, expert, GROUPS * SIZE)
        second = tl.max(tl.where(expert == which, float("-inf"), own), 1)[:, None]
        group_rating = tl.where(group == number, best + second, group_rating)
    kept = tl.minimum(rating, -1e30)
    for _rank in range(TOP_GROUPS):
        is_best = group == _first_max(group_rating, group, GROUPS)[1]
        kept, group_rating = tl.where(is_best, rating, kept), tl.where(is_best, float("-inf"), group_rating)
    return kept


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
    row, column, inside = elementwise_tile(tokens, WIDTH, TILE_ROWS, TILE_COLUMNS)
    total = tl.full([TILE_ROWS, TILE_COLUMNS], 0.0, tl.float32)
    for k in tl.static_range(TOP_K):
        item = row * TOP_K + k
        result = tl.load(results + item * WIDTH + column, inside, other=0.0).to(tl.float32)
        total += result if weights is None else result * tl.load(weights + item, row < tokens, other=0.0)
    tl.store(out + row * WIDTH + column, total, inside)
