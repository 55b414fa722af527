"""Multi-head latent attention, as a layer's mixer."""

from msgspec import Struct
from msgspec.structs import replace

from hotseat_engine.api.errors import ModelError
from hotseat_engine.spec.norm import NormSpec
from hotseat_engine.spec.rope import Rope
from hotseat_engine.spec.state import PagedKV
from hotseat_engine.spec.weights import Segment, WeightSpec, linear

_MODULE = "layers.{layer}.self_attn"


class LatentAttentionSpec(Struct, frozen=True, kw_only=True, tag=True):
    """Every head's key and value are linear in one latent vector of the token, and the cache holds only that vector.

    A key ends with a rotated part that all heads share, which is cached too. Ranks divide the heads, and each keeps
    the whole cache.
    """

    heads: int
    latent_size: int
    key_size: int
    """Of the part of a head's key that comes from the latent vector. A query has as much, and then its rotated part."""
    rope_size: int
    value_size: int
    query_rank: int
    """If not 0, the queries are also made from a normalised vector of this size."""
    scale: float
    rope: Rope
    eps: float
    has_bias: bool = False
    """Only the projections from and to the residual stream have one, and never that of full-rank queries."""

    @property
    def cached_size(self) -> int:
        return self.latent_size + self.rope_size

    def weights(self, hidden_size: int) -> list[WeightSpec]:
        def by_head(size: int) -> Segment:
            return Segment(self.heads, size)

        compressed = {f"{_MODULE}.q_a_proj": self.query_rank, f"{_MODULE}.kv_a_proj_with_mqa": self.cached_size}
        whole = {module: Segment(1, size, replicated=True) for module, size in compressed.items() if size}
        compress = linear("compress", list(whole), outputs=list(whole.values()), inputs=hidden_size)
        query_module = f"{_MODULE}.q_b_proj" if self.query_rank else f"{_MODULE}.q_proj"
        queries, expanded = by_head(self.key_size + self.rope_size), by_head(self.key_size + self.value_size)
        expand = linear("expand", [f"{_MODULE}.kv_b_proj"], outputs=[expanded], inputs=self.latent_size)
        out = linear("out", [f"{_MODULE}.o_proj"], outputs=hidden_size, inputs=by_head(self.value_size))
        norms = (("query_norm", "q_a_layernorm", self.query_rank), ("latent_norm", "kv_a_layernorm", self.latent_size))
        return [
            replace(compress, has_bias=self.has_bias),
            linear("query", [query_module], outputs=[queries], inputs=self.query_rank or hidden_size),
            # This one is never applied as a linear layer: it is cut by head, and its part for keys is transposed.
            replace(expand, quantizable=False, takes_int8=False, takes_lora=False),
            replace(out, has_bias=self.has_bias),
            *(
                NormSpec(module=f"{_MODULE}.{name}", eps=self.eps).weight(key, size)
                for key, name, size in norms
                if size
            ),
        ]

    def state(self, tensor_size: int) -> PagedKV:
        return PagedKV(kv_heads=1, head_size=self.cached_size, latent_size=self.latent_size)

    def activation_size(self, hidden_size: int) -> int:
        each_head = self.key_size + self.value_size + 2 * self.cached_size
        return 4 * hidden_size + 2 * self.query_rank + self.cached_size + self.heads * each_head

    def is_valid(self) -> bool:
        return (
            min(self.heads, self.latent_size, self.key_size, self.rope_size, self.value_size, self.query_rank + 1) > 0
        )

    def check_tensor_size(self, size: int) -> None:
        if self.heads % size:
            heads = f"{self.heads} attention heads"
            raise ModelError("BadConfig", f"tensorParallelSize is {size}, which does not divide the model's {heads}.")
