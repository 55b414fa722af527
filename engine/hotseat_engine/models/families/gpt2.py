"""GPT-2, which has learned positions, LayerNorm and biases, and stores its layers' matrices transposed."""

from typing import Any

from hotseat_engine.models.families import common
from hotseat_engine.spec.attention import AttentionSpec
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.layers import LayerSpec
from hotseat_engine.spec.mlp import DenseMlpSpec
from hotseat_engine.spec.norm import NormSpec
from hotseat_engine.spec.weights import POSITIONS, WeightSpec


def read_gpt2(config: Any) -> ModelConfig:
    def norm(module: str) -> NormSpec:
        return NormSpec(module=module, eps=config.layer_norm_epsilon, layer_norm=True)

    common.refuse_options(config, "scale_attn_by_inverse_layer_idx", "add_cross_attention")
    head_size = config.n_embd // config.n_head
    attention = AttentionSpec(
        heads=config.n_head,
        kv_heads=config.n_head,
        head_size=head_size,
        scale=head_size**-0.5 if config.scale_attn_weights else 1.0,
        qkv_bias=True,
        out_bias=True,
        qkv_modules=("h.{layer}.attn.c_attn",),
        out_module="h.{layer}.attn.c_proj",
        transposed=True,
    )
    mlp = DenseMlpSpec(
        intermediate_size=config.n_inner or 4 * config.n_embd,
        activation=common.read_activation(config.activation_function),
        gated=False,
        has_bias=True,
        up_modules=("h.{layer}.mlp.c_fc",),
        down_module="h.{layer}.mlp.c_proj",
        transposed=True,
    )
    layer = LayerSpec(mixer_norm=norm("h.{layer}.ln_1"), mixer=attention, mlp_norm=norm("h.{layer}.ln_2"), mlp=mlp)
    return ModelConfig(
        family="gpt2",
        vocab_size=config.vocab_size,
        max_positions=config.n_positions,
        hidden_size=config.n_embd,
        layers=(layer,) * config.n_layer,
        final_norm=norm("ln_f"),
        tied_head=config.tie_word_embeddings,
        embedding_module="wte",
        positions=WeightSpec(key=POSITIONS, shape=(config.n_positions, config.n_embd), names=("wpe.weight",)),
    )


FAMILIES = {"gpt2": read_gpt2}
