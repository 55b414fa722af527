"""Plain PyTorch: runs on any device, and defines what other back ends compute. Only this one waits for a GPU."""

import itertools
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from hotseat_kernels import BLOCK_SIZE
from hotseat_kernels.int8 import as_quantized
from hotseat_kernels.interface import (
    Activation,
    Adapters,
    Attention,
    Experts,
    HeadNorms,
    Kernels,
    KVCache,
    Matrix,
    Mixture,
    Recurrence,
    Rotation,
    Routes,
    Sequences,
    States,
    StateSlots,
)
from hotseat_kernels.quantized import Quantized, Weight

_ACTIVATIONS: Mapping[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}

_MAX_SCORES = 1 << 24


class ReferenceKernels(Kernels):
    """Weights are [out_features, in_features]; keys and values are [blocks, BLOCK_SIZE, kv_heads, head_size].

    A recurrent layer's inputs are [slots, width - 1, channels], and its matrices [slots, heads, key_size, value_size].
    """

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
        best, weights = _choose_experts(scores.float(), mixture)
        out = torch.zeros(x.shape, device=x.device)
        for number, (first, second) in enumerate(zip(mixture.up.matrices, mixture.down.matrices, strict=True)):
            rows, places = torch.where(best == number)
            weight = weights[rows, places, None]
            before, after = (weight, 1) if mixture.weights_inputs else (1, weight)
            biases = (mixture.up_bias, mixture.down_bias)
            up_bias, down_bias = (None if bias is None else bias[number].to(x.dtype) for bias in biases)
            hidden = self.linear((x[rows] * before).to(x.dtype), first, up_bias)
            hidden = _activate(hidden, mixture.activation, mixture.gated, mixture.limit)
            out[rows] += self.linear(hidden, second, down_bias) * after
        return out.to(x.dtype)

    def linear_by_head(self, x: Tensor, weights: Experts) -> Tensor:
        size = weights.matrices[0].in_features
        heads = [self.linear(x[:, head, :size], matrix) for head, matrix in enumerate(weights.matrices)]
        return torch.cat([torch.stack(heads, 1), x[..., size:]], -1)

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
        return _activate(x, activation, gated)

    def gate(self, gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
        return (_ACTIVATIONS[activation](gate.float()) * x).to(x.dtype)

    def combine(self, x: Tensor, x_scale: float, y: Tensor | None = None, y_scale: float = 1.0) -> Tensor:
        return (x.float() * x_scale + (0 if y is None else y.float() * y_scale)).to(x.dtype)

    def group_norm(self, x: Tensor, weight: Tensor, group: int, eps: float) -> Tensor:
        return _norm(torch.unflatten(x.float(), 1, (-1, group)), weight.view(-1, group), eps).flatten(1).to(x.dtype)

    def new_cache(self, num_blocks: int, kv_heads: int, head_size: int) -> KVCache:
        shape = (2, num_blocks, BLOCK_SIZE, kv_heads, head_size)
        return KVCache(*torch.empty(shape, dtype=self.cache_dtype, device=self.device))

    def new_latent_cache(self, num_blocks: int, latent_size: int, head_size: int) -> KVCache:
        keys = torch.empty(num_blocks, BLOCK_SIZE, 1, head_size, dtype=self.cache_dtype, device=self.device)
        return KVCache(keys, keys[..., :latent_size])

    def write_latent(
        self, cache: KVCache, queries: Tensor, keys: Tensor, slots: Tensor, rotation: Rotation, norm: Tensor, eps: float
    ) -> None:
        size, keys, kept = len(norm), keys.float().unsqueeze(1), slots >= 0
        queries[..., size:] = _rotate(queries[..., size:].float(), rotation)
        keys = torch.cat([_norm(keys[..., :size], norm, eps), _rotate(keys[..., size:], rotation)], -1)
        cache.keys.flatten(0, 1)[slots[kept]] = keys[kept].to(cache.keys.dtype)

    def write_kv(
        self,
        cache: KVCache,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        slots: Tensor,
        rotation: Rotation | None = None,
        norms: HeadNorms | None = None,
    ) -> None:
        for x in (queries,) if keys is None else (queries, keys):
            heads = x.float()
            if norms is not None:
                heads = _norm(heads, norms.queries if x is queries else norms.keys, norms.eps)
            x.copy_(heads if rotation is None else _rotate(heads, rotation))
        if keys is None or values is None:
            return
        if norms is not None and norms.values:
            values = _norm(values.float(), None, norms.eps)
        kept = slots >= 0
        cache.keys.flatten(0, 1)[slots[kept]] = keys[kept].to(cache.keys.dtype)
        cache.values.flatten(0, 1)[slots[kept]] = values[kept].to(cache.values.dtype)

    def attention(self, queries: Tensor, cache: KVCache, sequences: Sequences, kind: Attention) -> Tensor:
        out = queries.new_zeros(*queries.shape[:2], cache.values.shape[-1])
        starts, block_starts = sequences.query_starts.tolist(), sequences.block_starts.tolist()
        for i, context in enumerate(sequences.context_lens.tolist()):
            rows = slice(starts[i], starts[i + 1])
            if rows.start == rows.stop:
                continue
            # The blocks behind the first query's window may have been freed.
            positions = torch.arange(context - (rows.stop - rows.start), context, device=self.device)
            first_keys = _first_keys(positions, kind)
            first = int(first_keys[0]) // BLOCK_SIZE
            blocks = sequences.blocks[block_starts[i] :][first : -(-context // BLOCK_SIZE)]
            length = context - first * BLOCK_SIZE
            keys, values = (stored[blocks].flatten(0, 1)[:length].float() for stored in (cache.keys, cache.values))
            seen = torch.arange(context - length, context, device=self.device)
            # A long prompt's scores would not fit in memory all at once.
            count = max(_MAX_SCORES // (queries.shape[1] * length), 1)
            for tile, own, at, earliest in zip(
                *(torch.split(each, count) for each in (out[rows], queries[rows], positions, first_keys)), strict=True
            ):
                offsets, hidden = seen - at[:, None], None
                if kind.causal or kind.window:
                    hidden = (offsets >= (1 if kind.causal else kind.window)) | (seen < earliest[:, None])
                tile.copy_(_attend(own.float(), keys, values, offsets, hidden, kind))
        return out

    def new_states(
        self, num_slots: int, channels: int, width: int, heads: int, key_size: int, value_size: int
    ) -> States:
        shapes = ((num_slots, width - 1, channels), (num_slots, heads, key_size, value_size))
        return States(*(torch.empty(shape, dtype=torch.float32, device=self.device) for shape in shapes))

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, states: States, slots: StateSlots) -> Tensor:
        out, targets = x.new_zeros(x.shape), slots.targets.tolist()
        for rows, earlier in _with_sources(slots, states.inputs):
            windows = torch.cat([earlier, x[rows].float()]).unfold(0, len(weight), 1).transpose(1, 2)
            out[rows] = F.silu((windows * weight).sum(1) + (0 if bias is None else bias))
            for target, window in zip(targets[rows], windows, strict=True):
                if target >= 0:
                    states.inputs[target] = window[1:]
        return out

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
        sharing = values.shape[1] // keys.shape[1]
        queries, keys = (x.float().repeat_interleave(sharing, 1) for x in (queries, keys))
        if betas is not None:
            queries, keys = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (queries, keys))
            queries = queries * queries.shape[-1] ** -0.5
        steps = F.softplus(steps.float() + rule.step_bias).clamp(*rule.step_range)
        decays, strengths = (steps * rule.rates).exp(), steps if betas is None else betas.float().sigmoid()
        out, targets = torch.zeros(values.shape, device=self.device), slots.targets.tolist()
        for rows, source in _with_sources(slots, states.matrices):
            state = source
            for row in range(rows.start, rows.stop):
                state, key = state * decays[row, :, None, None], keys[row, :, :, None]
                value = values[row] if betas is None else values[row] - (key * state).sum(1)
                state = state + key * (value * strengths[row, :, None])[:, None]
                out[row] = (queries[row, :, :, None] * state).sum(1)
                if targets[row] >= 0:
                    states.matrices[targets[row]] = state
        return (out if rule.skip is None else out + rule.skip[:, None] * values).to(values.dtype)


def _with_sources(slots: StateSlots, stored: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """The rows of each sequence that has any, and the state before them."""
    for (start, end), source in zip(
        itertools.pairwise(slots.query_starts.tolist()), slots.sources.tolist(), strict=True
    ):
        if start < end:
            yield slice(start, end), stored[source] if source >= 0 else torch.zeros_like(stored[0])


def _choose_experts(scores: Tensor, mixture: Mixture) -> tuple[Tensor, Tensor]:
    """Each row's `top_k` experts, and their weights."""
    weights = scores.sigmoid() if mixture.sigmoid else scores.softmax(-1)
    ratings = scores
    if mixture.choice_bias is not None or mixture.groups > 1:
        ratings = weights if mixture.choice_bias is None else weights + mixture.choice_bias
    if mixture.groups > 1:
        grouped = torch.unflatten(ratings, 1, (mixture.groups, -1))
        worst = grouped.topk(2).values.sum(-1).argsort(dim=-1, descending=True, stable=True)[:, mixture.top_groups :]
        ratings = grouped.scatter(1, worst[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    best = ratings.argsort(dim=-1, descending=True, stable=True)[:, : mixture.top_k]
    weights = weights.gather(1, best)
    if mixture.renormalize:
        # Every sigmoid of a row may round to zero.
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return best, weights if mixture.scales is None else weights * mixture.scales[best]


def _activate(x: Tensor, activation: Activation, gated: bool, limit: float = 0.0) -> Tensor:
    if not gated:
        return _ACTIVATIONS[activation](x.float()).to(x.dtype)
    gate, up = x.float().chunk(2, -1)
    if activation == "clamped_swiglu":
        gate = gate.clamp(max=limit)
        return (gate * torch.sigmoid(1.702 * gate) * (up.clamp(-limit, limit) + 1)).to(x.dtype)
    return (_ACTIVATIONS[activation](gate) * up).to(x.dtype)


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, offsets: Tensor, hidden: Tensor | None, kind: Attention
) -> Tensor:
    """`offsets` has each key's position less each query's."""
    scores = torch.einsum("qhgd,khd->hgqk", torch.unflatten(queries, 1, (keys.shape[1], -1)), keys) * kind.scale
    if kind.position_bias is not None:
        reach = kind.position_bias.shape[1] // 2
        scores += kind.position_bias[:, offsets.clamp(-reach, reach) + reach].view(scores.shape)
    if kind.cap:
        scores = kind.cap * torch.tanh(scores / kind.cap)
    if hidden is not None:
        scores.masked_fill_(hidden, -torch.inf)
    if kind.sinks is not None:
        scores = torch.cat([scores, kind.sinks.view(*scores.shape[:2], 1, 1).expand_as(scores[..., :1])], -1)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., : len(keys)], values).flatten(1, 2)


def _first_keys(positions: Tensor, kind: Attention) -> Tensor:
    """The position of the earliest key that each query sees."""
    if not kind.window:
        return torch.zeros_like(positions)
    return positions - positions % kind.window if kind.chunked else (positions + 1 - kind.window).clamp(min=0)


def _norm(rows: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    rows = rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps)
    return rows if weight is None else rows * weight


def _rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation.table[rotation.positions].unsqueeze(1).chunk(2, -1)
    half = cos.shape[-1]
    if rotation.interleaved:
        first, second = heads[..., : 2 * half : 2], heads[..., 1 : 2 * half : 2]
        pairs = torch.stack([first * cos - second * sin, second * cos + first * sin], -1)
        return torch.cat([pairs.flatten(-2), heads[..., 2 * half :]], -1)
    first, second, rest = heads.split_with_sizes([half, half, heads.shape[-1] - 2 * half], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)
