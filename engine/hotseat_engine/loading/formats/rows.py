"""Picks and joins the rows of weights, whether they are floats or quantized."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hotseat_kernels.quantized import Quantized, Weight

_BY_ROW = ("values", "scales", "zeros", "row_scales")


def take_rows(weight: Weight, rows: Tensor) -> Weight:
    if isinstance(weight, Tensor):
        return weight[rows.to(weight.device)]
    return _combine([weight], lambda fields: fields[0][rows.to(fields[0].device)])


def concatenate(pieces: Sequence[Weight], quantized: bool) -> Weight:
    """One below the other. Unless `quantized`, the result is of floats whatever the pieces are."""
    if not quantized:
        floats = [piece.dequantize() if isinstance(piece, Quantized) else piece for piece in pieces]
        return floats[0] if len(floats) == 1 else torch.cat(floats)
    parts = [piece for piece in pieces if isinstance(piece, Quantized)]
    return parts[0] if len(parts) == 1 else _combine(parts, torch.cat)


def _combine(parts: Sequence[Quantized], combine: Callable[[list[Tensor]], Tensor]) -> Quantized:
    def combined(name: str) -> Tensor:
        fields: list[Tensor] = [getattr(part, name) for part in parts]
        if fields[0].itemsize > 1:
            return combine(fields)
        # Few of torch's operations take 8-bit floats.
        return combine([field.view(torch.uint8) for field in fields]).view(fields[0].dtype)

    changed: dict[str, Any] = {name: combined(name) for name in _BY_ROW if getattr(parts[0], name) is not None}
    return replace(parts[0], **changed)
