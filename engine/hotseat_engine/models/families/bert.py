"""BERT and RoBERTa: encoders, which attend in both directions and normalise after each block."""

from typing import Any

from hotseat_engine.models.families import common
from hotseat_engine.spec.attention import AttentionSpec
from hotseat_engine.spec.config import ModelConfig, unsupported
from hotseat_engine.spec.layers import LayerSpec
from hotseat_engine.spec.mlp import DenseMlpSpec
from hotseat_engine.spec.norm import NormSpec
from hotseat_engine.spec.weights import POSITIONS, WeightSpec


def read_bert(config: Any, position_offset: int = 0) -> ModelConfig:
    def norm(module: str) -> NormSpec:
        return NormSpec(module=f"{module}.LayerNorm", eps=config.layer_norm_eps, layer_norm=True)

    common.refuse_options(config, "is_decoder", "add_cross_attention")
    if (positions := getattr(config, "position_embedding_type", None)) not in (None, "absolute"):
        raise unsupported(f"{positions} position embeddings")
    head_size = config.hidden_size // config.num_attention_heads
    attention = AttentionSpec(
        heads=config.num_attention_heads,
        kv_heads=config.num_attention_heads,
        head_size=head_size,
        scale=head_size**-0.5,
        causal=False,
        qkv_bias=True,
        out_bias=True,
        qkv_modules=tuple(f"encoder.layer.{{layer}}.attention.self.{part}" for part in ("query", "key", "value")),
        out_module="encoder.layer.{layer}.attention.output.dense",
    )
    mlp = DenseMlpSpec(
        intermediate_size=config.intermediate_size,
        activation=common.read_activation(config.hidden_act),
        gated=False,
        has_bias=True,
        up_modules=("encoder.layer.{layer}.intermediate.dense",),
        down_module="encoder.layer.{layer}.output.dense",
    )
    # The norm after one block is the norm before the next, so each layer starts with the last norm of the one before.
    outputs = [norm(f"encoder.layer.{layer}.output") for layer in range(config.num_hidden_layers)]
    *mixer_norms, final_norm = norm("embeddings"), *outputs
    mlp_norm = norm("encoder.layer.{layer}.attention.output")
    max_positions = config.max_position_embeddings - position_offset
    return ModelConfig(
        family=config.model_type,
        vocab_size=config.vocab_size,
        max_positions=max_positions,
        hidden_size=config.hidden_size,
        layers=tuple(LayerSpec(mixer_norm=each, mixer=attention, mlp_norm=mlp_norm, mlp=mlp) for each in mixer_norms),
        final_norm=final_norm,
        tied_head=True,
        embedding_module="embeddings.word_embeddings",
        positions=WeightSpec(
            key=POSITIONS,
            shape=(max_positions, config.hidden_size),
            names=("embeddings.position_embeddings.weight",),
            skipped_rows=position_offset,
            added_row="embeddings.token_type_embeddings.weight",
        ),
        post_norm=True,
        is_encoder=True,
    )


def read_roberta(config: Any) -> ModelConfig:
    """Its positions start after the padding token's id."""
    return read_bert(config, position_offset=config.pad_token_id + 1)


FAMILIES = {"bert": read_bert, "roberta": read_roberta, "xlm-roberta": read_roberta}
