"""ModernBERT: an encoder with a norm before each block, RoPE, and a window in both directions in most layers."""

from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families import bert, common
from hotseat_engine.models.families.rope import read_rope
from hotseat_engine.spec.attention import AttentionSpec
from hotseat_engine.spec.config import ModelConfig, unsupported
from hotseat_engine.spec.layers import LayerSpec
from hotseat_engine.spec.mlp import DenseMlpSpec
from hotseat_engine.spec.norm import NormSpec


def read_norm(config: Any, module: str) -> NormSpec:
    return NormSpec(module=module, eps=config.norm_eps, layer_norm=True, unbiased=not config.norm_bias)


def read_modernbert(config: Any) -> ModelConfig:
    common.refuse_options(config, "is_causal", "causal_mask")
    mlp = DenseMlpSpec(
        intermediate_size=config.intermediate_size,
        activation=common.read_activation(config.hidden_activation),
        has_bias=config.mlp_bias,
        up_modules=("layers.{layer}.mlp.Wi",),
        down_module="layers.{layer}.mlp.Wo",
    )
    # The first layer has no norm of its own, and reads the normalised embeddings.
    first_norm = replace(read_norm(config, "embeddings.norm"), replaces_residual=True)
    layers = (
        LayerSpec(
            mixer_norm=read_norm(config, "layers.{layer}.attn_norm") if index else first_norm,
            mixer=_read_attention(config, kind),
            mlp_norm=read_norm(config, "layers.{layer}.mlp_norm"),
            mlp=mlp,
        )
        for index, kind in enumerate(config.layer_types)
    )
    return ModelConfig(
        family=config.model_type,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        hidden_size=config.hidden_size,
        layers=tuple(layers),
        final_norm=read_norm(config, "final_norm"),
        tied_head=True,
        embedding_module="embeddings.tok_embeddings",
        is_encoder=True,
        skipped_modules=("head", "decoder"),
    )


def _read_attention(config: Any, kind: str) -> AttentionSpec:
    if kind not in ("full_attention", "sliding_attention"):
        raise unsupported(f"{kind} layers")
    attention = bert.read_attention(config, has_bias=config.attention_bias)
    return replace(
        attention,
        rope=read_rope(config.rope_parameters[kind], attention.head_size, config.max_position_embeddings),
        # The config counts the keys on one side, without the query's own.
        window=config.sliding_window + 1 if kind == "sliding_attention" else 0,
        qkv_modules=("layers.{layer}.attn.Wqkv",),
        out_module="layers.{layer}.attn.Wo",
    )


FAMILIES = {"modernbert": read_modernbert}
