"""Quantized matrices in the one plain layout that checkpoints are read into and back ends pack from."""

from dataclasses import dataclass

import torch
from torch import Tensor

FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
"""What each code of FP4 E2M1 stands for."""


@dataclass(frozen=True, slots=True)
class Quantized:
    """The matrix (values - zeros) * scales. In a row, every `group` neighbouring columns share both."""

    values: Tensor
    """[out, in]: int8, float8_e4m3fn, or uint8 from 0 to 15, which is packed into 4 bits."""
    scales: Tensor
    """[out, groups], of any float type. FP4's take a byte: float8_e4m3fn in NVFP4, and float8_e8m0fnu in MXFP4."""
    group: int
    """A multiple of 32, or the whole row. The last group may be short. It is 16 in NVFP4, and 32 in MXFP4."""
    zeros: Tensor | None = None
    """[out, groups]: for 4-bit integers uint8 from 0 to 16, and for int8 either none or int16 from -128 to 128."""
    order: Tensor | None = None
    """int32 [in]: column j is for the input order[j]. This is GPTQ's act-order permutation."""
    fp4: bool = False
    """The values are uint8 indices of FP4_VALUES."""
    row_scales: Tensor | None = None
    """float32 [out], in NVFP4 alone. It multiplies the scales, and is by row since fused matrices each have one."""

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def dequantize(self) -> Tensor:
        """As float32, with the columns in the inputs' order."""

        def spread(grouped: Tensor) -> Tensor:
            return grouped.float().repeat_interleave(self.group, 1)[:, : self.shape[1]]

        values = self.values.float()
        if self.fp4:
            values = values.new_tensor(FP4_VALUES)[self.values.int()]
        scales = self.scales if self.row_scales is None else self.scales.float() * self.row_scales[:, None]
        weight = (values if self.zeros is None else values - spread(self.zeros)) * spread(scales)
        return weight if self.order is None else weight[:, self.order.argsort()]


Weight = Tensor | Quantized
