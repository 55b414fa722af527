"""DeepSeek-V3, whose architecture Kimi-K2 has too: latent attention, and experts chosen by sigmoids in groups."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families import common
from hotseat_engine.models.families.rope import read_rope, yarn_score_factor
from hotseat_engine.spec.config import ModelConfig, unsupported
from hotseat_engine.spec.latent import LatentAttentionSpec
from hotseat_engine.spec.layers import MixerSpec
from hotseat_engine.spec.mlp import ExpertsSpec, RouterSpec, SharedExpert, gated_mlp

# The norms within attention do not take rms_norm_eps.
_LATENT_EPS = 1e-6


def read_deepseek_v3(config: Any) -> ModelConfig:
    return deepseek_like(config, read_latent_attention(config), dense_layers=range(config.first_k_dense_replace or 0))


def read_latent_attention(config: Any) -> LatentAttentionSpec:
    rope, rope_size = config.rope_parameters, config.qk_rope_head_dim
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise unsupported("partial_rotary_factor")
    common.require_options(config, is_causal=True)
    return LatentAttentionSpec(
        heads=config.num_attention_heads,
        latent_size=config.kv_lora_rank,
        key_size=config.qk_nope_head_dim,
        rope_size=rope_size,
        value_size=config.v_head_dim,
        query_rank=config.q_lora_rank or 0,
        scale=(config.qk_nope_head_dim + rope_size) ** -0.5 * yarn_score_factor(rope),
        rope=read_rope(rope, rope_size, config.max_position_embeddings, interleaved=bool(config.rope_interleave)),
        eps=_LATENT_EPS,
        has_bias=bool(config.attention_bias),
    )


def deepseek_like(config: Any, mixer: MixerSpec, *, dense_layers: Sequence[int]) -> ModelConfig:
    """A decoder with DeepSeek-V3's experts in all but `dense_layers`."""
    count, dense, experts = config.num_hidden_layers, common.read_mlp(config), _read_experts(config)
    mlps = [dense if layer in dense_layers else experts for layer in range(count)]
    # The layers for multi-token prediction are numbered on from the model's own. They only propose draft tokens.
    predictors = range(count, count + (getattr(config, "num_nextn_predict_layers", 0) or 0))
    model = common.llama_like(config, [mixer] * count, mlps)
    return replace(model, skipped_modules=tuple(f"layers.{layer}" for layer in predictors))


def _read_experts(config: Any) -> ExpertsSpec:
    # The publishers' own code has these options, and `transformers` takes them to have these values.
    common.require_options(config, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    activation = common.read_activation(config.hidden_act)
    shared_size = config.moe_intermediate_size * config.n_shared_experts
    shared = SharedExpert(mlp=gated_mlp("layers.{layer}.mlp.shared_experts", shared_size, activation))
    router = RouterSpec(
        sigmoid=True,
        choice_bias="layers.{layer}.mlp.gate.e_score_correction_bias",
        groups=config.n_group or 1,
        top_groups=config.topk_group or 1,
        scale=float(config.routed_scaling_factor),
    )
    return ExpertsSpec(
        num_experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        activation=activation,
        renormalize=bool(config.norm_topk_prob),
        router=router,
        shared=shared if shared_size else None,
    )


FAMILIES = {"deepseek_v3": read_deepseek_v3}
