"""Llama, and the families that differ from it in a detail or two."""

from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families.common import (
    read_activation,
    read_attention,
    read_mlp,
    stack_like_llama,
    with_windows,
)
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.layers import ExpertsSpec


def read_llama(config: Any) -> ModelConfig:
    mixers = [read_attention(config, has_bias=config.attention_bias)] * config.num_hidden_layers
    return stack_like_llama(config, mixers, replace(read_mlp(config), has_bias=bool(config.mlp_bias)))


def read_mistral(config: Any) -> ModelConfig:
    mixers = with_windows(read_attention(config), config, by_layer=bool(getattr(config, "layer_types", None)))
    return stack_like_llama(config, mixers, read_mlp(config))


def read_mixtral(config: Any) -> ModelConfig:
    experts = ExpertsSpec(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        activation=read_activation(config.hidden_act),
        renormalize=True,
    )
    return stack_like_llama(config, with_windows(read_attention(config), config, by_layer=False), experts)


def read_phi3(config: Any) -> ModelConfig:
    """Its checkpoints have q, k and v in one tensor, and gate and up in another."""
    attention = read_attention(config, allows_partial_rope=True)
    attention = replace(attention, qkv_modules=("layers.{layer}.self_attn.qkv_proj",))
    mlp = replace(read_mlp(config), up_modules=("layers.{layer}.mlp.gate_up_proj",))
    return stack_like_llama(config, with_windows(attention, config, by_layer=False), mlp)
