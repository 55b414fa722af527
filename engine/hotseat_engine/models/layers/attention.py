"""Attention over the paged KV cache, and the angles of its rotary position embeddings."""

import math

import torch
from torch import Tensor

from hotseat_engine.models.batch import Batch, LayerCache
from hotseat_engine.models.layers.base import LayerContext, Project
from hotseat_engine.spec.layers import AttentionSpec, Rope
from hotseat_kernels.interface import Attention, HeadNorms, Rotation


class PagedAttention:
    def __init__(self, spec: AttentionSpec, context: LayerContext) -> None:
        self._kernels = context.kernels
        self._qkv, self.out = context.linear("qkv"), context.linear("out")
        heads, kv_heads = (len(context.shard.units(segment)) for segment in (spec.query_segment, spec.kv_segment))
        self._head_counts, self._head_size = (heads, kv_heads, kv_heads), spec.head_size
        self._options = Attention(scale=spec.scale, window=spec.window, cap=spec.soft_cap, causal=spec.causal)
        self._rope_table = None if spec.rope is None else context.rope_table(spec.rope, spec.head_size)
        self._qk_norms = None
        if spec.qk_norms is not None:
            self._qk_norms = HeadNorms(context.tensor("query_norm"), context.tensor("key_norm"), spec.qk_norms[0].eps)

    def forward(self, x: Tensor, batch: Batch, cache: LayerCache, project: Project) -> Tensor:
        kernels, qkv = self._kernels, project(x, self._qkv)
        queries, keys, values = qkv.view(qkv.shape[0], -1, self._head_size).split_with_sizes(self._head_counts, 1)
        rotation = None if self._rope_table is None else Rotation(batch.positions, self._rope_table)
        kernels.write_kv(cache.kv, queries, keys, values, batch.slots[cache.group], rotation, self._qk_norms)
        return kernels.attention(queries, cache.kv, batch.sequences[cache.group], self._options).flatten(1)


def rope_table(rope: Rope, head_size: int, length: int) -> Tensor:
    """Each position's cosines and sines, in float32 as the models were trained.

    If `length` is past long RoPE's threshold, as many rows again follow, with the frequencies of long sequences.
    """
    size = rope.rotary_size(head_size)
    periods = rope.theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    if rope.long_threshold is None:
        frequencies = [_scaled(rope, 1.0 / periods)]
    else:
        factors = (rope.short_factors, rope.long_factors)[: 1 + (length > rope.long_threshold)]
        frequencies = [1.0 / (torch.tensor(each, dtype=torch.float32) * periods) for each in factors]
    angles = torch.cat([torch.outer(torch.arange(length, dtype=torch.float32), each) for each in frequencies])
    return torch.cat([angles.cos(), angles.sin()], -1).mul_(rope.attention_factor)


def _scaled(rope: Rope, frequencies: Tensor) -> Tensor:
    """Each frequency is a blend of itself and of itself divided by the factor."""
    unscaled = torch.zeros_like(frequencies)
    if rope.wavelength_band is not None:
        high, low = (2 * math.pi / wavelength for wavelength in rope.wavelength_band)
        unscaled = ((frequencies - low) / (high - low)).clamp(0, 1)
    if rope.yarn_ramp is not None:
        first, last = rope.yarn_ramp
        unscaled = 1 - ((torch.arange(len(frequencies)) - first) / (last - first)).clamp(0, 1)
    return unscaled * frequencies + (1 - unscaled) * frequencies / rope.factor
