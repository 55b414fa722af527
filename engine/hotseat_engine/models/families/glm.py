"""GLM-4.5 and GLM-4.7-Flash. Both have DeepSeek-V3's experts, and the second has its latent attention too."""

from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families import common
from hotseat_engine.models.families.deepseek import deepseek_like, read_latent_attention
from hotseat_engine.spec.config import ModelConfig


def read_glm4_moe(config: Any) -> ModelConfig:
    attention = replace(
        common.read_attention(config, allows_partial_rope=True),
        qkv_bias=bool(config.attention_bias),
        qk_norms=common.read_qk_norms(config) if config.use_qk_norm else None,
    )
    return deepseek_like(config, attention, dense_layers=range(config.first_k_dense_replace))


def read_glm4_moe_lite(config: Any) -> ModelConfig:
    dense_layers = [layer for layer, kind in enumerate(config.mlp_layer_types) if kind != "sparse"]
    return deepseek_like(config, read_latent_attention(config), dense_layers=dense_layers)


FAMILIES = {"glm4_moe": read_glm4_moe, "glm4_moe_lite": read_glm4_moe_lite}
