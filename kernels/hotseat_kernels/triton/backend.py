"""Runs each operation on its Triton kernel."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hotseat_kernels.interface import (
    Activation,
    Adapters,
    Experts,
    LowRank,
    Matrix,
    Mixture,
    Recurrence,
    Routes,
    States,
    StateSlots,
)
from hotseat_kernels.quantized import Quantized, Weight
from hotseat_kernels.reference import ReferenceKernels
from hotseat_kernels.triton import experts, low_rank, packed
from hotseat_kernels.triton.activate import activate, combine, gate
from hotseat_kernels.triton.add_norm import add_norm, group_norm
from hotseat_kernels.triton.attention import attention
from hotseat_kernels.triton.convolve import convolve
from hotseat_kernels.triton.graphs import CudaGraphs
from hotseat_kernels.triton.groups import find_groups
from hotseat_kernels.triton.launch import INTERPRETED
from hotseat_kernels.triton.matmul import MAX_SPLIT_TILES, matmul
from hotseat_kernels.triton.recur import Rows, recur
from hotseat_kernels.triton.sample import sample
from hotseat_kernels.triton.write_kv import write_kv, write_latent

# With more rows than this, dequantizing a matrix for cuBLAS is faster than the fused matmul.
_MAX_FUSED_ROWS = 128


class TritonKernels(ReferenceKernels):
    """Inherits the reference's layouts of float weights and of the KV cache. cuBLAS runs the dense matmuls."""

    name = "triton"
    # These need nothing of the back end's state.
    add_norm = staticmethod(add_norm)
    gate = staticmethod(gate)
    combine = staticmethod(combine)
    group_norm = staticmethod(group_norm)
    linear_by_head = staticmethod(experts.linear_by_head)
    convolve = staticmethod(convolve)
    write_kv = staticmethod(write_kv)
    write_latent = staticmethod(write_latent)
    attention = staticmethod(attention)
    sample = staticmethod(sample)

    def __init__(self, device: torch.device, dtype: torch.dtype, chunked: bool = True) -> None:
        """Unless `chunked`, a recurrent layer takes a prompt one token at a time."""
        super().__init__(device, dtype)
        if device.type == "cpu" and not INTERPRETED:
            raise ValueError(
                "Without a GPU, the triton kernels run only in Triton's interpreter: "
                "set TRITON_INTERPRET=1 before triton is imported, or choose the cpu kernels"
            )
        if device.type == "cuda" and device.index is not None:
            # Triton launches on the current device, wherever the tensors are.
            torch.cuda.set_device(device)
        self._graphs = CudaGraphs() if device.type == "cuda" else None
        self._split_counters = torch.zeros(MAX_SPLIT_TILES, dtype=torch.int32, device=device)
        self._chunked = chunked

    def pack(self, weight: Weight) -> Matrix:
        return packed.pack(weight, self.device) if isinstance(weight, Quantized) else super().pack(weight)

    def pack_experts(self, matrices: Sequence[Matrix]) -> Experts:
        return experts.stack(matrices)

    def pack_low_rank(self, start: int, down: Tensor, up: Tensor) -> LowRank:
        more = -len(down) % low_rank.RANK_MULTIPLE
        return super().pack_low_rank(start, F.pad(down, (0, 0, 0, more)), F.pad(up, (0, more)))

    def pack_adapters(self, updates: Sequence[Sequence[LowRank]]) -> Adapters:
        return low_rank.make_table(updates, self.device)

    def record(self, work: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], None]]:
        return super().record(work) if self._graphs is None else self._graphs.record(work)

    def end_recordings(self) -> None:
        if self._graphs is not None:
            self._graphs.end_all()

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        return self._multiply(x, weight, bias, x.dtype)

    def logits(self, x: Tensor, weight: Matrix) -> Tensor:
        return self._multiply(x, weight, None, torch.float32)

    def route(self, choices: Tensor, count: int) -> Routes:
        return low_rank.GroupedRoutes(choices, find_groups(choices, count))

    def add_low_rank(self, out: Tensor, x: Tensor, adapters: Adapters, routes: Routes) -> None:
        assert isinstance(adapters, low_rank.LoraTable)
        assert isinstance(routes, low_rank.GroupedRoutes)
        low_rank.add_low_rank(out, x, adapters, routes.groups)

    def mix_experts(self, x: Tensor, scores: Tensor, mixture: Mixture) -> Tensor:
        return experts.mix_experts(x, scores, mixture, self._split_counters)

    def embed(self, ids: Tensor, weight: Matrix, scale: float = 1.0) -> Tensor:
        if not isinstance(weight, packed.PackedQuantized):
            return super().embed(ids, weight, scale)
        rows = packed.unpack(weight, self.activation_dtype, ids)
        return rows if scale == 1 else rows * scale

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        return activate(x, activation, gated)

    def new_states(
        self, num_slots: int, channels: int, width: int, heads: int, key_size: int, value_size: int
    ) -> States:
        """A matrix is stored as values by keys, so that a sum over keys stays within a warp."""
        return super().new_states(num_slots, channels, width, heads, key_size=value_size, value_size=key_size)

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
        return recur(Rows(queries, keys, values, steps, betas), rule, states.matrices, slots, self._chunked)

    def _multiply(self, x: Tensor, weight: Matrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        data = weight.data
        if isinstance(weight, packed.PackedQuantized):
            x = x if weight.order is None else x.index_select(1, weight.order)
            if len(x) <= _MAX_FUSED_ROWS:
                return matmul(x, weight, bias, dtype, self._split_counters)
            data = packed.unpack(weight, x.dtype)
        if dtype != x.dtype and x.is_cuda and len(x):
            # The output is float32 because many logits would tie if they were rounded to 16 bits.
            return torch.mm(x, data.T, out_dtype=dtype)
        return F.linear(x, data, bias).to(dtype)
