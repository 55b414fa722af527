"""What each maker's settings say of a checkpoint's weights, before any of them is downloaded."""

import json
import re

import pytest

from hotseat_engine import ModelError
from hotseat_engine.loading.model_config import read_config
from hotseat_engine.loading.prepare import plan_for
from hotseat_engine.spec.plan import Machine
from hotseat_spec.settings import EngineSettings, ModelSettings
from tests.engine.test_published_configs import CONFIGS
from tests.support.models import refusal
from tests.support.quantized import FORMATS, compressed_tensors, mixed_precision

ATTENTION, MLP, EXPERTS = ("qkv", "out"), ("up", "down"), ("experts_up", "experts_down")


def write_config(folder, settings=None, files=None, **fields):
    """Of a Llama of 7B."""
    config = {"model_type": "llama", "quantization_config": settings, **fields}
    for name, content in {"config.json": config, **(files or {})}.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def schemes(folder):
    """The name of the scheme of each weight that stays quantized, by the weight's key."""
    config = read_config(folder)
    weights = filter(config.is_quantized, config.weights().values())
    return {weight.key: config.quantization.scheme_of(weight).name for weight in weights}


def in_layers(layers, parts, scheme):
    return {f"{layer}.{part}": scheme for layer in layers for part in parts}


def test_a_model_that_fits_only_quantized_is_planned_from_its_settings(tmp_path):
    def plan(settings):
        config, model = read_config(write_config(tmp_path, settings)), ModelSettings(source=str(tmp_path))
        return plan_for(config, "float16", model, EngineSettings(), Machine(8 * 2**30, 4))

    assert 4.1e9 < plan(FORMATS["modelopt nvfp4"]).weight_bytes < 4.3e9
    with pytest.raises(ModelError, match="memory"):
        plan(None)


@pytest.mark.parametrize("in_config", [None, {"quant_method": "modelopt"}, {"quant_algo": "NVFP4"}])
def test_hf_quant_config_json_with_names_and_wildcards(tmp_path, in_config):
    skipped = ["lm_head", "model.layers.1.self_attn*", "model.layers.2*", "model.layers.0.mlp.down_proj"]
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "exclude_modules": skipped}}
    write_config(tmp_path, in_config, {"hf_quant_config.json": settings}, num_hidden_layers=3)
    assert schemes(tmp_path) == dict.fromkeys(["0.qkv", "0.out", "0.up", "1.up", "1.down"], "nvfp4")


def test_a_checkpoint_whose_only_quantized_part_is_the_kv_cache_is_floats(tmp_path):
    settings = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    assert read_config(write_config(tmp_path, files={"hf_quant_config.json": settings})).quantization is None


def test_in_compressed_tensors_a_name_outranks_an_expression_and_both_a_class(tmp_path):
    def group(name, *targets):
        return FORMATS[name]["config_groups"]["group_0"] | {"targets": targets, "format": FORMATS[name]["format"]}

    groups = [group("nvfp4", "Linear"), group("w8a8", "re:.*mlp"), group("w4a16", "model.layers.0.mlp.down_proj")]
    settings = FORMATS["nvfp4"] | {"config_groups": dict(enumerate(groups)), "ignore": ["lm_head", "re:.*o_proj$"]}
    write_config(tmp_path, settings, num_hidden_layers=1)
    assert schemes(tmp_path) == {"0.qkv": "nvfp4", "0.up": "int8", "0.down": "int4"}


def qwen3_6(layers):
    """Every fourth layer attends."""
    delta = [layer for layer in range(layers) if layer % 4 != 3]
    mixers = in_layers(delta, ("inputs", "out"), "fp8") | in_layers(range(3, layers, 4), ATTENTION, "fp8")
    return mixers | {"head": "nvfp4"}


PUBLISHED = {
    "Gemma-4-31B-IT-NVFP4": in_layers(range(60), MLP, "nvfp4"),
    "Qwen3-235B-A22B-NVFP4": in_layers(range(94), ATTENTION + EXPERTS, "nvfp4"),
    "Qwen3.6-27B-NVFP4": qwen3_6(64) | in_layers(range(64), MLP, "nvfp4"),
    "Qwen3.6-35B-A3B-NVFP4": qwen3_6(40) | in_layers(range(40), MLP + EXPERTS, "nvfp4"),
    "gpt-oss-20b": in_layers(range(24), EXPERTS, "mxfp4"),
    "Llama-3.1-70B-Instruct-FP8": in_layers(range(80), ATTENTION + MLP, "fp8"),
    "granite-3.3-8b-instruct-FP8": in_layers(range(40), ATTENTION + MLP, "fp8"),
    "MiniMax-M2.5": in_layers(range(62), ATTENTION + EXPERTS, "fp8"),
}


@pytest.mark.skipif(not CONFIGS.is_dir(), reason=f"{CONFIGS} is absent")
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_modules_that_published_settings_quantize_and_ignore(name):
    assert schemes(CONFIGS / name) == PUBLISHED[name]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("awq", "quantization_config must be an object"),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 8}}}}, "'format'"),
        (FORMATS["w8a8"] | {"ignore": ["re:(gate"]}, "'(gate' is not a regular expression"),
        (FORMATS["modelopt"] | {"ignore": "lm_head"}, "'lm_head' must be a list of modules"),
        (mixed_precision({}) | {"quantized_layers": {"lm_head": {}}}, "'quant_algo'"),
        ({"quant_method": "gptq"}, "they lack 'bits'"),
        (FORMATS["gptq 8"] | {"group_size": "large"}, "'large'"),
    ],
)
def test_damaged_settings_are_named(tmp_path, settings, expected):
    assert re.match(
        f"BadConfig: .*quantization settings.*{re.escape(expected)}", refusal(write_config(tmp_path, settings))
    )


def test_damage_in_a_makers_own_file_names_that_file(tmp_path):
    write_config(tmp_path, files={"hf_quant_config.json": {"quantization": {"quant_algo": 4}}})
    assert "hf_quant_config.json" in refusal(tmp_path)
    write_config(tmp_path, files={"hf_quant_config.json": {"quantization": []}})
    assert "hf_quant_config.json" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "bitsandbytes"}, "the bitsandbytes method"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fp8 whose fmt is e5m2"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        ({"quant_algo": "W4A8_NVFP4_FP8", "group_size": 24}, "ModelOpt's W4A8_NVFP4_FP8 in groups of 24"),
        (mixed_precision({"a": "FP8", "b": "W4A16_AWQ"}), "ModelOpt's W4A16_AWQ"),
        (mixed_precision({}), "ModelOpt's MIXED_PRECISION, and names no quantized_layers"),
        (compressed_tensors("pack-quantized", "int", 3), "compressed-tensors int3 (pack-quantized)"),
        (compressed_tensors("marlin-24", "int", 4), "compressed-tensors int4 (marlin-24)"),
        (compressed_tensors("mxfp6-pack-quantized", "float", 6), "compressed-tensors float6 (mxfp6-pack-quantized)"),
        (
            compressed_tensors("float-quantized", "float", 8) | {"transform_config": {"a": 1}},
            "compressed-tensors transforms",
        ),
        (FORMATS["awq"] | {"version": "GEMV"}, "AWQ in the gemv layout"),
        (FORMATS["awq"] | {"group_size": 16}, "awq in groups of 16"),
        (FORMATS["gptq"] | {"bits": 3}, "3-bit GPTQ"),
        (FORMATS["gptq"] | {"checkpoint_format": "marlin"}, "GPTQ in the marlin layout"),
        (FORMATS["gptq"] | {"dynamic": {"+:.*down_proj": {"bits": 2}}}, "2-bit GPTQ"),
    ],
)
def test_other_schemes_are_refused_by_name_with_no_need_of_the_weights(tmp_path, settings, expected):
    write_config(tmp_path, settings)
    assert refusal(tmp_path).startswith(f"UnsupportedModel: The model is quantized with {expected}")
