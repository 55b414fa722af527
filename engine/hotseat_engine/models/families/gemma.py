"""Gemma 2 and 3, which also normalise each block's output, and have a sliding window in some layers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families import common
from hotseat_engine.spec.attention import AttentionSpec
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.mlp import DenseMlpSpec
from hotseat_engine.spec.norm import NormSpec


def read_gemma2(config: Any) -> ModelConfig:
    return gemma_like(config, common.with_windows(_attention(config), config, by_layer=True))


def read_gemma3_text(config: Any) -> ModelConfig:
    # No Gemma 3 was trained with this option, and implementations disagree on whether it counts.
    common.refuse_options(config, "attn_logit_softcapping")
    ropes = config.rope_parameters
    window_rope = _attention(config, ropes["sliding_attention"]).rope
    qk_norms = common.read_qk_norms(config, unit_offset=True)
    attention = replace(_attention(config, ropes["full_attention"]), qk_norms=qk_norms)
    mixers = common.with_windows(attention, config, by_layer=True)
    mixers = [replace(mixer, rope=window_rope) if mixer.window else mixer for mixer in mixers]
    if config.use_bidirectional_attention:
        # In EmbeddingGemma the config counts the keys on one side, without the query's own.
        mixers = [replace(mixer, window=mixer.window + 1) if mixer.window else mixer for mixer in mixers]
    return gemma_like(config, mixers, ropes["full_attention"])


def read_gemma3(config: Any) -> ModelConfig:
    return common.text_model(config, read_gemma3_text, "vision_tower", "multi_modal_projector")


def _attention(config: Any, rope: Mapping[str, Any] | None = None) -> AttentionSpec:
    attention = common.read_attention(config, has_bias=config.attention_bias, rope=rope)
    return replace(attention, scale=config.query_pre_attn_scalar**-0.5, soft_cap=config.attn_logit_softcapping or 0.0)


def gemma_like(
    config: Any, mixers: Sequence[AttentionSpec], rope: Mapping[str, Any] | None = None, *, unit_offset: bool = True
) -> ModelConfig:
    def norm(module: str) -> NormSpec:
        return NormSpec(module=module, eps=config.rms_norm_eps, unit_offset=unit_offset)

    norms = {
        "mixer_norm": norm("layers.{layer}.input_layernorm"),
        "mixer_output_norm": norm("layers.{layer}.post_attention_layernorm"),
        "mlp_norm": norm("layers.{layer}.pre_feedforward_layernorm"),
        "mlp_output_norm": norm("layers.{layer}.post_feedforward_layernorm"),
    }
    activation = common.read_activation(config.hidden_activation)
    mlp = DenseMlpSpec(intermediate_size=config.intermediate_size, activation=activation)
    model = common.llama_like(config, mixers, mlp, rope)
    return replace(
        model,
        layers=tuple(replace(layer, **norms) for layer in model.layers),
        final_norm=norm("norm"),
        embedding_scale=math.sqrt(config.hidden_size),
        logit_soft_cap=config.final_logit_softcapping or 0.0,
    )


FAMILIES = {"gemma2": read_gemma2, "gemma3_text": read_gemma3_text, "gemma3": read_gemma3}
