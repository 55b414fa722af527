"""Attention over the paged KV cache."""

import math

import torch
from torch import Tensor

from hotseat_engine.models.batch import Batch, LayerCache
from hotseat_engine.models.layers.base import LayerContext, Project, SplitNorm
from hotseat_engine.spec.attention import AttentionSpec, QueryScaling, RelativeBias
from hotseat_kernels.interface import Attention, HeadNorms, Rotation


class PagedAttention:
    def __init__(self, spec: AttentionSpec, context: LayerContext) -> None:
        self._spec, self._kernels = spec, context.kernels
        self._qkv, self.out = context.linear("qkv"), context.linear("out")
        self._head_counts = [len(context.shard.units(segment)) for segment in spec.qkv_segments]
        self._options = Attention(
            scale=spec.scale,
            window=spec.window,
            cap=spec.soft_cap,
            causal=spec.causal,
            chunked=spec.chunked,
            sinks=context.tensor("sinks") if spec.sinks else None,
            position_bias=_bias_table(spec.position_bias, context) if spec.position_bias else None,
        )
        self._rope_table = None if spec.rope is None else context.rope_table(spec.rope, spec.head_size)
        self._query_scales = None if spec.query_scaling is None else context.query_scales(spec.query_scaling)
        self._head_norms, self._split_norms = None, None
        if spec.qk_norms is not None and spec.norms_span_heads:
            self._split_norms = [SplitNorm(context, key, spec.qk_norms[0].eps) for key in ("query_norm", "key_norm")]
        elif spec.qk_norms is not None:
            self._head_norms = _head_norms(spec, context)

    def forward(self, x: Tensor, batch: Batch, cache: LayerCache, project: Project) -> Tensor:
        kernels, spec, qkv = self._kernels, self._spec, project(x, self._qkv)
        queries, *parts = qkv.view(qkv.shape[0], -1, spec.head_size).split_with_sizes(self._head_counts, 1)
        gates = parts.pop(0) if spec.gated else None
        if self._split_norms is not None:
            pairs = zip(self._split_norms, (queries, parts[0]), strict=True)
            queries, parts[0] = (norm(heads.flatten(1)).view(heads.shape) for norm, heads in pairs)
        if len(parts) == 1:
            # These are a copy, since the keys may be normalised and rotated in place.
            parts.append(kernels.combine(parts[0].flatten(1), 1.0).view(parts[0].shape))
        keys, values = parts or (None, None)
        rotation = None
        if spec.rope is not None and self._rope_table is not None:
            rotation = Rotation(batch.positions, self._rope_table, spec.rope.interleaved)
        kernels.write_kv(cache.kv, queries, keys, values, batch.slots[cache.group], rotation, self._head_norms)
        if self._query_scales is not None:
            scales = kernels.take(self._query_scales, batch.positions)
            queries = kernels.gate(scales, queries.flatten(1), "identity").view(queries.shape)
        out = kernels.attention(queries, cache.kv, batch.sequences[cache.group], self._options).flatten(1)
        return out if gates is None else kernels.gate(gates.flatten(1), out, "sigmoid")


def query_scale_table(scaling: QueryScaling, length: int) -> Tensor:
    """One column, with a row for each position."""
    periods = (torch.arange(length) + scaling.offset) // scaling.period
    return (1 + scaling.gain * periods.float().log1p()).unsqueeze(1)


def _bias_table(spec: RelativeBias, context: LayerContext) -> Tensor:
    """Each head's score for each distance. The nearest have a bucket each, and the others' grow geometrically."""
    offsets, each_way = torch.arange(-spec.max_distance, spec.max_distance + 1), spec.buckets // 2
    distances, exact = offsets.abs(), each_way // 2
    steps = (distances.clamp(min=exact) / exact).log() / math.log(spec.max_distance / exact) * (each_way - exact)
    buckets = torch.where(distances < exact, distances, (exact + steps.long()).clamp(max=each_way - 1))
    weight = context.tensor("position_bias")
    return weight[(buckets + each_way * (offsets > 0)).to(weight.device)].T.contiguous()


def _head_norms(spec: AttentionSpec, context: LayerContext) -> HeadNorms:
    assert spec.qk_norms is not None
    ones = torch.ones(spec.head_size, dtype=torch.float32, device=context.kernels.device)
    queries, keys = (context.tensor(key) if key in context.weights else ones for key in ("query_norm", "key_norm"))
    return HeadNorms(queries, keys if spec.kv_layer is None else None, spec.qk_norms[0].eps, spec.value_norm)
