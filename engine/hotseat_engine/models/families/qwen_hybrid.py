"""Qwen3-Next, and Qwen3.5 and 3.6. Most layers have the gated delta rule, and the rest have gated attention."""

import functools
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families import common
from hotseat_engine.models.families.hybrid import SILU, by_layer_type
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.layers import MixerSpec, MlpSpec
from hotseat_engine.spec.mlp import ExpertsSpec, SharedExpert, gated_mlp
from hotseat_engine.spec.recurrent import DeltaRuleSpec


def read_qwen3_5(config: Any) -> ModelConfig:
    return _stack(config, common.read_mlp(config))


def read_qwen3_5_moe(config: Any) -> ModelConfig:
    # Qwen3-Next has these options. For this family, implementations disagree on whether they count.
    common.require_options(config, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[[]])
    return _stack(config, _experts(config, renormalize=True))


def read_qwen3_next(config: Any) -> ModelConfig:
    dense, experts = common.read_mlp(config), _experts(config, renormalize=config.norm_topk_prob)

    def mlp_of(layer: int) -> MlpSpec:
        is_sparse = (layer + 1) % config.decoder_sparse_step == 0 and layer not in config.mlp_only_layers
        return experts if is_sparse and config.num_experts else dense

    return _stack(config, [mlp_of(layer) for layer in range(config.num_hidden_layers)], interleaved=True)


def _multimodal(read: Callable[[Any], ModelConfig], config: Any) -> ModelConfig:
    model = common.text_model(config, read, "visual")
    # Either part of the config may be the one that says so. A head that the checkpoint has counts anyway.
    return replace(model, tied_head=model.tied_head or bool(config.text_config.tie_word_embeddings))


def _stack(config: Any, mlps: MlpSpec | list[MlpSpec], interleaved: bool = False) -> ModelConfig:
    delta_rule = functools.partial(_delta_rule, interleaved=interleaved)
    mixers = by_layer_type(config, linear_attention=delta_rule, full_attention=_attention)
    model = common.llama_like(config, mixers, mlps)
    layers = (
        replace(layer, **{key: replace(norm, unit_offset=True) for key, norm in layer.norms().items()})
        for layer in model.layers
    )
    final_norm = replace(model.final_norm, unit_offset=True)
    return replace(model, layers=tuple(layers), final_norm=final_norm, skipped_modules=("mtp",))


def _attention(config: Any) -> MixerSpec:
    common.refuse_options(config, "use_sliding_window", "dual_chunk_attention_config")
    common.require_options(config, attn_output_gate=True)
    attention = common.read_attention(config, has_bias=config.attention_bias, allows_partial_rope=True)
    return replace(attention, gated=True, qk_norms=common.read_qk_norms(config, unit_offset=True))


def _delta_rule(config: Any, interleaved: bool) -> MixerSpec:
    common.require_options(config, hidden_act=SILU, output_gate_type=SILU)
    return DeltaRuleSpec(
        module="layers.{layer}.linear_attn",
        heads=config.linear_num_value_heads,
        key_heads=config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        conv_width=config.linear_conv_kernel_dim,
        norm_eps=config.rms_norm_eps,
        interleaved=interleaved,
    )


def _experts(config: Any, *, renormalize: bool) -> ExpertsSpec:
    activation, module = common.read_activation(config.hidden_act), "layers.{layer}.mlp.shared_expert"
    shared = gated_mlp(module, config.shared_expert_intermediate_size, activation)
    return ExpertsSpec(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        activation=activation,
        renormalize=renormalize,
        shared=SharedExpert(mlp=shared, gate_module=f"{module}_gate"),
    )


FAMILIES: dict[str, Callable[[Any], ModelConfig]] = {
    "qwen3_next": read_qwen3_next,
    "qwen3_5_text": read_qwen3_5,
    "qwen3_5_moe_text": read_qwen3_5_moe,
    "qwen3_5": functools.partial(_multimodal, read_qwen3_5),
    "qwen3_5_moe": functools.partial(_multimodal, read_qwen3_5_moe),
}
