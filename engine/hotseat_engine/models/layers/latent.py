"""Multi-head latent attention, which never expands a key or a value.

A head's key is K @ latent, so its score is (K.T @ query) . latent. Its values are V @ latent, so their weighted sum is
V times that of the latent vectors. All heads therefore attend to the cache as one KV head.
"""

from torch import Tensor

from hotseat_engine.models.batch import Batch, LayerCache
from hotseat_engine.models.layers.base import LayerContext, Project
from hotseat_engine.spec.latent import LatentAttentionSpec
from hotseat_kernels.interface import Attention, Rotation


class LatentAttention:
    def __init__(self, spec: LatentAttentionSpec, context: LayerContext) -> None:
        kernels = context.kernels
        self._spec, self._kernels, self._options = spec, kernels, Attention(scale=spec.scale)
        self._compress, self._query, self.out = (context.linear(key) for key in ("compress", "query", "out"))
        self._query_norm = context.tensor("query_norm") if spec.query_rank else None
        self._latent_norm = context.tensor("latent_norm")
        self._rope_table = context.rope_table(spec.rope, spec.rope_size)
        heads = context.tensor("expand").reshape(-1, spec.key_size + spec.value_size, spec.latent_size)
        self._query_to_latent = kernels.pack_experts([kernels.pack(head[: spec.key_size].T) for head in heads])
        self._latent_to_value = kernels.pack_experts([kernels.pack(head[spec.key_size :]) for head in heads])

    def forward(self, x: Tensor, batch: Batch, cache: LayerCache, project: Project) -> Tensor:
        kernels, spec, compressed = self._kernels, self._spec, project(x, self._compress)
        if self._query_norm is not None:
            x = kernels.group_norm(compressed[:, : spec.query_rank], self._query_norm, spec.query_rank, spec.eps)
        queries = project(x, self._query).view(x.shape[0], -1, spec.key_size + spec.rope_size)
        queries, keys = kernels.linear_by_head(queries, self._query_to_latent), compressed[:, spec.query_rank :]
        rotation = Rotation(batch.positions, self._rope_table, spec.rope.interleaved)
        kernels.write_latent(cache.kv, queries, keys, batch.slots[cache.group], rotation, self._latent_norm, spec.eps)
        mixed = kernels.attention(queries, cache.kv, batch.sequences[cache.group], self._options)
        return kernels.linear_by_head(mixed, self._latent_to_value).flatten(1)
