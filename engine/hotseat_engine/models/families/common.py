"""Reads the options that many families share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families.rope import read_rope
from hotseat_engine.spec.attention import AttentionSpec
from hotseat_engine.spec.config import ModelConfig, unsupported
from hotseat_engine.spec.layers import LayerSpec, MixerSpec, MlpSpec
from hotseat_engine.spec.mlp import Activation, DenseMlpSpec
from hotseat_engine.spec.norm import NormSpec

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}


def read_activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise unsupported(f"the activation {name}")
    return _ACTIVATIONS[name]


def refuse_options(config: Any, *options: str) -> None:
    for option in options:
        if getattr(config, option, None):
            raise unsupported(option)


def require_options(config: Any, **values: object) -> None:
    """Each of these options must have this value, or one of a list of them, if the config sets it."""
    for option, value in values.items():
        found = getattr(config, option, None)
        if found is not None and found not in (value if isinstance(value, list) else [value]):
            raise unsupported(f"{option} {found}")


def read_attention(
    config: Any, *, has_bias: bool = False, rope: Mapping[str, Any] | None = None, allows_partial_rope: bool = False
) -> AttentionSpec:
    """Attention as Llama has it. `rope` takes the place of the config's rope_parameters."""
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = rope or config.rope_parameters
    if not allows_partial_rope and rope.get("partial_rotary_factor") not in (None, 1):
        raise unsupported("partial_rotary_factor")
    return AttentionSpec(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        scale=head_size**-0.5,
        rope=read_rope(rope, head_size, config.max_position_embeddings),
        causal=getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False),
        qkv_bias=bool(has_bias),
        out_bias=bool(has_bias),
    )


def with_windows(attention: AttentionSpec, config: Any, *, by_layer: bool) -> list[AttentionSpec]:
    """The attention of each layer. If `by_layer`, layer_types says which have the sliding window, and else all do."""
    kinds = config.layer_types if by_layer else ["sliding_attention"] * config.num_hidden_layers
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise unsupported(f"{min(others)} layers")
    windowed = replace(attention, window=config.sliding_window or 0)
    return [windowed if kind == "sliding_attention" else attention for kind in kinds]


def read_qk_norms(config: Any, *, unit_offset: bool = False) -> tuple[NormSpec, NormSpec]:
    query = NormSpec(module="layers.{layer}.self_attn.q_norm", eps=config.rms_norm_eps, unit_offset=unit_offset)
    return query, replace(query, module="layers.{layer}.self_attn.k_norm")


def read_mlp(config: Any) -> DenseMlpSpec:
    return DenseMlpSpec(intermediate_size=config.intermediate_size, activation=read_activation(config.hidden_act))


def llama_like(
    config: Any, mixers: Sequence[MixerSpec], mlps: MlpSpec | list[MlpSpec], rope: Mapping[str, Any] | None = None
) -> ModelConfig:
    """A decoder with an RMSNorm before each block. `mlps` is a list with one for each layer, or the one for all."""
    mixer_norm = NormSpec(module="layers.{layer}.input_layernorm", eps=config.rms_norm_eps)
    mlp_norm = replace(mixer_norm, module="layers.{layer}.post_attention_layernorm")
    blocks = zip(mixers, mlps if isinstance(mlps, list) else [mlps] * config.num_hidden_layers, strict=True)
    layers = (LayerSpec(mixer_norm=mixer_norm, mixer=mixer, mlp_norm=mlp_norm, mlp=mlp) for mixer, mlp in blocks)
    rope, positions = rope or config.rope_parameters, config.max_position_embeddings
    if rope.get("rope_type") == "yarn":
        # Qwen's instructions for a longer context add the scaling, and leave the limit as it was.
        positions = max(positions, int(rope["original_max_position_embeddings"] * (rope["factor"] or 1)))
    return ModelConfig(
        family=config.model_type,
        vocab_size=config.vocab_size,
        max_positions=positions,
        hidden_size=config.hidden_size,
        layers=tuple(layers),
        final_norm=replace(mixer_norm, module="norm"),
        tied_head=bool(getattr(config, "tie_word_embeddings", False)),
    )


def text_model(config: Any, read: Callable[[Any], ModelConfig], *skipped_modules: str) -> ModelConfig:
    """The text model of a multimodal checkpoint, whose other modules are skipped. `read` takes its text_config."""
    model = read(config.text_config)
    return replace(
        model,
        family=config.model_type,
        tied_head=bool(getattr(config, "tie_word_embeddings", model.tied_head)),
        skipped_modules=model.skipped_modules + skipped_modules,
    )
