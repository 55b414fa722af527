"""Llama, and the families that differ from it in a detail or two."""

from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families import common
from hotseat_engine.models.families.rope import take_key
from hotseat_engine.spec.attention import QueryScaling
from hotseat_engine.spec.config import ModelConfig, unsupported
from hotseat_engine.spec.mlp import ExpertsSpec


def read_llama(config: Any) -> ModelConfig:
    mixers = [common.read_attention(config, has_bias=config.attention_bias)] * config.num_hidden_layers
    return common.llama_like(config, mixers, replace(common.read_mlp(config), has_bias=bool(config.mlp_bias)))


def read_mistral(config: Any) -> ModelConfig:
    by_layer = bool(getattr(config, "layer_types", None))
    mixers = common.with_windows(common.read_attention(config), config, by_layer=by_layer)
    return common.llama_like(config, mixers, common.read_mlp(config))


def read_ministral3(config: Any) -> ModelConfig:
    """Its queries grow with their position, once that is past the trained context."""
    # With a window, `transformers` ignores this field here, and other implementations do not.
    if config.sliding_window:
        common.refuse_options(config, "layer_types")
    gain, rope = take_key(config.rope_parameters, "llama_4_scaling_beta")
    scaling = QueryScaling(gain=gain, period=rope["original_max_position_embeddings"]) if gain else None
    attention = replace(common.read_attention(config, rope=rope), query_scaling=scaling)
    return common.llama_like(config, common.with_windows(attention, config, by_layer=False), common.read_mlp(config))


def read_mistral3(config: Any) -> ModelConfig:
    readers, kind = {"mistral": read_mistral, "ministral3": read_ministral3}, config.text_config.model_type
    if kind not in readers:
        raise unsupported(f"a text model of type {kind}")
    return common.text_model(config, readers[kind], "vision_tower", "multi_modal_projector")


def read_mixtral(config: Any) -> ModelConfig:
    experts = ExpertsSpec(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        activation=common.read_activation(config.hidden_act),
        renormalize=True,
    )
    mixers = common.with_windows(common.read_attention(config), config, by_layer=False)
    return common.llama_like(config, mixers, experts)


def read_phi3(config: Any) -> ModelConfig:
    """Its checkpoints have q, k and v in one tensor, and gate and up in another."""
    attention = common.read_attention(config, allows_partial_rope=True)
    attention = replace(attention, qkv_modules=("layers.{layer}.self_attn.qkv_proj",))
    mlp = replace(common.read_mlp(config), up_modules=("layers.{layer}.mlp.gate_up_proj",))
    return common.llama_like(config, common.with_windows(attention, config, by_layer=False), mlp)


FAMILIES = {
    "llama": read_llama,
    "mistral": read_mistral,
    "mistral3": read_mistral3,
    "ministral3": read_ministral3,
    "mixtral": read_mixtral,
    "phi3": read_phi3,
}
