"""Quantized matrices in the one plain layout that checkpoints are read into and back ends pack from."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Quantized:
    """The matrix (values - zeros) * scales. In a row, every `group` neighbouring columns share both."""

    values: Tensor
    """[out, in]: int8, float8_e4m3fn, or uint8 from 0 to 15, which is packed into 4 bits."""
    scales: Tensor
    """[out, groups], of any float type."""
    group: int
    """A multiple of 32, or the whole row. The last group may be short."""
    zeros: Tensor | None = None
    """uint8 [out, groups], from 0 to 16. These zero points are set for 4-bit values, and for no others."""
    order: Tensor | None = None
    """int32 [in]: column j is for the input order[j]. This is GPTQ's act-order permutation."""

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def dequantize(self) -> Tensor:
        """As float32, with the columns in the inputs' order."""

        def spread(grouped: Tensor) -> Tensor:
            return grouped.float().repeat_interleave(self.group, 1)[:, : self.shape[1]]

        values = self.values.float() if self.zeros is None else self.values.float() - spread(self.zeros)
        weight = values * spread(self.scales)
        return weight if self.order is None else weight[:, self.order.argsort()]


Weight = Tensor | Quantized
