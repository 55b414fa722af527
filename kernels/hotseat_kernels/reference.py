"""Plain PyTorch: runs on any device, and defines what other back ends compute. Only this one waits for a GPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hotseat_kernels import BLOCK_SIZE
from hotseat_kernels.int8 import as_quantized
from hotseat_kernels.interface import (
    Activation,
    Adapters,
    Attention,
    HeadNorms,
    Kernels,
    KVCache,
    Matrix,
    Mixture,
    Rotation,
    Routes,
    Sequences,
)
from hotseat_kernels.quantized import Quantized, Weight


class ReferenceKernels(Kernels):
    """Weights are [out_features, in_features]; keys and values are [blocks, BLOCK_SIZE, kv_heads, head_size]."""

    name = "reference"

    def pack(self, weight: Weight) -> Matrix:
        rounded = weight.dequantize() if isinstance(weight, Quantized) else weight.to(self.dtype)
        return Matrix(rounded.to(self.device, self.activation_dtype, copy=True).contiguous(), *weight.shape)

    def pack_int8(self, weight: Tensor) -> Matrix:
        return self.pack(as_quantized(weight))

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight.data, bias)

    def add_low_rank(self, out: Tensor, x: Tensor, adapters: Adapters, routes: Routes) -> None:
        for number, updates in enumerate(adapters.updates):
            rows = routes.choices == number
            for update in updates:
                columns = slice(update.start, update.start + update.up.out_features)
                out[rows, columns] += self.linear(self.linear(x[rows], update.down), update.up)

    def mix_experts(self, x: Tensor, scores: Tensor, mixture: Mixture) -> Tensor:
        best = scores.argsort(dim=-1, descending=True, stable=True)[:, : mixture.top_k]
        weights = scores.float().softmax(-1).gather(1, best)
        if mixture.renormalize:
            weights = weights / weights.sum(-1, keepdim=True)
        out = torch.zeros(x.shape, device=x.device)
        for number, (first, second) in enumerate(zip(mixture.up.matrices, mixture.down.matrices, strict=True)):
            rows, places = torch.where(best == number)
            hidden = self.activate(self.linear(x[rows], first), mixture.activation, gated=True)
            out[rows] += self.linear(hidden, second) * weights[rows, places, None]
        return out.to(x.dtype)

    def embed(self, ids: Tensor, weight: Matrix, scale: float = 1.0) -> Tensor:
        rows = F.embedding(ids, weight.data)
        return rows if scale == 1 else rows * scale

    def add_norm(
        self, residual: Tensor, x: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, centre: bool
    ) -> Tensor:
        if x is not None:
            residual += x
        rows = residual.float()
        rows = _norm(rows - rows.mean(-1, keepdim=True) if centre else rows, weight, eps)
        return (rows if bias is None else rows + bias).to(residual.dtype)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        gate, up = x.float().chunk(2, -1) if gated else (x.float(), None)
        if activation == "silu":
            result = F.silu(gate)
        else:
            result = F.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none")
        return (result if up is None else result * up).to(x.dtype)

    def new_cache(self, num_blocks: int, kv_heads: int, head_size: int) -> KVCache:
        shape = (2, num_blocks, BLOCK_SIZE, kv_heads, head_size)
        return KVCache(*torch.empty(shape, dtype=self.cache_dtype, device=self.device))

    def write_kv(
        self,
        cache: KVCache,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        slots: Tensor,
        rotation: Rotation | None = None,
        norms: HeadNorms | None = None,
    ) -> None:
        for x in (queries, keys):
            heads = x.float()
            if norms is not None:
                heads = _norm(heads, norms.queries if x is queries else norms.keys, norms.eps)
            x.copy_(heads if rotation is None else _rotate(heads, rotation))
        kept = slots >= 0
        cache.keys.flatten(0, 1)[slots[kept]] = keys[kept].to(cache.keys.dtype)
        cache.values.flatten(0, 1)[slots[kept]] = values[kept].to(cache.values.dtype)

    def attention(self, queries: Tensor, cache: KVCache, sequences: Sequences, kind: Attention) -> Tensor:
        out = queries.new_zeros(queries.shape)
        starts, block_starts = sequences.query_starts.tolist(), sequences.block_starts.tolist()
        for i, context in enumerate(sequences.context_lens.tolist()):
            rows = slice(starts[i], starts[i + 1])
            if rows.start == rows.stop:
                continue
            # The blocks behind the first query's window may have been freed.
            window = kind.window if kind.causal else 0
            first = max(context - (rows.stop - rows.start) + 1 - window, 0) // BLOCK_SIZE if window else 0
            blocks = sequences.blocks[block_starts[i] :][first : -(-context // BLOCK_SIZE)]
            length = context - first * BLOCK_SIZE
            keys, values = (stored[blocks].flatten(0, 1)[:length].float() for stored in (cache.keys, cache.values))
            grouped = torch.unflatten(queries[rows].float(), 1, (keys.shape[1], -1))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * kind.scale
            if kind.cap:
                scores = kind.cap * torch.tanh(scores / kind.cap)
            if kind.causal:
                positions = torch.arange(length, device=self.device)
                behind = positions[rows.start - rows.stop :, None] - positions
                scores.masked_fill_((behind < 0) | (behind >= (kind.window or length)), -torch.inf)
            out[rows] = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values).flatten(1, 2)
        return out


def _norm(rows: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps) * weight


def _rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation.table[rotation.positions].unsqueeze(1).chunk(2, -1)
    half = cos.shape[-1]
    first, second, rest = heads.split_with_sizes([half, half, heads.shape[-1] - 2 * half], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)
