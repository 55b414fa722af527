"""Attention over the paged KV cache."""

from torch import Tensor

from hotseat_engine.models.batch import Batch, LayerCache
from hotseat_engine.models.layers.base import LayerContext, Project
from hotseat_engine.spec.attention import AttentionSpec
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
