"""MiniMax-M2, Mistral 3 and Llama 4 against `transformers`."""

import dataclasses

import pytest
import torch

from tests.support.configs import config_refusal
from tests.support.families import PROMPTS, Variant, family_tests, scored
from tests.support.models import prepared

SIZES = {
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
}
MINIMAX = SIZES | {
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "rope_theta": 500,
    "rotary_dim": 8,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "use_routing_bias": True,
    "scoring_func": "sigmoid",
    "shared_intermediate_size": 0,
    "attn_type_list": [1, 1],
    "num_mtp_modules": 3,
}
MINISTRAL = SIZES | {
    "model_type": "ministral3",
    "rope_parameters": {
        "type": "yarn",
        "rope_type": "yarn",
        "rope_theta": 1000.0,
        "factor": 8.0,
        "original_max_position_embeddings": 16,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
MISTRAL_SMALL = SIZES | {"model_type": "mistral", "rope_theta": 1000.0, "sliding_window": None}
PIXTRAL = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
PIXTRAL |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
SCOUT = SIZES | {
    "num_hidden_layers": 4,
    "intermediate_size_mlp": 96,
    "num_local_experts": 4,
    "num_experts_per_tok": 1,
    "attention_chunk_size": 24,
    "floor_scale": 16,
    "no_rope_layers": [],
    "use_qk_norm": True,
    "rope_theta": 500.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 16.0,
        "high_freq_factor": 1.0,
        "low_freq_factor": 1.0,
        "original_max_position_embeddings": 32,
    },
}
MAVERICK = SCOUT | {"use_qk_norm": False, "interleave_moe_layer_step": 2, "rope_scaling": None}
LLAMA_VISION = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
LLAMA_VISION |= {"image_size": 28, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


def publish_minimax(tensors):
    assert "model.layers.0.block_sparse_moe.experts.0.w1.weight" in tensors
    assert "model.layers.0.block_sparse_moe.e_score_correction_bias" in tensors
    tensors["model.layers.2.self_attn.q_proj.weight"] = torch.zeros(64, 48)


def publish_with_language_model(tensors):
    assert "language_model.model.layers.0.self_attn.q_proj.weight" in tensors


def with_a_module_for_each_expert(tensors):
    """As the quantized checkpoints of Llama 4 have them."""
    for name in [name for name in tensors if ".experts." in name]:
        module, _, kind = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        for expert, matrix in enumerate(tensors.pop(name)):
            for part, weight in zip(parts, matrix.T.chunk(len(parts)), strict=True):
                tensors[f"{module}.{expert}.{part}.weight"] = weight.clone()


def wrapped(model_type, text, vision, **fields):
    return Variant(model_type, {"text_config": text, "vision_config": vision, **fields}, publish_with_language_model)


TestFamilies = family_tests(
    {
        # With four ranks, two hold each KV head, and the keys' norm must count it once.
        "MiniMax-M2": Variant("minimax_m2", MINIMAX, publish_minimax, tensor_size=4),
        # Its config.json does not say that it has a head of its own, and `transformers` takes that to mean tied.
        "Mistral-Small-3": dataclasses.replace(
            wrapped("mistral3", MISTRAL_SMALL, PIXTRAL, tie_word_embeddings=False),
            published_fields={"tie_word_embeddings": True},
        ),
        "Ministral-3": wrapped("mistral3", MINISTRAL, PIXTRAL),
        "Llama-4-Scout": wrapped("llama4", SCOUT, LLAMA_VISION),
    }
)


@pytest.mark.parametrize(
    "variant",
    [
        Variant("ministral3", MINISTRAL | {"sliding_window": 20}),
        # The first version of `transformers` that had Llama 4 saved this switch as a number.
        Variant("llama4_text", MAVERICK, with_a_module_for_each_expert, {"attn_temperature_tuning": 4}),
        Variant("minimax_m2", MINIMAX | {"rms_norm_eps": 0.1, "tie_word_embeddings": True}),
        Variant("llama4_text", SCOUT | {"rope_scaling": YARN, "num_experts_per_tok": 2, "attention_bias": True}),
        Variant("llama4_text", SCOUT | {"attention_chunk_size": None, "attn_temperature_tuning": False}),
    ],
    ids=["a window", "Maverick", "a large epsilon", "YaRN under the norms", "no chunks"],
)
def test_a_text_model_with_other_options(tmp_path, variant):
    model = variant.write(tmp_path)
    model.check(model.llm(max_num_batched_tokens=20).generate(PROMPTS, scored(6)))
    model.check_parameter_count()


def test_ministral_3_in_fp8_with_a_scale_for_each_matrix_as_it_is_published(tmp_path):
    scale = 2**-7

    def is_rounded(name):
        return "language_model" in name and name.endswith("_proj.weight")

    def round_to_fp8(name, weight):
        if is_rounded(name):
            weight.copy_((weight / scale).to(torch.float8_e4m3fn).float() * scale)

    def publish(tensors):
        for name in list(filter(is_rounded, tensors)):
            tensors[name] = (tensors[name].float() / scale).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.tensor(scale, dtype=torch.bfloat16)
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.5, dtype=torch.bfloat16)

    quantization = {
        "quant_method": "fp8",
        "activation_scheme": "static",
        "weight_block_size": None,
        "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
    }
    fields = {"text_config": MINISTRAL | {"hidden_size": 64}, "vision_config": PIXTRAL}
    model = Variant("mistral3", fields, publish, {"quantization_config": quantization}, round_to_fp8).write(tmp_path)
    config = prepared(tmp_path).config
    assert config.is_quantized(config.weights()["0.qkv"])
    model.check(model.llm().generate(PROMPTS, scored(4)))


@pytest.mark.parametrize(
    ("model_type", "fields", "words"),
    [
        ("minimax_m2", MINIMAX | {"use_qk_norm": False}, "use_qk_norm False"),
        ("minimax_m2", MINIMAX | {"qk_norm_type": "per_head"}, "qk_norm_type per_head"),
        ("minimax_m2", MINIMAX | {"scoring_func": "softmax"}, "scoring_func"),
        ("minimax_m2", MINIMAX | {"shared_intermediate_size": 32}, "shared_intermediate_size"),
        ("minimax_m2", MINIMAX | {"attn_type_list": [0, 1]}, "attn_type_list"),
        ("mistral3", {"text_config": SIZES | {"model_type": "qwen2"}}, "a text model of type qwen2"),
        ("ministral3", MINISTRAL | {"sliding_window": 8, "layer_types": ["full_attention"] * 2}, "layer_types"),
        ("llama4_text", SCOUT | {"layer_types": ["sliding_attention"] * 4}, "sliding_attention layers"),
    ],
)
def test_what_they_cannot_run_is_refused_by_name(tmp_path, model_type, fields, words):
    assert words in config_refusal(tmp_path, model_type, fields)
