"""The operations that work on one row at a time."""

from torch import Tensor

from hotseat_kernels.cpu import _native, addresses
from hotseat_kernels.cpu.base import NativeKernels
from hotseat_kernels.interface import Activation


class RowwiseKernels(NativeKernels):
    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        count, width = x.shape
        out = self._empty(len(rows), width)
        self._cpu.take(
            *addresses.rows(x, count, width), count, width, addresses.ints(rows, len(rows)), len(rows), out.data_ptr()
        )
        return out

    def add_norm(
        self, residual: Tensor, x: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, centre: bool
    ) -> Tensor:
        rows, width = residual.shape
        out = self._empty(rows, width)
        self._cpu.add_norm(
            *addresses.rows(residual, rows, width),
            *addresses.rows(x, rows, width),
            rows, width, addresses.floats(weight, width), addresses.floats(bias, width), eps, centre, out.data_ptr(),
        )  # fmt: skip
        return out

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        rows, columns = x.shape
        width = columns // 2 if gated else columns
        out = self._empty(rows, width)
        self._cpu.activate(
            *addresses.rows(x, rows, columns), rows, width, native_activation(activation), gated, out.data_ptr()
        )
        return out

    def gate(self, gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
        rows, width = x.shape
        gate_width = 1 if gate.shape[-1] == 1 else width
        out = self._empty(rows, width)
        self._cpu.gate(
            *addresses.rows(gate, rows, gate_width), gate_width,
            *addresses.rows(x, rows, width), rows, width, native_activation(activation), out.data_ptr(),
        )  # fmt: skip
        return out

    def combine(self, x: Tensor, x_scale: float, y: Tensor | None = None, y_scale: float = 1.0) -> Tensor:
        rows, width = x.shape
        out = self._empty(rows, width)
        self._cpu.combine(
            *addresses.rows(x, rows, width), x_scale,
            *addresses.rows(y, rows, width), y_scale,
            rows, width, out.data_ptr(),
        )  # fmt: skip
        return out

    def group_norm(self, x: Tensor, weight: Tensor, group: int, eps: float) -> Tensor:
        rows, width = x.shape
        if group < 1 or width % group:
            raise ValueError(f"cannot cut rows of {width} into groups of {group}")
        out = self._empty(rows, width)
        self._cpu.group_norm(
            *addresses.rows(x, rows, width), rows, width, addresses.floats(weight, width), group, eps, out.data_ptr()
        )
        return out


def native_activation(activation: Activation, gated_experts: bool = False) -> _native.Activation:
    if activation == "clamped_swiglu" and not gated_experts:
        raise ValueError("clamped_swiglu is only for gated experts")
    return _native.Activation[activation]
