"""Latent attention and DeepSeek's experts, in the families that have either."""

import dataclasses

import pytest
import torch
from safetensors.torch import save_file

from hotseat_engine import ModelError
from hotseat_kernels import BLOCK_SIZE
from tests.support.families import PROMPTS, Variant, family_tests
from tests.support.models import change_config, change_weights, greedy, prepared, refusal

EXPERTS = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.8,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 256,
    "rope_theta": 10000,
    "rms_norm_eps": 1e-5,
}
LATENT = {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 40,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "topk_method": "noaux_tc",
}
YARN = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 32, "mscale": 1.0, "mscale_all_dim": 1.0}
V3 = EXPERTS | LATENT | {"n_group": 4, "topk_group": 2, "rope_scaling": YARN, "scoring_func": "sigmoid"}
REMOTE_CODE = {"auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
NO_LORA = r"\.experts\.|kv_b_proj"
FP8_BLOCK = 128


def add_prediction_layer(tensors):
    last = max(int(name.split(".")[2]) for name in tensors if name.startswith("model.layers."))
    own, next_ = f"model.layers.{last}.", f"model.layers.{last + 1}."
    tensors |= {name.replace(own, next_): each.clone() for name, each in tensors.items() if name.startswith(own)}
    for module in ("eh_proj", "enorm", "hnorm", "embed_tokens", "shared_head.norm", "shared_head.head"):
        tensors[f"{next_}{module}.weight"] = torch.ones(4, dtype=torch.bfloat16)


def round_to_fp8(name, weight):
    if "_proj" in name:
        weight.copy_((weight * 64).to(torch.float8_e4m3fn).float() / 64)


def store_in_fp8_blocks(tensors):
    """Each block gets one of the scales at which its numbers are exact."""
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if "_proj" in name]:
        rows, columns = (torch.arange(size) // FP8_BLOCK for size in tensors[name].shape)
        scales = 2.0 ** torch.randint(-8, -5, (rows[-1] + 1, columns[-1] + 1), generator=generator)
        tensors[name] = (tensors[name] / scales[rows][:, columns]).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales
    add_prediction_layer(tensors)


DEEPSEEK = Variant("deepseek_v3", V3, publish=add_prediction_layer, published_fields=REMOTE_CODE, no_lora=NO_LORA)
# The heads have their published sizes, so kv_a_proj_with_mqa ends with half a block.
FP8_SIZES = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
FP8_SIZES |= {"hidden_size": 160, "q_lora_rank": 128, "intermediate_size": 256, "moe_intermediate_size": 256}
FP8_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 2}
FP8_SIZES |= {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [FP8_BLOCK] * 2}
DEEPSEEK_FP8 = dataclasses.replace(
    DEEPSEEK,
    fields=V3 | FP8_SIZES,
    adjust=round_to_fp8,
    publish=store_in_fp8_blocks,
    published_fields={"quantization_config": FP8},
)
KIMI = {"num_nextn_predict_layers": 0, "rope_scaling": YARN | {"beta_fast": 1.0, "beta_slow": 1.0}}
UNUSUAL = {"q_lora_rank": None, "attention_bias": True, "rope_interleave": False, "norm_topk_prob": False}
UNUSUAL |= {"n_shared_experts": 2, "first_k_dense_replace": 0, "rope_scaling": YARN | {"mscale_all_dim": 0.7}}
GLM_4_5 = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16, "partial_rotary_factor": 0.5}

TestFamilies = family_tests(
    {
        "deepseek_v3": DEEPSEEK,
        "deepseek_v3 with the other options": Variant("deepseek_v3", V3 | UNUSUAL, no_lora=NO_LORA),
        "kimi_k2": Variant(
            "deepseek_v3",
            EXPERTS | LATENT | KIMI,
            published_fields=REMOTE_CODE | {"model_type": "kimi_k2"},
            no_lora=NO_LORA,
        ),
        "glm4_moe_lite": Variant(
            "glm4_moe_lite",
            EXPERTS | LATENT | {"partial_rotary_factor": 1.0},
            publish=add_prediction_layer,
            no_lora=NO_LORA,
        ),
        "glm4_moe": Variant(
            "glm4_moe", EXPERTS | GLM_4_5 | {"attention_bias": True, "use_qk_norm": True}, publish=add_prediction_layer
        ),
    }
)


class TestFp8(family_tests({"deepseek_v3": DEEPSEEK_FP8})):
    test_int8 = None  # it is quantized already


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return DEEPSEEK.write(tmp_path_factory.mktemp("deepseek"))


@pytest.fixture
def folder(deepseek):
    """Its config is put back after the test."""
    saved = (deepseek.folder / "config.json").read_bytes()
    yield deepseek.folder
    (deepseek.folder / "config.json").write_bytes(saved)


def test_fp8_stays_small_and_the_cache_has_576_numbers_a_token(tmp_path):
    found = prepared(DEEPSEEK_FP8.write(tmp_path).folder, dtype="bfloat16")
    weights = found.config.weights().values()
    quantized = {weight.key.removeprefix("1.") for weight in weights if found.config.is_quantized(weight)}
    assert quantized >= {"compress", "query", "out", "up", "down", "experts_up", "experts_down"}
    short, long = (found.plan.cache.for_one_sequence(blocks * BLOCK_SIZE).num_bytes for blocks in (1, 2))
    assert long - short == len(found.config.layers) * BLOCK_SIZE * (512 + 64) * 2


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"scoring_func": "softmax"}, "scoring_func softmax"),
        ({"topk_method": "group_limited_greedy"}, "topk_method group_limited_greedy"),
        ({"moe_layer_freq": 2}, "moe_layer_freq 2"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"n_group": 5}, "that no model can have"),
        ({"n_group": 12, "topk_group": 6}, "that no model can have"),
        ({"num_experts_per_tok": 7}, "that no model can have"),
        ({"num_nextn_predict_layers": 0}, "layers.3."),
    ],
)
def test_what_is_refused(folder, fields, words):
    assert words in refusal(change_config(folder, **fields))


def test_the_bias_that_chooses_experts_is_not_rounded_in_a_bfloat16_model(tmp_path):
    """Published biases are large and close together. Adding the same to all of them changes no choice."""

    def shift(tensors):
        for name in [name for name in tensors if name.endswith("e_score_correction_bias")]:
            tensors[name] += 16

    model = DEEPSEEK.write(tmp_path)
    (before,) = model.llm(dtype="bfloat16").generate(PROMPTS[1:2], greedy(4))
    change_weights(tmp_path, shift)
    (after,) = model.llm(dtype="bfloat16").generate(PROMPTS[1:2], greedy(4))
    assert after.samples == before.samples


def test_ranks_must_divide_the_heads(folder):
    assert "does not divide the model's 4 attention heads" in refusal(folder, tensor_parallel_size=3)


@pytest.mark.parametrize("module", ["self_attn.kv_b_proj", "mlp.gate"])
def test_an_adapter_on_what_cannot_take_one_is_refused_by_name(deepseek, tmp_path, module):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    rows, columns = deepseek.oracle.get_parameter(f"model.layers.1.{module}.weight").shape
    factors = {"A": torch.ones(2, columns), "B": torch.ones(rows, 2)}
    tensors = {f"base_model.model.model.layers.1.{module}.lora_{name}.weight": each for name, each in factors.items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(ModelError, match=f"{module}.*Merge it into the model"):
        deepseek.llm().load_adapter("lora", tmp_path)
