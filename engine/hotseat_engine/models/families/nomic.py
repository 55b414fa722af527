"""Nomic's BERT: RoPE in place of a table of positions, a gated MLP, and no biases but those of the norms."""

import copy
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families import bert, common
from hotseat_engine.models.families.rope import read_rope
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.mlp import DenseMlpSpec

_LAYER = "encoder.layers.{layer}"
# The checkpoints were made for Nomic's own code, and have its names for the options, which `transformers` ignores.
_OWN_NAMES: Mapping[str, str] = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_inner": "intermediate_size",
    "layer_norm_epsilon": "layer_norm_eps",
    "max_trained_positions": "max_position_embeddings",
}
_GATES: Mapping[str, str] = {"swiglu": "silu", "geglu": "gelu"}


def read_nomic(config: Any) -> ModelConfig:
    common.refuse_options(config, "moe_every_n_layers", "prenorm", "causal", "parallel_block", "use_rms_norm")
    common.refuse_options(config, "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "rotary_emb_scale_base")
    common.require_options(config, rotary_emb_fraction=1, rotary_emb_interleaved=False, activation_function=[*_GATES])
    config = copy.copy(config)
    for own, name in _OWN_NAMES.items():
        setattr(config, name, getattr(config, own, None) or getattr(config, name))
    rope = dict(config.rope_parameters)
    rope["rope_theta"] = getattr(config, "rotary_emb_base", None) or rope["rope_theta"]
    if rope["rope_type"] == "dynamic":
        # This scaling starts past the trained context, which is the limit here.
        rope["rope_type"] = "default"
    attention = bert.read_attention(config, has_bias=False)
    attention = replace(
        attention,
        rope=read_rope(rope, attention.head_size, config.max_position_embeddings),
        qkv_modules=(f"{_LAYER}.attn.Wqkv",),
        out_module=f"{_LAYER}.attn.out_proj",
    )
    mlp = DenseMlpSpec(
        intermediate_size=config.intermediate_size,
        activation=common.read_activation(_GATES.get(getattr(config, "activation_function", ""), config.hidden_act)),
        up_modules=(f"{_LAYER}.mlp.fc12", f"{_LAYER}.mlp.fc11"),
        down_module=f"{_LAYER}.mlp.fc2",
    )
    model = bert.post_norm_encoder(
        config, attention, mlp, first_norm="emb_ln", attention_norm=f"{_LAYER}.norm1", mlp_norm=f"{_LAYER}.norm2"
    )
    return replace(model, type_embedding="embeddings.token_type_embeddings.weight")


FAMILIES = {"nomic_bert": read_nomic}
