"""Attention over keys and values, as a layer's mixer."""

from msgspec import Struct
from msgspec.structs import replace

from hotseat_engine.api.errors import ModelError
from hotseat_engine.spec.norm import NormSpec
from hotseat_engine.spec.rope import Rope
from hotseat_engine.spec.state import PagedKV, SharedKV
from hotseat_engine.spec.weights import Segment, WeightSpec, linear


class QueryScaling(Struct, frozen=True, kw_only=True):
    """The query at position p is multiplied by 1 + gain * log(1 + (p + offset) // period)."""

    gain: float
    period: int
    offset: int = 0


class RelativeBias(Struct, frozen=True, kw_only=True):
    """As in T5, each head has a learned score for each bucket of distances, half of them for keys that are ahead."""

    name: str
    buckets: int
    max_distance: int


class AttentionSpec(Struct, frozen=True, kw_only=True, tag=True):
    """Multi-head attention over a paged KV cache, with grouped queries. Ranks divide the heads."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None = None
    query_scaling: QueryScaling | None = None
    window: int = 0
    """How many keys a query sees, or 0 for all. If it is not causal, it sees as many from its own on."""
    chunked: bool = False
    """The window does not slide, but starts again at each multiple of its size."""
    soft_cap: float = 0.0
    causal: bool = True
    sinks: str | None = None
    """The name of a tensor with one more score for each head's softmax."""
    position_bias: RelativeBias | None = None
    gated: bool = False
    """The sigmoid of a gate multiplies the output. The query's module holds each head's query and gate in turn."""
    qk_norms: tuple[NormSpec, NormSpec] | None = None
    """RMSNorm of each head's query and of its key, before RoPE."""
    norms_span_heads: bool = False
    """Each of `qk_norms` takes all the heads as one vector."""
    value_norm: bool = False
    """With `qk_norms`, each head's value gets RMSNorm too, with no weight."""
    keys_as_values: bool = False
    """The values are the keys before their norm and RoPE, and have no module."""
    kv_layer: int | None = None
    """If set, there are only queries here, and they attend to the keys and values of that earlier layer."""
    qkv_bias: bool = False
    out_bias: bool = False
    qkv_modules: tuple[str, ...] = tuple(f"layers.{{layer}}.self_attn.{part}_proj" for part in "qkv")
    out_module: str = "layers.{layer}.self_attn.o_proj"
    transposed: bool = False

    @property
    def query_segment(self) -> Segment:
        return Segment(self.heads, self.head_size)

    @property
    def kv_segment(self) -> Segment:
        return Segment(self.kv_heads, self.head_size, replicated=True)

    @property
    def qkv_segments(self) -> list[Segment]:
        """Queries, gates, keys and values, as far as the layer projects them."""
        return [self.query_segment] * (1 + self.gated) + [self.kv_segment] * self._kv_projections

    def weights(self, hidden_size: int) -> list[WeightSpec]:
        modules = self.qkv_modules[: 1 + self._kv_projections]
        qkv = linear("qkv", modules, outputs=self.qkv_segments, inputs=hidden_size)
        if self.gated:
            qkv = replace(qkv, segments_per_name=(2, 1, 1)[: len(modules)], interleave=self.heads)
        out = linear("out", [self.out_module], outputs=hidden_size, inputs=self.query_segment)
        weights = [
            replace(qkv, has_bias=self.qkv_bias, transposed=self.transposed),
            replace(out, has_bias=self.out_bias, transposed=self.transposed),
            *self._norm_weights(),
        ]
        if self.sinks is not None:
            heads = Segment(self.heads)
            weights.append(WeightSpec(key="sinks", shape=(self.heads,), names=(self.sinks,), row_segments=(heads,)))
        if (bias := self.position_bias) is not None:
            weights.append(WeightSpec(key="position_bias", shape=(bias.buckets, self.heads), names=(bias.name,)))
        return weights

    def state(self, tensor_size: int) -> PagedKV | SharedKV:
        """What each of so many ranks keeps of a sequence."""
        if self.kv_layer is not None:
            return SharedKV(layer=self.kv_layer)
        kv_heads = len(self.kv_segment.units_of(0, tensor_size))
        return PagedKV(kv_heads=kv_heads, head_size=self.head_size, window=self.window)

    def activation_size(self, hidden_size: int) -> int:
        """About how many numbers each token of a step takes here, with the residual stream."""
        projected = sum(segment.size for segment in self.qkv_segments)
        return max(8 * hidden_size, 3 * hidden_size + projected + (1 + self.gated) * self.query_segment.size)

    def is_valid(self) -> bool:
        has_heads = min(self.heads, self.kv_heads, self.head_size) > 0
        has_period = self.query_scaling is None or self.query_scaling.period > 0
        return has_heads and has_period and self.heads % self.kv_heads == 0 and self.window >= 0

    def check_tensor_size(self, size: int) -> None:
        """Raises ModelError unless so many ranks can divide the heads."""
        if self.heads % size or (self.kv_heads % size and size % self.kv_heads):
            heads = f"{self.heads} attention heads and {self.kv_heads} KV heads"
            raise ModelError("BadConfig", f"tensorParallelSize is {size}, which does not divide the model's {heads}.")

    @property
    def _kv_projections(self) -> int:
        return 0 if self.kv_layer is not None else 1 if self.keys_as_values else 2

    def _norm_weights(self) -> list[WeightSpec]:
        if self.qk_norms is None:
            return []
        query, key = self.qk_norms
        norms = [("query_norm", query, self.query_segment), ("key_norm", key, self.kv_segment)]
        return [
            norm.weight(name, segment if self.norms_span_heads else self.head_size)
            for name, norm, segment in norms[: 2 if self._kv_projections else 1]
            if norm.module is not None
        ]
