"""Gemma 4, whose layers with a window and without have heads of different sizes, and whose last may share a cache."""

from typing import Any

from msgspec.structs import asdict, replace

from hotseat_engine.models.families import common, gemma
from hotseat_engine.spec.attention import AttentionSpec
from hotseat_engine.spec.config import ModelConfig, unsupported
from hotseat_engine.spec.gemma4 import Gemma4LayerSpec, LayerInputsSpec
from hotseat_engine.spec.mlp import ExpertsSpec, RouterSpec

_OTHER_MEDIA = ("vision_tower", "vision_embedder", "embed_vision", "audio_tower", "embed_audio")


def read_gemma4_unified_text(config: Any) -> ModelConfig:
    """It has neither experts nor inputs for each layer."""
    return _stack(config, None, None)


def read_gemma4_text(config: Any) -> ModelConfig:
    experts = _experts(config) if config.enable_moe_block else None
    return _stack(config, experts, _layer_inputs(config) if config.hidden_size_per_layer_input else None)


def read_gemma4(config: Any) -> ModelConfig:
    return common.text_model(config, read_gemma4_text, *_OTHER_MEDIA)


def read_gemma4_unified(config: Any) -> ModelConfig:
    return common.text_model(config, read_gemma4_unified_text, *_OTHER_MEDIA)


def _stack(config: Any, experts: ExpertsSpec | None, inputs: LayerInputsSpec | None) -> ModelConfig:
    mixers = _mixers(config)
    model = gemma.gemma_like(config, mixers, config.rope_parameters["full_attention"], unit_offset=False)
    layers, unused = [], []
    for index, (layer, mixer) in enumerate(zip(model.layers, mixers, strict=True)):
        fields = asdict(layer)
        if mixer.kv_layer is not None:
            # Some checkpoints have these in every layer.
            unused += [f"layers.{index}.self_attn.{module}" for module in ("k_proj", "v_proj", "k_norm")]
            if config.use_double_wide_mlp:
                fields["mlp"] = replace(fields["mlp"], intermediate_size=2 * config.intermediate_size)
        layers.append(Gemma4LayerSpec(**fields, experts=experts, inputs=inputs))
    return replace(model, layers=tuple(layers), layer_inputs=inputs, skipped_modules=tuple(unused))


def _mixers(config: Any) -> list[AttentionSpec]:
    """A layer that shares a cache reads that of the last layer of its kind that has its own."""
    kinds = config.layer_types
    by_kind = {kind: _attention(config.per_layer_config[kind], kind) for kind in sorted(set(kinds))}
    own = len(kinds) - config.num_kv_shared_layers
    last = {kind: index for index, kind in enumerate(kinds) if index < own}
    if missing := by_kind.keys() - last.keys():
        raise ValueError(f"num_kv_shared_layers leaves no {min(missing)} layer with keys and values to share")
    return [replace(by_kind[kind], kv_layer=None if index < own else last[kind]) for index, kind in enumerate(kinds)]


def _attention(config: Any, kind: str) -> AttentionSpec:
    """`config` is that of the layers of this kind."""
    if kind not in ("full_attention", "sliding_attention"):
        raise unsupported(f"{kind} layers")
    common.refuse_options(config, "skip", "attn_logit_softcapping")
    rope, slides = config.rope_parameters[kind], kind == "sliding_attention"
    proportional = rope.get("rope_type") == "proportional"
    return replace(
        common.read_attention(config, has_bias=config.attention_bias, rope=rope, allows_partial_rope=proportional),
        scale=1.0,
        window=(config.sliding_window or 0) if slides else 0,
        # With use_bidirectional_attention set to "vision", only an image's tokens see ahead.
        causal=getattr(config, "is_causal", True),
        qk_norms=common.read_qk_norms(config),
        value_norm=True,
        keys_as_values=config.attention_k_eq_v and not slides,
    )


def _experts(config: Any) -> ExpertsSpec:
    if not (config.num_experts and config.top_k_experts and config.moe_intermediate_size):
        raise ValueError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
    router = "layers.{layer}.router"
    return ExpertsSpec(
        num_experts=config.num_experts,
        top_k=config.top_k_experts,
        intermediate_size=config.moe_intermediate_size,
        activation=common.read_activation(config.hidden_activation),
        renormalize=True,
        router=RouterSpec(module=f"{router}.proj", expert_scales=f"{router}.per_expert_scale"),
        experts_module="layers.{layer}.experts",
    )


def _layer_inputs(config: Any) -> LayerInputsSpec:
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise unsupported("a vocab_size_per_layer_input below its vocab_size")
    return LayerInputsSpec(
        size=config.hidden_size_per_layer_input,
        vocab_size=config.vocab_size_per_layer_input,
        eps=config.rms_norm_eps,
        activation=common.read_activation(config.hidden_activation),
    )


FAMILIES = {
    "gemma4": read_gemma4,
    "gemma4_text": read_gemma4_text,
    "gemma4_unified": read_gemma4_unified,
    "gemma4_unified_text": read_gemma4_unified_text,
}
