"""Nemotron-H. Each layer is a single block: Mamba-2, attention with no RoPE, an MLP or experts."""

from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families import common
from hotseat_engine.models.families.hybrid import SILU, by_layer_type
from hotseat_engine.spec.attention import AttentionSpec
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.layers import LayerSpec
from hotseat_engine.spec.mlp import DenseMlpSpec, ExpertsSpec, LatentSpace, RouterSpec, SharedExpert
from hotseat_engine.spec.norm import NormSpec
from hotseat_engine.spec.recurrent import Mamba2Spec

# The checkpoint calls every kind of block a mixer.
_BLOCK = "layers.{layer}.mixer"


def read_nemotron_h(config: Any) -> ModelConfig:
    norm = NormSpec(module="layers.{layer}.norm", eps=config.layer_norm_epsilon)
    layers = by_layer_type(
        config,
        linear_attention=lambda config: LayerSpec(mixer_norm=norm, mixer=_mamba(config)),
        full_attention=lambda config: LayerSpec(mixer_norm=norm, mixer=_attention(config)),
        mlp=lambda config: LayerSpec(mlp_norm=norm, mlp=_mlp(config, _BLOCK, config.intermediate_size)),
        moe=lambda config: LayerSpec(mlp_norm=norm, mlp=_experts(config)),
    )
    return ModelConfig(
        family=config.model_type,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        hidden_size=config.hidden_size,
        layers=tuple(layers),
        final_norm=replace(norm, module="norm_f"),
        tied_head=bool(config.tie_word_embeddings),
        embedding_module="embeddings",
        skipped_modules=("mtp",),
    )


def _mamba(config: Any) -> Mamba2Spec:
    common.require_options(config, mamba_hidden_act=SILU)
    shortest, longest = config.time_step_limit
    return Mamba2Spec(
        module=_BLOCK,
        heads=config.mamba_num_heads,
        key_heads=config.n_groups,
        key_size=config.ssm_state_size,
        value_size=config.mamba_head_dim,
        conv_width=config.conv_kernel,
        norm_eps=config.layer_norm_epsilon,
        has_bias=config.use_bias,
        conv_bias=config.use_conv_bias,
        step_range=(float(shortest), float(longest)),
    )


def _attention(config: Any) -> AttentionSpec:
    # No Nemotron-H was trained with these options, and implementations disagree on whether they count.
    common.refuse_options(config, "attention_bias", "sliding_window")
    return AttentionSpec(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        scale=config.head_dim**-0.5,
        causal=getattr(config, "is_causal", True),
        qkv_modules=tuple(f"{_BLOCK}.{part}_proj" for part in "qkv"),
        out_module=f"{_BLOCK}.o_proj",
    )


def _mlp(config: Any, module: str, size: int) -> DenseMlpSpec:
    return DenseMlpSpec(
        intermediate_size=size,
        activation=common.read_activation(config.mlp_hidden_act),
        gated=False,
        has_bias=config.mlp_bias,
        up_modules=(f"{module}.up_proj",),
        down_module=f"{module}.down_proj",
    )


def _experts(config: Any) -> ExpertsSpec:
    common.require_options(config, n_shared_experts=1)
    shared = _mlp(config, f"{_BLOCK}.shared_experts", config.moe_shared_expert_intermediate_size)
    router = RouterSpec(
        module=f"{_BLOCK}.gate",
        sigmoid=True,
        choice_bias=f"{_BLOCK}.gate.e_score_correction_bias",
        groups=config.n_group,
        top_groups=config.topk_group,
        scale=float(config.routed_scaling_factor),
    )
    latent = None
    if size := config.moe_latent_size:
        into, out = f"{_BLOCK}.fc1_latent_proj", f"{_BLOCK}.fc2_latent_proj"
        latent = LatentSpace(size=size, in_module=into, out_module=out, has_bias=config.mlp_bias)
    return ExpertsSpec(
        num_experts=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        activation=shared.activation,
        renormalize=config.norm_topk_prob,
        gated=False,
        router=router,
        shared=SharedExpert(mlp=shared),
        latent=latent,
        experts_module=f"{_BLOCK}.experts",
    )


FAMILIES = {"nemotron_h": read_nemotron_h}
