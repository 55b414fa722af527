"""BERT, RoBERTa and MPNet: encoders, which attend in both directions and normalise after each block."""

from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families import common
from hotseat_engine.spec.attention import AttentionSpec, RelativeBias
from hotseat_engine.spec.config import ModelConfig, unsupported
from hotseat_engine.spec.layers import LayerSpec
from hotseat_engine.spec.mlp import DenseMlpSpec
from hotseat_engine.spec.norm import NormSpec
from hotseat_engine.spec.weights import POSITIONS, WeightSpec

_LAYER = "encoder.layer.{layer}"


def read_bert(config: Any, position_offset: int = 0) -> ModelConfig:
    common.refuse_options(config, "is_decoder", "add_cross_attention")
    if (positions := getattr(config, "position_embedding_type", None)) not in (None, "absolute"):
        raise unsupported(f"{positions} position embeddings")
    attention = replace(
        read_attention(config, has_bias=True),
        qkv_modules=tuple(f"{_LAYER}.attention.self.{part}" for part in ("query", "key", "value")),
        out_module=f"{_LAYER}.attention.output.dense",
    )
    table = replace(_positions(config, position_offset), added_row="embeddings.token_type_embeddings.weight")
    return _bert_like(config, attention, f"{_LAYER}.attention.output.LayerNorm", table)


def read_roberta(config: Any) -> ModelConfig:
    """Its positions start after the padding token's id."""
    return read_bert(config, position_offset=config.pad_token_id + 1)


def read_mpnet(config: Any) -> ModelConfig:
    """The code in `transformers` has fixed numbers for the buckets and the padding token, whatever the config says."""
    common.require_options(config, relative_attention_num_buckets=32)
    attention = replace(
        read_attention(config, has_bias=True),
        position_bias=RelativeBias(name="encoder.relative_attention_bias.weight", buckets=32, max_distance=128),
        qkv_modules=tuple(f"{_LAYER}.attention.attn.{part}" for part in "qkv"),
        out_module=f"{_LAYER}.attention.attn.o",
    )
    return _bert_like(config, attention, f"{_LAYER}.attention.LayerNorm", _positions(config, 2))


def read_attention(config: Any, *, has_bias: bool) -> AttentionSpec:
    heads = config.num_attention_heads
    head_size = config.hidden_size // heads
    return AttentionSpec(
        heads=heads,
        kv_heads=heads,
        head_size=head_size,
        scale=head_size**-0.5,
        causal=False,
        qkv_bias=has_bias,
        out_bias=has_bias,
    )


def post_norm_encoder(
    config: Any, attention: AttentionSpec, mlp: DenseMlpSpec, *, first_norm: str, attention_norm: str, mlp_norm: str
) -> ModelConfig:
    """The modules are those of the norms that follow the embeddings and each of the two blocks."""

    def norm(module: str) -> NormSpec:
        return NormSpec(module=module, eps=config.layer_norm_eps, layer_norm=True, replaces_residual=True)

    # The norm after one block is the norm before the next, so each layer starts with the last norm of the one before.
    outputs = [norm(mlp_norm.format(layer=layer)) for layer in range(config.num_hidden_layers)]
    *mixer_norms, final_norm = norm(first_norm), *outputs
    middle = norm(attention_norm)
    return ModelConfig(
        family=config.model_type,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        hidden_size=config.hidden_size,
        layers=tuple(LayerSpec(mixer_norm=each, mixer=attention, mlp_norm=middle, mlp=mlp) for each in mixer_norms),
        final_norm=final_norm,
        tied_head=True,
        embedding_module="embeddings.word_embeddings",
        is_encoder=True,
    )


def _bert_like(config: Any, attention: AttentionSpec, attention_norm: str, positions: WeightSpec) -> ModelConfig:
    mlp = DenseMlpSpec(
        intermediate_size=config.intermediate_size,
        activation=common.read_activation(config.hidden_act),
        gated=False,
        has_bias=True,
        up_modules=(f"{_LAYER}.intermediate.dense",),
        down_module=f"{_LAYER}.output.dense",
    )
    first, last = "embeddings.LayerNorm", f"{_LAYER}.output.LayerNorm"
    model = post_norm_encoder(config, attention, mlp, first_norm=first, attention_norm=attention_norm, mlp_norm=last)
    return replace(model, max_positions=positions.shape[0], positions=positions)


def _positions(config: Any, offset: int) -> WeightSpec:
    shape = (config.max_position_embeddings - offset, config.hidden_size)
    return WeightSpec(key=POSITIONS, shape=shape, names=("embeddings.position_embeddings.weight",), skipped_rows=offset)


FAMILIES = {"bert": read_bert, "roberta": read_roberta, "xlm-roberta": read_roberta, "mpnet": read_mpnet}
