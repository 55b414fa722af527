"""A decoder's shape and maths, the same for every family."""

import math
from typing import Literal

from msgspec import Struct

Dtype = Literal["bfloat16", "float16", "float32"]


class Rope(Struct, frozen=True):
    theta: float
    factor: float = 1.0
    """Slows the rotation by this much."""
    band: tuple[float, float] | None = None
    """Llama 3's scaling: wavelengths below this band are not slowed, and those within it only in part."""


class DecoderConfig(Struct, frozen=True, kw_only=True):
    family: str
    vocab_size: int
    max_positions: int
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_size: int
    activation: Literal["silu", "gelu", "gelu_tanh"]
    gated: bool
    layer_norm: bool
    """LayerNorm with a bias, not RMSNorm."""
    norm_eps: float
    rope: Rope | None
    """None means learned position embeddings."""
    attention_scale: float
    biased: frozenset[str]
    """Which of qkv, out, up and down have a bias."""
    tied_head: bool

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight that the decoder loads, by our name for it."""
        hidden = self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {"embedding.weight": (self.vocab_size, hidden)}
        if self.rope is None:
            shapes["positions.weight"] = (self.max_positions, hidden)
        if not self.tied_head:
            shapes["head.weight"] = (self.vocab_size, hidden)
        layer: dict[str, tuple[int, ...]] = {
            "attention_norm": (hidden,),
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_size, hidden),
            "out": (hidden, self.heads * self.head_size),
            "mlp_norm": (hidden,),
            "up": (self.mlp_size * (2 if self.gated else 1), hidden),
            "down": (hidden, self.mlp_size),
        }
        modules = [(f"{index}.{name}", name, shape) for index in range(self.layers) for name, shape in layer.items()]
        for path, name, shape in [*modules, ("final_norm", "final_norm", (hidden,))]:
            shapes[f"{path}.weight"] = shape
            if name in self.biased or (self.layer_norm and name.endswith("norm")):
                shapes[f"{path}.bias"] = shape[:1]
        return shapes

    def num_parameters(self) -> int:
        return sum(map(math.prod, self.weight_shapes().values()))
