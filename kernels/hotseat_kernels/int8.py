"""Rounds weights to 8 bits, in groups of inputs that share a scale."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hotseat_kernels import INT8_GROUP
from hotseat_kernels.quantized import Quantized


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 [out, groups, INT8_GROUP] and bfloat16 [out, groups, 1], whose product is the weight padded with zeros."""
    groups = F.pad(weight, (0, -weight.shape[1] % INT8_GROUP)).float().reshape(len(weight), -1, INT8_GROUP)
    scales = (groups.abs().amax(-1, keepdim=True) / 127).bfloat16()
    # A group of zeros, or one that is not a number, is all in its scale.
    return (groups / scales).nan_to_num_(0, 0, 0).round_().clamp_(-127, 127).to(torch.int8), scales


def as_quantized(weight: Tensor) -> Quantized:
    whole, scales = quantize(weight)
    return Quantized(whole.flatten(1)[:, : weight.shape[1]], scales.flatten(1), INT8_GROUP)
