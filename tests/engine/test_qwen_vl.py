"""The text models of Qwen-VL. The oracle is the whole model, with its RoPE on three axes."""

import dataclasses

import pytest

from tests.support.families import PROMPTS, Variant, family_tests
from tests.support.models import EOS, change_config, greedy, refusal

TEXT = {
    "hidden_size": 64,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rope_theta": 1000.0,
}
QWEN2_TEXT = TEXT | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
MROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 3, 3]}
QWEN3_TEXT = TEXT | {"head_dim": 24, "rope_scaling": MROPE}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
QWEN3_VISION = VISION | {"out_hidden_size": 64, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}


def qwen2(model_type, text, vision, tied):
    """Its published config has the text model's fields at the top, and its tensors have no language_model."""

    def check_names(tensors):
        assert {name.split(".")[0] for name in tensors} <= {"model", "visual", "lm_head"}
        assert "model.layers.0.self_attn.q_proj.bias" in tensors

    fields = {"text_config": text, "vision_config": VISION | vision, "tie_word_embeddings": tied}
    flat = text | {"text_config": None, "vocab_size": 259, "bos_token_id": EOS, "eos_token_id": EOS}
    return Variant(model_type, fields, publish=check_names, published_fields=flat)


def transpose_stacks(tensors):
    """As published, the experts' matrices are [inputs, outputs]."""
    stacks = [name for name in tensors if ".experts." in name]
    assert tensors["model.language_model.layers.0.mlp.experts.down_proj"].shape == (6, 64, 24)
    tensors |= {name: tensors[name].transpose(1, 2) for name in stacks}


WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
QWEN2_VL = qwen2("qwen2_vl", QWEN2_TEXT | WINDOW, {"embed_dim": 16}, tied=True)
QWEN3_VL_MOE = Variant(
    "qwen3_vl_moe",
    {"text_config": QWEN3_TEXT | EXPERTS, "vision_config": QWEN3_VISION, "tie_word_embeddings": False},
    original_format=False,
    publish=transpose_stacks,
)
TestFamilies = family_tests(
    {
        "qwen2_vl": QWEN2_VL,
        "qwen2_5_vl": qwen2("qwen2_5_vl", QWEN2_TEXT, {"out_hidden_size": 64}, tied=False),
        "qwen3_vl": Variant(
            "qwen3_vl", {"text_config": QWEN3_TEXT, "vision_config": QWEN3_VISION, "tie_word_embeddings": True}
        ),
        "qwen3_vl_moe": QWEN3_VL_MOE,
    }
)


@pytest.mark.parametrize("size", [24, 32], ids=["oblong", "square"])
def test_experts_that_transformers_saved_are_not_transposed(tmp_path, size):
    fields = QWEN3_VL_MOE.fields | {"text_config": QWEN3_TEXT | EXPERTS | {"moe_intermediate_size": size}}
    model = dataclasses.replace(QWEN3_VL_MOE, fields=fields, publish=lambda tensors: None).write(tmp_path)
    model.check(model.llm().generate(PROMPTS[1:2], greedy(2)))


def test_routing_weights_that_are_not_renormalised_are_refused(tmp_path):
    text = QWEN3_TEXT | EXPERTS | {"norm_topk_prob": False}
    assert "norm_topk_prob" in refusal(change_config(QWEN3_VL_MOE.write(tmp_path).folder, text_config=text))


def test_dual_chunk_attention_is_refused_at_the_top_of_a_config(tmp_path):
    folder = change_config(QWEN2_VL.write(tmp_path).folder, dual_chunk_attention_config={"chunk_size": 64})
    assert "dual_chunk_attention_config" in refusal(folder)
