"""Attention over keys and values, as a layer's mixer."""

from msgspec import Struct
from msgspec.structs import replace

from hotseat_engine.api.errors import ModelError
from hotseat_engine.spec.norm import NormSpec
from hotseat_engine.spec.rope import Rope
from hotseat_engine.spec.state import PagedKV
from hotseat_engine.spec.weights import Segment, WeightSpec, linear


class AttentionSpec(Struct, frozen=True, kw_only=True, tag=True):
    """Multi-head attention over a paged KV cache, with grouped queries. Ranks divide the heads."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None = None
    window: int = 0
    """How many keys a query sees, or 0 for all."""
    soft_cap: float = 0.0
    causal: bool = True
    qk_norms: tuple[NormSpec, NormSpec] | None = None
    """RMSNorm of each head's query and of its key, before RoPE."""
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

    def weights(self, hidden_size: int) -> list[WeightSpec]:
        queries, keys = self.query_segment, self.kv_segment
        qkv = linear("qkv", self.qkv_modules, outputs=[queries, keys, keys], inputs=hidden_size)
        out = linear("out", [self.out_module], outputs=hidden_size, inputs=queries)
        norms = zip(("query_norm", "key_norm"), self.qk_norms or (), strict=False)
        return [
            replace(qkv, has_bias=self.qkv_bias, transposed=self.transposed),
            replace(out, has_bias=self.out_bias, transposed=self.transposed),
            *(norm.weight(key, self.head_size) for key, norm in norms),
        ]

    def state(self, tensor_size: int) -> PagedKV:
        """What each of so many ranks keeps of a sequence."""
        kv_heads = len(self.kv_segment.units_of(0, tensor_size))
        return PagedKV(kv_heads=kv_heads, head_size=self.head_size, window=self.window)

    def activation_size(self, hidden_size: int) -> int:
        """About how many numbers each token of a step takes here, with the residual stream."""
        return 8 * hidden_size

    def is_valid(self) -> bool:
        has_heads = min(self.heads, self.kv_heads, self.head_size) > 0
        return has_heads and self.heads % self.kv_heads == 0 and self.window >= 0

    def check_tensor_size(self, size: int) -> None:
        """Raises ModelError unless so many ranks can divide the heads."""
        if self.heads % size or (self.kv_heads % size and size % self.kv_heads):
            heads = f"{self.heads} attention heads and {self.kv_heads} KV heads"
            raise ModelError("BadConfig", f"tensorParallelSize is {size}, which does not divide the model's {heads}.")
