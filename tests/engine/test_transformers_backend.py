"""Models with no native family, which run as the code that `transformers` has for them."""

import json
import shutil

import pytest
import torch
import transformers

from hotseat_engine import LLM, ModelError
from tests.support.models import change_config, change_weights, check_tiny, prepared, refusal, write_tiny

VARIANTS = {
    "olmo2": {},
    "gpt_neox": {"head_dim": 8},
    # Its layers drop keyword arguments.
    "stablelm": {"head_dim": 8},
    # It gives its window only to the mask.
    "qwen2_moe": {
        **{"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2},
        **{"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    },
    # It has no convolution here, yet makes a mask for one, and reads that mask's values.
    "lfm2": {"layer_types": ["full_attention"] * 2, "block_multiple_of": 8},
    "vaultgemma": {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9, "sliding_window": 7},
}
OWN_CODE = """
from transformers import Olmo2Config, Olmo2ForCausalLM

class OwnConfig(Olmo2Config):
    model_type = "own"

class OwnModel(Olmo2ForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("olmo"), "olmo2")


@pytest.fixture
def folder(olmo, tmp_path):
    return shutil.copytree(olmo, tmp_path / "model")


@pytest.mark.parametrize("family", VARIANTS)
def test_tiny_model(tmp_path, family):
    check_tiny(write_tiny(tmp_path, family, **VARIANTS[family]))


@pytest.mark.slow
def test_compiled(olmo):
    check_tiny(olmo, torch_compile=True)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_what_is_planned_for_and_what_is_only_for_native_families(olmo, folder):
    config = prepared(olmo).config
    assert config.num_parameters() == transformers.AutoModelForCausalLM.from_pretrained(olmo).num_parameters()
    assert "model.quantization is for the native families" in refusal(olmo, quantization="int8")
    assert "tensorParallelSize is for the native families" in refusal(olmo, tensor_parallel_size=2)
    change_weights(folder, lambda weights: weights.update(other=weights.pop("model.norm.weight")))
    with pytest.raises(ModelError, match=r"lack the tensor model\.norm\.weight"):
        LLM(folder, device="cpu")
    assert "parameters, but config.json needs" in refusal(change_config(folder, num_hidden_layers=3))


def test_remote_code_runs_only_when_allowed(olmo, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "own.py").write_text(OWN_CODE)
    code = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    assert "set model.trustRemoteCode" in refusal(change_config(folder, model_type="own", auto_map=code))
    assert not (tmp_path / "modules").exists()
    check_tiny(folder, oracle=olmo, lengths=[5], trust_remote_code=True)


@pytest.mark.parametrize(
    ("family", "fields", "expected"),
    [
        ("t5", {}, "no causal language model"),
        ("bloom", {}, "attention of its own"),
        ("lfm2", {"layer_types": ["conv"]}, "conv layers"),
        ("granite_swa", {}, "attention sinks"),
        ("doge", {}, "attention biases"),
        ("minicpm3", {}, "keys and values of different sizes"),
        ("camembert", {"is_decoder": True}, "positions that start after the padding token"),
        ("olmo2", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ("olmo2", {"rope_scaling": {"type": "yarn", "factor": 2.0, "attn_factor": 0.9}}, "the RoPE option attn_factor"),
        ("olmo2", {"rope_scaling": {"type": "linear", "factor": 2.0, "alpha": 9}}, "the RoPE option alpha"),
        ("olmo2", {"quantization_config": {"quant_method": "fp8"}}, "fp8 weights"),
    ],
)
def test_what_would_be_silently_wrong_is_refused_with_no_need_of_the_weights(tmp_path, family, fields, expected):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, "num_hidden_layers": 1} | fields))
    assert f"since it has {expected}" in refusal(tmp_path)
