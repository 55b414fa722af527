"""Granite 3, which is Llama with four multipliers, and Granite 4, in which Mamba-2 may take attention's place."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families import common
from hotseat_engine.models.families.hybrid import SILU, by_layer_type
from hotseat_engine.spec.attention import AttentionSpec
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.layers import MixerSpec, MlpSpec
from hotseat_engine.spec.mlp import DenseMlpSpec, ExpertsSpec, RouterSpec, SharedExpert, StackedExperts
from hotseat_engine.spec.recurrent import Mamba2Spec


def read_granite(config: Any) -> ModelConfig:
    mlp = replace(common.read_mlp(config), has_bias=bool(config.mlp_bias))
    return _stack(config, [_attention(config)] * config.num_hidden_layers, mlp)


def read_granite_moe(config: Any) -> ModelConfig:
    return _stack(config, [_attention(config)] * config.num_hidden_layers, _experts(config))


def read_granite_hybrid(config: Any) -> ModelConfig:
    """Every Granite 4 has this type, even one that has no experts and no Mamba-2."""
    common.require_options(config, normalization_function="rmsnorm", position_embedding_type=["rope", "nope"])
    mixers = by_layer_type(config, linear_attention=_mamba, full_attention=_hybrid_attention)
    dense = DenseMlpSpec(
        intermediate_size=config.shared_intermediate_size,
        activation=common.read_activation(config.hidden_act),
        up_modules=("layers.{layer}.shared_mlp.input_linear",),
        down_module="layers.{layer}.shared_mlp.output_linear",
    )
    mlp = replace(_experts(config), shared=SharedExpert(mlp=dense)) if config.num_local_experts else dense
    return _stack(config, mixers, mlp)


def _stack(config: Any, mixers: Sequence[MixerSpec], mlp: MlpSpec) -> ModelConfig:
    model = common.llama_like(config, mixers, mlp)
    return replace(
        model,
        layers=tuple(replace(layer, output_scale=float(config.residual_multiplier)) for layer in model.layers),
        embedding_scale=float(config.embedding_multiplier),
        soft_prompt_scale=float(config.embedding_multiplier),
        logit_divisor=float(config.logits_scaling),
    )


def _attention(config: Any) -> AttentionSpec:
    attention = common.read_attention(config, has_bias=config.attention_bias)
    return replace(attention, scale=float(config.attention_multiplier))


def _hybrid_attention(config: Any) -> MixerSpec:
    attention = _attention(config)
    return attention if config.position_embedding_type == "rope" else replace(attention, rope=None)


def _mamba(config: Any) -> MixerSpec:
    common.require_options(config, hidden_act=SILU)
    shortest, longest = config.time_step_limit or (0, math.inf)
    return Mamba2Spec(
        module="layers.{layer}.mamba",
        heads=config.mamba_n_heads,
        key_heads=config.mamba_n_groups,
        key_size=config.mamba_d_state,
        value_size=config.mamba_d_head,
        conv_width=config.mamba_d_conv,
        norm_eps=config.rms_norm_eps,
        has_bias=bool(config.mamba_proj_bias),
        conv_bias=bool(config.mamba_conv_bias),
        step_range=(float(shortest), float(longest)),
    )


def _experts(config: Any) -> ExpertsSpec:
    module = "layers.{layer}.mlp"
    return ExpertsSpec(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        activation=common.read_activation(config.hidden_act),
        renormalize=True,
        router=RouterSpec(module=f"{module}.router.layer"),
        stacked=StackedExperts(up=f"{module}.input_linear.weight", down=f"{module}.output_linear.weight"),
    )


FAMILIES = {"granite": read_granite, "granitemoe": read_granite_moe, "granitemoehybrid": read_granite_hybrid}
