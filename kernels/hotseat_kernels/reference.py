"""Plain PyTorch: runs on any device, and defines what the other back ends must compute."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hotseat_kernels import BLOCK_SIZE
from hotseat_kernels.int8 import quantize
from hotseat_kernels.interface import Activation, Kernels, KVCache, Matrix, Sequences


class ReferenceKernels(Kernels):
    """Weights are [out_features, in_features]; keys and values are [blocks, BLOCK_SIZE, kv_heads, head_size]."""

    name = "reference"

    def pack(self, weight: Tensor) -> Matrix:
        data = weight.to(self.dtype).to(self.device, self.activation_dtype, copy=True).contiguous()
        return Matrix(data, weight.shape[0], weight.shape[1])

    def pack_int8(self, weight: Tensor) -> Matrix:
        whole, scales = quantize(weight)
        data = (whole * scales.float()).flatten(1)[:, : weight.shape[1]]
        return Matrix(data.to(self.device, self.activation_dtype).contiguous(), weight.shape[0], weight.shape[1])

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight.data, bias)

    def embed(self, ids: Tensor, weight: Matrix) -> Tensor:
        return F.embedding(ids, weight.data)

    def add_norm(
        self, residual: Tensor, x: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, centre: bool
    ) -> Tensor:
        if x is not None:
            residual += x
        rows = residual.float()
        if centre:
            rows = rows - rows.mean(-1, keepdim=True)
        rows = rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps) * weight
        return (rows if bias is None else rows + bias).to(residual.dtype)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        gate, up = x.float().chunk(2, -1) if gated else (x.float(), None)
        if activation == "silu":
            result = F.silu(gate)
        else:
            result = F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none")
        return (result if up is None else result * up).to(x.dtype)

    def rope(self, x: Tensor, positions: Tensor, table: Tensor) -> None:
        cos, sin = table[positions].unsqueeze(1).chunk(2, -1)
        first, second = x.float().chunk(2, -1)
        x.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))

    def new_cache(self, num_blocks: int, kv_heads: int, head_size: int) -> KVCache:
        shape = (2, num_blocks, BLOCK_SIZE, kv_heads, head_size)
        return KVCache(*torch.empty(shape, dtype=self.cache_dtype, device=self.device))

    def write_kv(self, cache: KVCache, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        cache.keys.flatten(0, 1)[slots] = keys.to(cache.keys.dtype)
        cache.values.flatten(0, 1)[slots] = values.to(cache.values.dtype)

    def attention(self, queries: Tensor, cache: KVCache, sequences: Sequences, scale: float) -> Tensor:
        out = queries.new_empty(queries.shape)
        starts = sequences.query_starts.tolist()
        for i, length in enumerate(sequences.context_lens.tolist()):
            rows = slice(starts[i], starts[i + 1])
            blocks = sequences.block_tables[i, : -(-length // BLOCK_SIZE)]
            keys, values = (
                stored[blocks].flatten(0, 1)[:length].transpose(0, 1).float() for stored in (cache.keys, cache.values)
            )
            positions = torch.arange(length, device=self.device)
            visible = positions <= positions[rows.start - rows.stop :, None]
            result = F.scaled_dot_product_attention(
                queries[rows].transpose(0, 1).float(), keys, values, visible, scale=scale, enable_gqa=True
            )
            out[rows] = result.transpose(0, 1)
        return out
