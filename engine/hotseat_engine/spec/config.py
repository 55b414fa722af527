"""A model's shape and maths, the same for every family."""

import math
from typing import Literal

from msgspec import Struct

from hotseat_engine.api.errors import ModelError
from hotseat_engine.spec.state import PagedKV

Dtype = Literal["bfloat16", "float16", "float32"]
SMALLEST_GROUP = 32
"""The kernels take quantization groups of a multiple of this, or of a whole row."""


class Rope(Struct, frozen=True):
    theta: float
    factor: float = 1.0
    """Slows the rotation by this much."""
    band: tuple[float, float] | None = None
    """Llama 3's scaling: wavelengths below this band are not slowed, and those within it only in part."""
    threshold: int | None = None
    """Phi-3's scaling: a sequence that is longer than this turns all its tokens at other speeds."""
    short_factors: tuple[float, ...] = ()
    """With a threshold, how much each pair of elements is slowed in a sequence up to it."""
    long_factors: tuple[float, ...] = ()
    ramp: tuple[float, float] | None = None
    """YaRN: pairs below this range of numbers are not slowed, and those within it only in part."""
    amplitude: float = 1.0
    """Multiplies the cosines and sines."""
    share: float = 1.0
    """How much of each head is turned."""


class Mixture(Struct, frozen=True, kw_only=True):
    """Experts in place of the feed-forward block."""

    experts: int
    chosen: int
    mlp_size: int
    rescale: bool
    """The chosen experts' shares are made to add up to 1."""
    dense_layers: frozenset[int] = frozenset()


class Pooling(Struct, frozen=True, kw_only=True):
    """How an embedding model makes one vector of its tokens' states."""

    mode: Literal["mean", "first", "last", "max"]
    normalize: bool
    lower_case: bool = False
    """Texts are put in lower case. The prepared tokenizer does that."""


class Quantization(Struct, frozen=True, kw_only=True):
    """How a checkpoint's matrices are stored."""

    method: Literal["fp8", "awq", "gptq"]
    group: int = 0
    """The inputs that share a scale, or 0 for all."""
    block_rows: int = 1
    """The outputs that share a scale."""
    zero_offset: int = 0
    """GPTQ's first format stores each zero point less 1."""
    act_order: bool = False
    """A group's inputs are not neighbours."""
    floats: frozenset[str] = frozenset({"head"})
    """Our matrices that are not loaded as quantized, besides tables and routers. A guess until the weights are seen."""

    def group_of(self, inputs: int) -> int:
        return min(self.group or inputs, inputs)

    def matrix_bytes(self, outputs: int, inputs: int) -> int:
        groups = -(-inputs // self.group_of(inputs))
        if self.method == "fp8":
            return outputs * (inputs + 4 * groups)
        return outputs * (inputs // 2 + 5 * groups) + 4 * inputs * self.act_order


class ModelConfig(Struct, frozen=True, kw_only=True):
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
    windows: tuple[int, ...] = ()
    """For each layer, how many keys a query sees, or 0 for all. Empty if no layer has a window."""
    window_rope: Rope | None = None
    """For the layers that have a window, if theirs is another."""
    head_norms: bool = False
    """Each head's query and key is normalised before RoPE."""
    output_norms: bool = False
    """Each block's output is normalised before it joins the residual stream."""
    post_norm: bool = False
    """As in BERT, what is normalised also replaces the residual stream."""
    causal: bool = True
    embedding_scale: float = 1.0
    attention_cap: float = 0.0
    logit_cap: float = 0.0
    mixture: Mixture | None = None
    pooling: Pooling | None = None
    """Set for an embedding model, which has no head."""
    native: bool = True
    """False if the model runs as the code that `transformers` has for it."""
    foreign_parameters: int = 0
    """How many that code has."""
    drops_arguments: bool = False
    """Its layers pass no keyword arguments on to attention, but only the mask."""
    remote_code: bool = False
    """The code is the checkpoint's own, which the owner has allowed."""
    pickled: bool = False
    """The owner has allowed weights that are not safetensors."""
    quantization: Quantization | None = None
    position_offset: int = 0
    """RoBERTa's table of positions starts with this many unused rows, which reading the checkpoint drops."""

    def layer_states(self) -> list[PagedKV]:
        windows = self.windows or [0] * self.layers
        return [PagedKV(kv_heads=self.kv_heads, head_size=self.head_size, window=window) for window in windows]

    def has_experts(self, layer: int) -> bool:
        return self.mixture is not None and layer not in self.mixture.dense_layers

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight that the decoder loads, by our name for it."""
        hidden = self.hidden_size
        modules: dict[str, tuple[int, ...]] = {"embedding": (self.vocab_size, hidden)}
        if self.rope is None:
            modules["positions"] = (self.max_positions, hidden)
        if not self.tied_head and self.pooling is None:
            modules["head"] = (self.vocab_size, hidden)
        for layer in range(self.layers):
            modules |= {f"{layer}.{name}": shape for name, shape in self._layer_shapes(layer).items()}
        modules["final_norm"] = (hidden,)
        shapes = {}
        for path, shape in modules.items():
            shapes[f"{path}.weight"] = shape
            if path.rpartition(".")[2] in self.biased or (self.layer_norm and path.endswith("norm")):
                shapes[f"{path}.bias"] = shape[:1]
        return shapes

    def num_parameters(self) -> int:
        return sum(map(math.prod, self.weight_shapes().values())) if self.native else self.foreign_parameters

    def weight_bytes(self, item: float) -> int:
        """Their size when loaded, if one that the checkpoint does not quantize takes `item` bytes."""
        total = self.num_parameters() * item
        if self.quantization:
            for name, shape in self.weight_shapes().items():
                if self.is_quantized(name):
                    total += self.quantization.matrix_bytes(*shape) - math.prod(shape) * item
        return int(total)

    def is_quantized(self, weight: str) -> bool:
        module = weight.removesuffix(".weight")
        is_matrix = module.rpartition(".")[2] in ("qkv", "out", "up", "down", "head")
        return self.quantization is not None and is_matrix and module not in self.quantization.floats

    def matrix_shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        """The layer's linear modules, by their whole names."""
        return {f"{layer}.{name}": shape for name, shape in self._layer_shapes(layer).items() if len(shape) == 2}

    def _layer_shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        hidden = self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {
            "attention_norm": (hidden,),
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_size, hidden),
            "out": (hidden, self.heads * self.head_size),
            "mlp_norm": (hidden,),
        }
        if self.head_norms:
            shapes |= dict.fromkeys(("query_norm", "key_norm"), (self.head_size,))
        if self.output_norms:
            shapes |= dict.fromkeys(("attention_output_norm", "mlp_output_norm"), (hidden,))
        if self.mixture is None or not self.has_experts(layer):
            return shapes | {"up": (self.mlp_size * (2 if self.gated else 1), hidden), "down": (hidden, self.mlp_size)}
        shapes["router"] = (self.mixture.experts, hidden)
        for expert in range(self.mixture.experts):
            shapes[f"{expert}.up"] = (2 * self.mixture.mlp_size, hidden)
            shapes[f"{expert}.down"] = (hidden, self.mixture.mlp_size)
        return shapes


def unsupported(what: str) -> ModelError:
    return ModelError("UnsupportedModel", f"The model asks for {what}, which Hotseat does not support.")
