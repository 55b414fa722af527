"""What runs in place of a Triton kernel that fails its trial, and what the kernel is compared with."""

import dataclasses

import torch.nn.functional as F
from torch import Tensor

from hotseat_kernels.interface import Experts, Matrix, Mixture, Recurrence, States, StateSlots
from hotseat_kernels.reference import ReferenceKernels
from hotseat_kernels.triton.experts import unstack
from hotseat_kernels.triton.packed import PackedQuantized, as_quantized

# A matrix is dequantized in pieces of this many weights, since the GPU may have no room for all of it.
_PIECE_WEIGHTS = 1 << 23


class FallbackKernels(ReferenceKernels):
    """The reference back end, on weights and states that the Triton back end laid out."""

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        if not isinstance(weight, PackedQuantized):
            return super().linear(x, weight, bias)
        out, height = x.new_empty(len(x), weight.out_features), max(_PIECE_WEIGHTS // weight.in_features, 1)
        for first in range(0, weight.out_features, height) if len(x) else ():
            outputs = slice(first, first + height)
            piece = as_quantized(weight, outputs).dequantize().to(x.dtype)
            out[:, outputs] = F.linear(x, piece, None if bias is None else bias[outputs])
        return out

    def mix_experts(self, x: Tensor, scores: Tensor, mixture: Mixture) -> Tensor:
        apart = dataclasses.replace(mixture, up=unstack(mixture.up), down=unstack(mixture.down))
        return super().mix_experts(x, scores, apart)

    def linear_by_head(self, x: Tensor, weights: Experts) -> Tensor:
        return super().linear_by_head(x, unstack(weights))

    def recur(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        steps: Tensor,
        betas: Tensor | None,
        rule: Recurrence,
        states: States,
        slots: StateSlots,
    ) -> Tensor:
        keys_by_values = States(states.inputs, states.matrices.mT)
        return super().recur(queries, keys, values, steps, betas, rule, keys_by_values, slots)
