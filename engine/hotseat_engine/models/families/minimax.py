"""MiniMax-M2, whose norms of queries and keys span all heads, and whose experts are chosen by sigmoids."""

from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families import common
from hotseat_engine.spec.config import ModelConfig, unsupported
from hotseat_engine.spec.mlp import ExpertsSpec, RouterSpec

# These are in the published configs, or read by the makers' code. `transformers` has the maths only for these values.
_FIXED_OPTIONS = {
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "routed_scaling_factor": 1,
    "layernorm_full_attention_beta": 1,
    "layernorm_mlp_beta": 1,
}


def read_minimax_m2(config: Any) -> ModelConfig:
    common.require_options(config, **_FIXED_OPTIONS)
    common.refuse_options(config, "shared_intermediate_size", "attention_bias", "sliding_window")
    if set(getattr(config, "attn_type_list", None) or ()) - {1}:
        raise unsupported("linear attention (attn_type_list)")
    attention = common.read_attention(config, allows_partial_rope=True)
    attention = replace(attention, qk_norms=common.read_qk_norms(config), norms_span_heads=True)
    experts = ExpertsSpec(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        activation=common.read_activation(config.hidden_act),
        renormalize=True,
        router=RouterSpec(sigmoid=True, choice_bias="layers.{layer}.mlp.e_score_correction_bias"),
    )
    count = config.num_hidden_layers
    # Layers that predict further tokens may follow the model's own.
    predictors = tuple(f"layers.{count + index}" for index in range(getattr(config, "num_mtp_modules", None) or 0))
    return replace(common.llama_like(config, [attention] * count, experts), skipped_modules=predictors)


FAMILIES = {"minimax_m2": read_minimax_m2}
