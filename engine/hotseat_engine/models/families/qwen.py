"""Qwen2, which biases q, k and v, and Qwen3, which normalises queries and keys.

The text model of a Qwen-VL is one of these. Its RoPE has three axes, on all of which a text's token has one position.
"""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families import common
from hotseat_engine.spec.attention import AttentionSpec
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.layers import MlpSpec
from hotseat_engine.spec.mlp import ExpertsSpec, StackedExperts


def read_qwen2(config: Any) -> ModelConfig:
    common.refuse_options(config, "dual_chunk_attention_config")
    attention = replace(common.read_attention(config), qkv_bias=True)
    return common.llama_like(config, common.with_windows(attention, config, by_layer=True), common.read_mlp(config))


def read_qwen3(config: Any) -> ModelConfig:
    mixers = common.with_windows(_qwen3_attention(config), config, by_layer=True)
    return common.llama_like(config, mixers, common.read_mlp(config))


def read_qwen3_moe(config: Any) -> ModelConfig:
    return _with_experts(config, renormalize=config.norm_topk_prob)


def read_qwen2_vl(config: Any) -> ModelConfig:
    return _without_vision(config, read_qwen2)


def read_qwen3_vl(config: Any) -> ModelConfig:
    def read_text(text: Any) -> ModelConfig:
        return common.llama_like(text, [_qwen3_attention(text)] * text.num_hidden_layers, common.read_mlp(text))

    return _without_vision(config, read_text)


def read_qwen3_vl_moe(config: Any) -> ModelConfig:
    def read_text(text: Any) -> ModelConfig:
        # `transformers` ignores this option here, and other engines do not.
        common.require_options(text, norm_topk_prob=True)
        module = "layers.{layer}.mlp.experts"
        stacked = StackedExperts(up=f"{module}.gate_up_proj", down=f"{module}.down_proj", transposed=True)
        return _with_experts(text, renormalize=True, stacked=stacked)

    return _without_vision(config, read_text)


def _without_vision(config: Any, read_text: Callable[[Any], ModelConfig]) -> ModelConfig:
    # An old config has the text model's options at its top level, where those that `transformers` lacks stay.
    common.refuse_options(config, "dual_chunk_attention_config")
    return common.text_model(config, read_text, "visual")


def _with_experts(config: Any, *, renormalize: bool, stacked: StackedExperts | None = None) -> ModelConfig:
    mixers, dense = common.with_windows(_qwen3_attention(config), config, by_layer=False), common.read_mlp(config)
    experts = ExpertsSpec(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        activation=dense.activation,
        renormalize=renormalize,
        stacked=stacked,
    )

    def mlp_of(layer: int) -> MlpSpec:
        is_dense = (layer + 1) % config.decoder_sparse_step or layer in config.mlp_only_layers
        return dense if is_dense or not experts.num_experts else experts

    return common.llama_like(config, mixers, [mlp_of(layer) for layer in range(config.num_hidden_layers)])


def _qwen3_attention(config: Any) -> AttentionSpec:
    common.refuse_options(config, "dual_chunk_attention_config")
    return replace(common.read_attention(config, has_bias=config.attention_bias), qk_norms=common.read_qk_norms(config))


FAMILIES = {
    "qwen2": read_qwen2,
    "qwen3": read_qwen3,
    "qwen3_moe": read_qwen3_moe,
    "qwen2_vl": read_qwen2_vl,
    "qwen2_5_vl": read_qwen2_vl,
    "qwen3_vl": read_qwen3_vl,
    "qwen3_vl_moe": read_qwen3_vl_moe,
}
