# mypy: disable-error-code="import-untyped"
"""The residual sum and its norm, in one pass over each row, and the norm of groups within a row."""

import triton.language as tl
from torch import Tensor

from hotseat_kernels.triton.launch import await_inputs, ceil_div, kernel, next_power_of_2, rows_per_program


def add_norm(
    residual: Tensor, x: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, centre: bool
) -> Tensor:
    tokens, width = residual.shape
    out = residual.new_empty(tokens, width)
    tile_columns = next_power_of_2(width)
    tile_rows = rows_per_program(tokens, tile_columns)
    _add_norm[(ceil_div(tokens, tile_rows),)](
        out,
        residual,
        x,
        weight,
        bias,
        residual.stride(0),
        0 if x is None else x.stride(0),
        tokens,
        eps,
        CENTRE=centre,
        WIDTH=width,
        TILE_ROWS=tile_rows,
        TILE_COLUMNS=tile_columns,
        num_warps=_warps(tile_columns),
    )
    return out


def group_norm(x: Tensor, weight: Tensor, group: int, eps: float) -> Tensor:
    tokens, groups = len(x), x.shape[1] // group
    out = x.new_empty(x.shape)
    tile_columns = next_power_of_2(group)
    tile_rows = rows_per_program(tokens * groups, tile_columns)
    _group_norm[(ceil_div(tokens * groups, tile_rows),)](
        out, x, weight, x.stride(0), tokens, eps,
        GROUPS=groups,
        GROUP=group,
        TILE_ROWS=tile_rows,
        TILE_COLUMNS=tile_columns,
        num_warps=_warps(tile_columns),
    )  # fmt: skip
    return out


def _warps(tile_columns: int) -> int:
    """A whole row stays in registers, so a wide one needs more threads."""
    return min(max(tile_columns // 512, 4), 16)


@kernel("tokens")
def _add_norm(
    out: tl.tensor,
    residual: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual_stride: int,
    x_stride: int,
    tokens: int,
    eps: float,
    CENTRE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.arange(0, TILE_COLUMNS)[None, :]
    in_width = column < WIDTH
    inside = (row < tokens) & in_width
    factor = tl.load(weight + column, in_width, other=0.0)
    await_inputs(PDL)

    residual_at = residual + row * residual_stride + column
    total = tl.load(residual_at, inside, other=0.0)
    if x is not None:
        # The sum is rounded before the norm, so that the result is the norm of what was stored.
        addend = tl.load(x + row * x_stride + column, inside, other=0.0)
        total = (total.to(tl.float32) + addend.to(tl.float32)).to(total.dtype)
        tl.store(residual_at, total, inside)

    result = total.to(tl.float32)
    if CENTRE:
        result = tl.where(in_width, result - tl.sum(result, 1)[:, None] / WIDTH, 0.0)
    result = result * tl.rsqrt(tl.sum(result * result, 1)[:, None] / WIDTH + eps) * factor
    if bias is not None:
        result += tl.load(bias + column, in_width, other=0.0)
    tl.store(out + row * WIDTH + column, result, inside)


@kernel("tokens")
def _group_norm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    x_stride: int,
    tokens: int,
    eps: float,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    # A row of the tile is one group of one token.
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    within = tl.arange(0, TILE_COLUMNS)[None, :]
    token, column = row // GROUPS, row % GROUPS * GROUP + within
    inside = (token < tokens) & (within < GROUP)
    value = tl.load(x + token * x_stride + column, inside, other=0.0).to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value, 1)[:, None] / GROUP + eps)
    tl.store(out + row * GROUP + within, value * tl.load(weight + column, inside, other=0.0), inside)
