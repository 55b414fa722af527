"""Small models with recurrent layers, shrunk from published configs. `QWEN3_5.write(folder)` makes one."""

import math
from dataclasses import replace

import torch

from tests.support.families import Variant


def long_memory(name, weight):
    """Some heads then forget within a few tokens and others only after dozens, so that a lost state shows."""
    if name.endswith("A_log"):
        weight.copy_(torch.linspace(-4, 0, len(weight))[torch.randperm(len(weight))])
    elif name.endswith("dt_bias"):
        weight.normal_(-0.5, 0.5)


def with_mtp_head(tensors):
    """`transformers` does not build the head for multi-token prediction that the published checkpoints have."""
    tensors["mtp.layers.0.mlp.down_proj.weight"] = torch.ones(48, 8)


def hybrid(model_type, fields, publish=with_mtp_head, **options):
    return Variant(model_type, fields, publish, adjust=long_memory, **options)


def changed(variant, **fields):
    return replace(variant, fields=variant.fields | fields)


SIZES = {"hidden_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}

DELTA_RULE = SIZES | {
    "num_hidden_layers": 4,
    "full_attention_interval": 3,
    "head_dim": 32,
    "hidden_act": "silu",
    "rms_norm_eps": 0.01,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
QWEN3_5_FIELDS = DELTA_RULE | {
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "attn_output_gate": True,
    "output_gate_type": "swish",
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "num_position_embeddings": 4,
    "out_hidden_size": 48,
    "patch_size": 2,
}
QWEN3_5_DENSE = QWEN3_5_FIELDS | {"intermediate_size": 72}
QWEN3_5 = hybrid("qwen3_5", {"text_config": QWEN3_5_DENSE, "vision_config": QWEN_VISION})
QWEN3_5_TEXT = hybrid("qwen3_5_text", QWEN3_5_DENSE | {"tie_word_embeddings": True})
QWEN3_5_MOE = hybrid(
    "qwen3_5_moe", {"text_config": QWEN3_5_FIELDS | QWEN_EXPERTS, "vision_config": QWEN_VISION}, original_format=False
)
QWEN3_NEXT = hybrid(
    "qwen3_next",
    DELTA_RULE
    | QWEN_EXPERTS
    | {"intermediate_size": 72, "mlp_only_layers": [1], "decoder_sparse_step": 1, "norm_topk_prob": False}
    | {"rope_theta": 100, "rope_scaling": None, "partial_rotary_factor": 0.25, "use_sliding_window": False},
)

NEMOTRON_FIELDS = SIZES | {
    "hybrid_override_pattern": "MEM*-ME",
    "num_hidden_layers": 7,
    "head_dim": 16,
    "layer_norm_epsilon": 0.01,
    "mamba_num_heads": 8,
    "mamba_head_dim": 8,
    "n_groups": 2,
    "ssm_state_size": 16,
    "conv_kernel": 4,
    "chunk_size": 16,
    "intermediate_size": 40,
    "mlp_hidden_act": "relu2",
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 40,
    "routed_scaling_factor": 2.5,
    "rope_theta": 10000,
    "partial_rotary_factor": 1.0,
    "sliding_window": None,
}
# PEFT refuses to adapt the output projection of this family's Mamba-2.
NEMOTRON_NANO = hybrid("nemotron_h", NEMOTRON_FIELDS, no_lora="out_proj")
NEMOTRON_SUPER = changed(
    NEMOTRON_NANO,
    moe_latent_size=32,
    n_groups=4,
    time_step_limit=[0.0, math.inf],
    num_nextn_predict_layers=1,
    mtp_hybrid_override_pattern="*E",
)

GRANITE_FIELDS = SIZES | {
    "num_hidden_layers": 2,
    "intermediate_size": 40,
    "rms_norm_eps": 0.01,
    "attention_multiplier": 0.2,
    "embedding_multiplier": 12,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "rope_theta": 100,
    "rope_scaling": None,
}
GRANITE_4_FIELDS = GRANITE_FIELDS | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "normalization_function": "rmsnorm",
    "shared_intermediate_size": 56,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "mamba_n_heads": 6,
    "mamba_d_head": 16,
    "mamba_n_groups": 1,
    "mamba_d_state": 32,
    "mamba_d_conv": 4,
    "mamba_expand": 2,
    "mamba_chunk_size": 16,
}
GRANITE_4 = hybrid("granitemoehybrid", GRANITE_4_FIELDS, publish=lambda tensors: None)
