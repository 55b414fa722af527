# mypy: disable-error-code="import-untyped"
"""The element-wise kernels: activations, gates and scaled sums."""

import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface import Activation
from hotseat_kernels.triton.launch import await_inputs, elementwise_grid, elementwise_tile, inline, kernel, sigmoid


def activate(x: Tensor, activation: Activation, gated: bool, limit: float = 0.0) -> Tensor:
    tokens, columns = x.shape
    out = x.new_empty(tokens, columns // 2 if gated else columns)
    grid, tiling = elementwise_grid(out)
    _activate[grid](out, x, x.stride(0), tokens, ACTIVATION=activation, GATED=gated, LIMIT=limit, **tiling)
    return out


def gate(gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
    out = x.new_empty(x.shape)
    grid, tiling = elementwise_grid(out)
    _gate[grid](
        out, gate, x, gate.stride(0), x.stride(0), len(x), ACTIVATION=activation, BY_ROW=gate.shape[1] == 1, **tiling
    )
    return out


def combine(x: Tensor, x_scale: float, y: Tensor | None = None, y_scale: float = 1.0) -> Tensor:
    out = x.new_empty(x.shape)
    grid, tiling = elementwise_grid(out)
    y_stride = 0 if y is None else y.stride(0)
    _scaled_sum[grid](out, x, y, x.stride(0), y_stride, len(x), float(x_scale), float(y_scale), **tiling)
    return out


@inline
def _apply(value: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        value *= sigmoid(value)
    elif ACTIVATION == "gelu":
        value *= 0.5 + 0.5 * tl.erf(value * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u). It is flat long before the bound, which keeps the cube finite.
        bounded = tl.minimum(tl.maximum(value, -20.0), 20.0)
        value *= sigmoid(1.5957691216057308 * (bounded + 0.044715 * bounded * bounded * bounded))
    elif ACTIVATION == "relu2":
        value = tl.where(value < 0, 0.0, value * value)
    elif ACTIVATION == "sigmoid":
        value = sigmoid(value)
    else:
        tl.static_assert(ACTIVATION == "identity", "unknown activation")
    return value


@kernel("tokens")
def _activate(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: int,
    tokens: int,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row, column, inside = elementwise_tile(tokens, WIDTH, TILE_ROWS, TILE_COLUMNS)
    x_at = x + row * x_stride + column
    value = tl.load(x_at, inside, other=0.0).to(tl.float32)
    if ACTIVATION == "clamped_swiglu":
        tl.static_assert(GATED, "clamped_swiglu needs a gate")
        # Unlike a minimum, a comparison keeps NaN.
        up = tl.load(x_at + WIDTH, inside, other=0.0).to(tl.float32)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        value = tl.where(value > LIMIT, LIMIT, value)
        result = value * sigmoid(1.702 * value) * (up + 1)
    else:
        result = _apply(value, ACTIVATION)
        if GATED:
            result *= tl.load(x_at + WIDTH, inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, result, inside)


@kernel("tokens")
def _gate(
    out: tl.tensor,
    gates: tl.tensor,
    x: tl.tensor,
    gate_stride: int,
    x_stride: int,
    tokens: int,
    ACTIVATION: tl.constexpr,
    BY_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row, column, inside = elementwise_tile(tokens, WIDTH, TILE_ROWS, TILE_COLUMNS)
    if BY_ROW:
        factor = tl.load(gates + row * gate_stride, row < tokens, other=0.0)
    else:
        factor = tl.load(gates + row * gate_stride + column, inside, other=0.0)
    value = tl.load(x + row * x_stride + column, inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, _apply(factor.to(tl.float32), ACTIVATION) * value, inside)


@kernel("tokens")
def _scaled_sum(
    out: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    x_stride: int,
    y_stride: int,
    tokens: int,
    x_scale: float,
    y_scale: float,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row, column, inside = elementwise_tile(tokens, WIDTH, TILE_ROWS, TILE_COLUMNS)
    total = tl.load(x + row * x_stride + column, inside, other=0.0).to(tl.float32) * x_scale
    if y is not None:
        total += tl.load(y + row * y_stride + column, inside, other=0.0).to(tl.float32) * y_scale
    tl.store(out + row * WIDTH + column, total, inside)
