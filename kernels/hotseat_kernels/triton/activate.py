# mypy: disable-error-code="import-untyped"
"""The feed-forward activation, with its gate."""

import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface import Activation
from hotseat_kernels.triton.launch import await_inputs, ceil_div, kernel, next_power_of_2, rows_per_program


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    tokens, columns = x.shape
    width = columns // 2 if gated else columns
    out = x.new_empty(tokens, width)
    # Rows are cut up so that even one token's work spreads over the GPU.
    tile_columns = min(next_power_of_2(width), 1024)
    tile_rows = rows_per_program(tokens, tile_columns)
    _activate[ceil_div(tokens, tile_rows), ceil_div(width, tile_columns)](
        out,
        x,
        x.stride(0),
        tokens,
        ACTIVATION=activation,
        GATED=gated,
        WIDTH=width,
        TILE_ROWS=tile_rows,
        TILE_COLUMNS=tile_columns,
    )
    return out


@kernel("tokens")
def _activate(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: int,
    tokens: int,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    inside = (row < tokens) & (column < WIDTH)
    x_at = x + row * x_stride + column
    value = tl.load(x_at, inside, other=0.0).to(tl.float32)

    # Each activation is its input times a factor between 0 and 1.
    if ACTIVATION == "gelu":
        factor = 0.5 + 0.5 * tl.erf(value * 0.7071067811865476)
    else:
        if ACTIVATION == "gelu_tanh":
            # (1 + tanh(u)) / 2 is sigmoid(2u). It is flat long before the bound, which keeps the cube finite.
            bounded = tl.minimum(tl.maximum(value, -20.0), 20.0)
            logit = 1.5957691216057308 * (bounded + 0.044715 * bounded * bounded * bounded)
        else:
            tl.static_assert(ACTIVATION == "silu", "unknown activation")
            logit = value
        # A sigmoid whose exponent is never positive, so it cannot overflow.
        decay = tl.exp(-tl.abs(logit))
        factor = tl.where(logit >= 0, 1.0, decay) / (1.0 + decay)

    result = value * factor
    if GATED:
        result *= tl.load(x_at + WIDTH, inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, result, inside)
