"""A layer and its parts: a mixer, which exchanges information between tokens, an MLP, and norms.

Each part declares its weights. Its `*_module` fields are what a checkpoint calls them, by default as Llama's does.
A new kind of part is a class here, named in `MixerSpec` or `MlpSpec`, and a file in `models/layers` that runs it.
"""

from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from hotseat_engine.api.errors import ModelError
from hotseat_engine.spec.state import PagedKV
from hotseat_engine.spec.weights import Segment, WeightSpec, linear

Activation = Literal["silu", "gelu", "gelu_tanh"]


class NormSpec(Struct, frozen=True, kw_only=True):
    module: str
    eps: float
    layer_norm: bool = False
    """It is LayerNorm with a bias, and not RMSNorm."""
    unit_offset: bool = False
    """As in Gemma, the checkpoint stores the weight's distance from 1."""

    def weight(self, key: str, size: int) -> WeightSpec:
        names = (f"{self.module}.weight",)
        return WeightSpec(key=key, shape=(size,), names=names, has_bias=self.layer_norm, unit_offset=self.unit_offset)


class Rope(Struct, frozen=True):
    """Rotary position embeddings."""

    theta: float
    partial_rotary_factor: float = 1.0
    """The fraction of each head that is rotated."""
    factor: float = 1.0
    """Divides the frequencies."""
    wavelength_band: tuple[float, float] | None = None
    """Llama 3's scaling: wavelengths below this band are not scaled, and those within it only in part."""
    yarn_ramp: tuple[float, float] | None = None
    """YaRN: pairs of elements whose index is below this range are not scaled, and those within it only in part."""
    long_threshold: int | None = None
    """Long RoPE: a sequence of more tokens than this uses `long_factors` for all of them, and else `short_factors`."""
    short_factors: tuple[float, ...] = ()
    """For each pair of elements, what divides its frequency."""
    long_factors: tuple[float, ...] = ()
    attention_factor: float = 1.0
    """Multiplies the cosines and sines."""

    def rotary_size(self, head_size: int) -> int:
        return int(head_size * self.partial_rotary_factor)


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


class DenseMlpSpec(Struct, frozen=True, kw_only=True, tag=True):
    """Ranks divide the intermediate size."""

    intermediate_size: int
    activation: Activation
    gated: bool = True
    has_bias: bool = False
    up_modules: tuple[str, ...] = ("layers.{layer}.mlp.gate_proj", "layers.{layer}.mlp.up_proj")
    down_module: str = "layers.{layer}.mlp.down_proj"
    transposed: bool = False

    def weights(self, hidden_size: int) -> list[WeightSpec]:
        inner = Segment(self.intermediate_size)
        up = linear("up", self.up_modules, outputs=[inner] * (2 if self.gated else 1), inputs=hidden_size)
        down = linear("down", [self.down_module], outputs=hidden_size, inputs=inner)
        return [replace(weight, has_bias=self.has_bias, transposed=self.transposed) for weight in (up, down)]

    def activation_size(self, hidden_size: int) -> int:
        return 3 * self.intermediate_size

    def is_valid(self) -> bool:
        return True


class ExpertsSpec(Struct, frozen=True, kw_only=True, tag=True):
    """A mixture of gated MLPs, of which a router picks `top_k` for each token. Ranks divide every expert."""

    num_experts: int
    top_k: int
    intermediate_size: int
    activation: Activation
    renormalize: bool
    """The routing weights of a token's experts are scaled to add up to 1."""
    router_module: str = "layers.{layer}.mlp.gate"
    experts_module: str = "layers.{layer}.mlp.experts"

    def weights(self, hidden_size: int) -> list[WeightSpec]:
        inner, prefix = Segment(self.intermediate_size), self.experts_module
        gate_name, up_name, down_name = (f"{prefix}.{{expert}}.{part}_proj" for part in ("gate", "up", "down"))
        router = linear("router", [self.router_module], outputs=self.num_experts, inputs=hidden_size)
        up = linear("up", [gate_name, up_name], outputs=[inner, inner], inputs=hidden_size)
        down = linear("down", [down_name], outputs=hidden_size, inputs=inner)
        return [
            # Rounding the router would save little, and its choices are close.
            replace(router, quantizable=False, takes_int8=False),
            replace(up, experts=self.num_experts, stacked_name=f"{prefix}.gate_up_proj", takes_lora=False),
            replace(down, experts=self.num_experts, stacked_name=f"{prefix}.down_proj", takes_lora=False),
        ]

    def activation_size(self, hidden_size: int) -> int:
        return 3 * self.top_k * (self.intermediate_size + hidden_size)

    def is_valid(self) -> bool:
        return 0 < self.top_k <= self.num_experts


# These are unions of tagged classes, since a config travels between processes as msgpack. Every mixer has the methods
# of AttentionSpec, and its `causal`, `window` and `rope`.
MixerSpec: TypeAlias = AttentionSpec
MlpSpec: TypeAlias = DenseMlpSpec | ExpertsSpec


class LayerSpec(Struct, frozen=True, kw_only=True):
    """Each of the two blocks normalises its input, and may normalise its output before the residual stream gets it."""

    mixer_norm: NormSpec
    mixer: MixerSpec
    mlp_norm: NormSpec
    mlp: MlpSpec
    mixer_output_norm: NormSpec | None = None
    mlp_output_norm: NormSpec | None = None

    def norms(self) -> dict[str, NormSpec]:
        """By the keys of their weights."""
        norms = {
            "mixer_norm": self.mixer_norm,
            "mixer_output_norm": self.mixer_output_norm,
            "mlp_norm": self.mlp_norm,
            "mlp_output_norm": self.mlp_output_norm,
        }
        return {key: norm for key, norm in norms.items() if norm is not None}

    def weights(self, hidden_size: int) -> list[WeightSpec]:
        norms = [norm.weight(key, hidden_size) for key, norm in self.norms().items()]
        return [*norms, *self.mixer.weights(hidden_size), *self.mlp.weights(hidden_size)]
