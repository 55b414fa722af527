"""Hotseat's own weight quantization: symmetric int8, with a scale for each group of inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hotseat_kernels import INT8_GROUP
from hotseat_kernels.quantized import Quantized


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 [out, groups, INT8_GROUP] and bfloat16 [out, groups, 1], whose product is the weight padded with zeros."""
    groups = F.pad(weight, (0, -weight.shape[1] % INT8_GROUP)).float().reshape(len(weight), -1, INT8_GROUP)
    scales = (groups.abs().amax(-1, keepdim=True) / 127).bfloat16()
    # A group of zeros or with a NaN gets values of zero. Its scale, which is 0 or NaN, then gives the right product.
    return (groups / scales).nan_to_num_(0, 0, 0).round_().clamp_(-127, 127).to(torch.int8), scales


def as_quantized(weight: Tensor) -> Quantized:
    values, scales = quantize(weight)
    return Quantized(values.flatten(1)[:, : weight.shape[1]], scales.flatten(1), INT8_GROUP)
