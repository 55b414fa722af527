"""A model as a list of layers between an embedding and a head, in the same terms for every family."""

import math
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from hotseat_engine.api.errors import ModelError
from hotseat_engine.spec.attention import AttentionSpec
from hotseat_engine.spec.gemma4 import Gemma4LayerSpec, LayerInputsSpec
from hotseat_engine.spec.latent import LatentAttentionSpec
from hotseat_engine.spec.layers import LayerSpec, MixerSpec
from hotseat_engine.spec.norm import NormSpec
from hotseat_engine.spec.pooling import Pooling
from hotseat_engine.spec.quantization import Quantization
from hotseat_engine.spec.state import LayerState
from hotseat_engine.spec.weights import EMBEDDING, FINAL_NORM, HEAD, Segment, WeightSpec, linear

Dtype = Literal["bfloat16", "float16", "float32"]


class TransformersCode(Struct, frozen=True, kw_only=True):
    """What the trial run found out about a model that runs on the transformers back end."""

    num_parameters: int
    drops_arguments: bool
    """The model's layers pass only the mask on to attention, and no keyword arguments."""
    is_remote: bool
    """The code is the checkpoint's own, which the owner has allowed."""


class ModelConfig(Struct, frozen=True, kw_only=True):
    family: str
    vocab_size: int
    max_positions: int
    hidden_size: int
    layers: tuple[LayerSpec | Gemma4LayerSpec, ...]
    final_norm: NormSpec
    tied_head: bool
    embedding_module: str = "embed_tokens"
    head_module: str = "lm_head"
    type_embedding: str | None = None
    """A table of token types whose first row is added to every token's, in a model with no table of positions."""
    embedding_scale: float = 1.0
    soft_prompt_scale: float = 1.0
    """Multiplies a soft prompt's vectors, where the model scales its input and not its embedding."""
    positions: WeightSpec | None = None
    """A table of learned position embeddings, which are added to those of the tokens."""
    layer_inputs: LayerInputsSpec | None = None
    is_encoder: bool = False
    """The family generates no text, whatever files come with it."""
    logit_divisor: float = 1.0
    logit_soft_cap: float = 0.0
    pooling: Pooling | None = None
    """Set for an embedding model or a reranker, neither of which has the head."""
    quantization: Quantization | None = None
    transformers: TransformersCode | None = None
    """Set for a model of no native family. Its layers then give only sizes, for the memory plan and the cache."""
    skipped_modules: tuple[str, ...] = ()
    """The checkpoint's modules that text does not pass through, such as a vision tower. No other may go unread."""
    allow_pickle: bool = False
    """The owner has allowed weights that are not safetensors."""

    @property
    def native(self) -> bool:
        return self.transformers is None

    @property
    def reranks(self) -> bool:
        return self.pooling is not None and self.pooling.reranks

    @property
    def vector_size(self) -> int:
        """How many numbers an embedding model gives for a text, or a reranker for a pair."""
        assert self.pooling is not None
        if self.pooling.reranks:
            return 1
        return self.pooling.dimensions or (self.pooling.dense[-1].outputs if self.pooling.dense else self.hidden_size)

    @property
    def mixers(self) -> list[MixerSpec]:
        """Of the layers that have one."""
        return [layer.mixer for layer in self.layers if layer.mixer is not None]

    @property
    def causal(self) -> bool:
        return all(mixer.causal for mixer in self.mixers if isinstance(mixer, AttentionSpec))

    @property
    def has_window(self) -> bool:
        return any(mixer.window for mixer in self.mixers if isinstance(mixer, AttentionSpec))

    @property
    def long_rope_threshold(self) -> int | None:
        """A sequence that grows past this length must be computed again, with other RoPE frequencies."""
        ropes = (mixer.rope for mixer in self.mixers if isinstance(mixer, AttentionSpec | LatentAttentionSpec))
        return next((rope.long_threshold for rope in ropes if rope and rope.long_threshold), None)

    def states(self, tensor_size: int) -> list[LayerState | None]:
        """What each of so many ranks keeps of a sequence in each layer, with None where there is no mixer."""
        return [None if layer.mixer is None else layer.mixer.state(tensor_size) for layer in self.layers]

    def embedding(self) -> WeightSpec:
        table = self._vocabulary_matrix(EMBEDDING, self.embedding_module)
        return replace(table, quantizable=False, takes_lora=False, added_row=self.type_embedding)

    def head(self) -> WeightSpec:
        """A tied head is not loaded, but it takes LoRA like any other."""
        return self._vocabulary_matrix(HEAD, self.head_module)

    def answer_weights(self) -> list[WeightSpec]:
        """The head's rows for a reranker's answer tokens."""
        names = (self.embedding() if self.tied_head else self.head()).names
        row = WeightSpec(key="", shape=(1, self.hidden_size), names=names, has_spare_rows=True)
        tokens = self.pooling.answer_tokens if self.pooling else ()
        return [replace(row, key=f"answer.{token}", skipped_rows=token) for token in tokens]

    def weights(self) -> dict[str, WeightSpec]:
        """Every weight that the engine loads, by its key. The transformers back end loads its own."""
        if not self.native:
            return {}
        weights = [self.embedding()]
        if self.positions is not None:
            # An embedding model may allow fewer tokens than it has positions for.
            shape = (self.max_positions, self.hidden_size)
            weights.append(replace(self.positions, shape=shape, has_spare_rows=self.pooling is not None))
        if not self.tied_head and self.pooling is None:
            weights.append(self.head())
        if self.layer_inputs is not None:
            weights += self.layer_inputs.weights(self.hidden_size, len(self.layers))
        for index, layer in enumerate(self.layers):
            weights += [weight.in_layer(index) for weight in layer.weights(self.hidden_size)]
        weights.append(self.final_norm.weight(FINAL_NORM, self.hidden_size))
        if self.pooling is not None:
            weights += [weight for layer in self.pooling.dense_weights() for weight in layer] + self.answer_weights()
        return {weight.key: weight for weight in weights}

    def lora_targets(self) -> dict[str, WeightSpec]:
        """The weights that an adapter may change, by their keys."""
        return {HEAD: self.head()} | {key: weight for key, weight in self.weights().items() if weight.takes_lora}

    def num_parameters(self) -> int:
        if self.transformers is not None:
            return self.transformers.num_parameters
        return sum(weight.num_parameters for weight in self.weights().values())

    def weight_bytes(self, item_bytes: float) -> int:
        """The weights' size when loaded, if a parameter that the checkpoint does not quantize takes `item_bytes`."""
        total = self.num_parameters() * item_bytes
        if self.quantization:
            for weight in filter(self.is_quantized, self.weights().values()):
                saved = math.prod(weight.shape) * item_bytes - self.quantization.weight_bytes(weight)
                total -= weight.copies * saved
        return int(total)

    def is_quantized(self, weight: WeightSpec) -> bool:
        return self.quantization is not None and self.quantization.holds(weight)

    def activation_size(self) -> int:
        """About how many numbers each token of a step takes, in the layer that needs the most."""
        size, inputs = self.hidden_size, self.layer_inputs.activation_size(len(self.layers)) if self.layer_inputs else 0
        return inputs + max(sum(part.activation_size(size) for part in layer.parts()) for layer in self.layers)

    def rope_table_bytes(self, length: int) -> int:
        """The cosines and sines for a context of this length. Layers with equal settings share a table."""
        sizes = {(mixer.rope, mixer.head_size) for mixer in self.mixers if isinstance(mixer, AttentionSpec)}
        sizes |= {(mixer.rope, mixer.rope_size) for mixer in self.mixers if isinstance(mixer, LatentAttentionSpec)}
        width = sum(rope.rotary_size(size) for rope, size in sizes if rope is not None and self.native)
        return 4 * width * length * (2 if length > (self.long_rope_threshold or length) else 1)

    def is_valid(self) -> bool:
        has_sizes = min(len(self.mixers), self.max_positions, self.vocab_size) > 0
        return has_sizes and all(part.is_valid() for layer in self.layers for part in layer.parts())

    def _vocabulary_matrix(self, key: str, module: str) -> WeightSpec:
        return linear(key, [module], outputs=[Segment(self.vocab_size)], inputs=self.hidden_size)


def unsupported(what: str) -> ModelError:
    return ModelError("UnsupportedModel", f"The model asks for {what}, which Hotseat does not support.")
