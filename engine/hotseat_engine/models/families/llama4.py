"""Llama 4, in which most layers attend within chunks, and the others to all tokens and without RoPE."""

from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families import common
from hotseat_engine.spec.attention import AttentionSpec, QueryScaling
from hotseat_engine.spec.config import ModelConfig, unsupported
from hotseat_engine.spec.layers import MlpSpec
from hotseat_engine.spec.mlp import ExpertsSpec, RouterSpec, SharedExpert, StackedExperts, gated_mlp
from hotseat_engine.spec.norm import NormSpec

_MLP = "layers.{layer}.feed_forward"


def read_llama4_text(config: Any) -> ModelConfig:
    activation, layers = common.read_activation(config.hidden_act), range(config.num_hidden_layers)
    dense = gated_mlp(_MLP, config.intermediate_size_mlp, activation)
    experts = ExpertsSpec(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        activation=activation,
        renormalize=False,
        router=RouterSpec(module=f"{_MLP}.router", sigmoid=True, weights_inputs=True),
        shared=SharedExpert(mlp=gated_mlp(f"{_MLP}.shared_expert", config.intermediate_size, activation)),
        experts_module=f"{_MLP}.experts",
        stacked=StackedExperts(up=f"{_MLP}.experts.gate_up_proj", down=f"{_MLP}.experts.down_proj", transposed=True),
    )
    mlps: list[MlpSpec] = [experts if layer in config.moe_layers else dense for layer in layers]
    return common.llama_like(config, [_attention(config, layer) for layer in layers], mlps)


def read_llama4(config: Any) -> ModelConfig:
    model = common.text_model(config, read_llama4_text, "vision_model", "multi_modal_projector")
    # Here the head is the text model's own, and not the wrapper's.
    return replace(model, tied_head=bool(config.text_config.tie_word_embeddings))


def _attention(config: Any, layer: int) -> AttentionSpec:
    attention, kind = common.read_attention(config, has_bias=config.attention_bias), config.layer_types[layer]
    if kind == "chunked_attention":
        size = config.attention_chunk_size or 0
        attention = replace(attention, window=size, chunked=size > 0)
    elif kind != "full_attention":
        raise unsupported(f"{kind} layers")
    # Despite its name, no_rope_layers is 1 for a layer that has RoPE.
    if not config.no_rope_layers[layer]:
        tuning = QueryScaling(gain=config.attn_scale, period=config.floor_scale, offset=1)
        return replace(attention, rope=None, query_scaling=tuning if config.attn_temperature_tuning else None)
    assert attention.rope is not None
    rope, norm = replace(attention.rope, interleaved=True), NormSpec(module=None, eps=config.rms_norm_eps)
    if not config.use_qk_norm:
        return replace(attention, rope=rope)
    # The model normalises after RoPE. That gives the same as before it, except that it undoes RoPE's gain.
    return replace(attention, rope=replace(rope, attention_factor=1.0), qk_norms=(norm, norm))


FAMILIES = {"llama4": read_llama4, "llama4_text": read_llama4_text}
