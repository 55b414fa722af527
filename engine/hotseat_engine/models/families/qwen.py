"""Qwen2, which biases q, k and v, and Qwen3, which normalises queries and keys."""

from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families import common
from hotseat_engine.spec.attention import AttentionSpec
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.layers import MlpSpec
from hotseat_engine.spec.mlp import ExpertsSpec


def read_qwen2(config: Any) -> ModelConfig:
    common.refuse_options(config, "dual_chunk_attention_config")
    attention = replace(common.read_attention(config), qkv_bias=True)
    return common.llama_like(config, common.with_windows(attention, config, by_layer=True), common.read_mlp(config))


def read_qwen3(config: Any) -> ModelConfig:
    mixers = common.with_windows(_qwen3_attention(config), config, by_layer=True)
    return common.llama_like(config, mixers, common.read_mlp(config))


def read_qwen3_moe(config: Any) -> ModelConfig:
    mixers, dense = common.with_windows(_qwen3_attention(config), config, by_layer=False), common.read_mlp(config)
    experts = ExpertsSpec(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        activation=dense.activation,
        renormalize=config.norm_topk_prob,
    )

    def mlp_of(layer: int) -> MlpSpec:
        is_dense = (layer + 1) % config.decoder_sparse_step or layer in config.mlp_only_layers
        return dense if is_dense or not experts.num_experts else experts

    return common.llama_like(config, mixers, [mlp_of(layer) for layer in range(config.num_hidden_layers)])


def _qwen3_attention(config: Any) -> AttentionSpec:
    common.refuse_options(config, "dual_chunk_attention_config")
    return replace(common.read_attention(config, has_bias=config.attention_bias), qk_norms=common.read_qk_norms(config))


FAMILIES = {"qwen2": read_qwen2, "qwen3": read_qwen3, "qwen3_moe": read_qwen3_moe}
