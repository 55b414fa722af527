"""The default back end on a GPU."""

import torch
from torch import Tensor

from hotseat_kernels.interface import Activation, KVCache, Sequences
from hotseat_kernels.reference import ReferenceKernels
from hotseat_kernels.triton.activate import activate
from hotseat_kernels.triton.add_norm import add_norm
from hotseat_kernels.triton.attention import attention
from hotseat_kernels.triton.launch import INTERPRETED
from hotseat_kernels.triton.rope import rope
from hotseat_kernels.triton.write_kv import write_kv


class TritonKernels(ReferenceKernels):
    """Keeps the reference's layouts and its matmuls, which cuBLAS runs. No method waits for the GPU."""

    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        if device.type == "cpu" and not INTERPRETED:
            raise ValueError(
                "Without a GPU, the triton kernels run only in Triton's interpreter: "
                "set TRITON_INTERPRET=1 before triton is imported, or choose the cpu kernels"
            )
        if device.type == "cuda" and device.index is not None:
            # Triton launches on the current device, wherever the tensors are.
            torch.cuda.set_device(device)

    def add_norm(
        self, residual: Tensor, x: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, centre: bool
    ) -> Tensor:
        return add_norm(residual, x, weight, bias, eps, centre)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        return activate(x, activation, gated)

    def rope(self, x: Tensor, positions: Tensor, table: Tensor) -> None:
        rope(x, positions, table)

    def write_kv(self, cache: KVCache, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        write_kv(cache, keys, values, slots)

    def attention(self, queries: Tensor, cache: KVCache, sequences: Sequences, scale: float) -> Tensor:
        return attention(queries, cache, sequences, scale)
