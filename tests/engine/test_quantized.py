"""Quantized checkpoints: single matrices against their makers' libraries, and whole models against `transformers`."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hotseat_engine import ModelError
from hotseat_engine.loading.model_config import read_config
from hotseat_engine.loading.weights import CheckpointWeights
from hotseat_kernels.quantized import Quantized
from tests.support.models import change_config, change_weights, check_tiny, prepared, refusal, write_tiny
from tests.support.quantized import FORMATS, SHAPE, write_quantized

DATA = Path(__file__).parent / "data"
MAKERS = json.loads((DATA / "quantized.json").read_text())
OUT = "model.layers.0.self_attn.o_proj."


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("narrow"), hidden_size=64, num_attention_heads=8, num_hidden_layers=1)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """With a dense layer too."""
    return write_tiny(
        tmp_path_factory.mktemp("moe"), "qwen3_moe", mlp_only_layers=[0], moe_intermediate_size=64, **SHAPE
    )


def checkpoint(folder):
    return CheckpointWeights(folder, read_config(folder))


def read(folder, key, *rectangle, expert=0):
    stored = checkpoint(folder)
    return stored.read(stored.config.weights()[key], *rectangle, expert=expert)


@pytest.mark.parametrize("name", MAKERS)
def test_a_matrix_reads_as_its_makers_library_reads_it(narrow, tmp_path, name):
    stored = load_file(DATA / "quantized.safetensors")
    tensors = {OUT + key.partition("/")[2]: value for key, value in stored.items() if key.startswith(f"{name}/")}
    expected = tensors.pop(OUT + "product")
    folder = shutil.copytree(narrow, tmp_path / "model")
    change_weights(folder, lambda weights: (weights.pop(OUT + "weight"), weights.update(tensors)))
    for file, fields in MAKERS[name].items():
        change_config(folder, **fields) if file == "config.json" else (folder / file).write_text(json.dumps(fields))
    product = read(folder, "0.out").dequantize() @ torch.arange(128.0).sin()
    torch.testing.assert_close(product, expected)


@pytest.mark.parametrize("name", FORMATS)
def test_whole_models_and_any_rectangle_of_their_matrices(mixture, tmp_path, name):
    quantized, plain = write_quantized(mixture, tmp_path, name, skipped=["mlp.gate."] + ["lm_head"] * (name != "gptq"))
    rows = [range(3, 30), range(41, 96)]
    for key, expert, cut in (("0.qkv", 0, None), ("0.down", 0, range(96, 192)), ("1.experts_up", 2, range(32, 96))):
        columns = None if name == "gptq" else cut
        rectangle = read(quantized, key, rows, columns, expert=expert)
        assert rectangle.group % 32 == 0
        expected = read(plain, key, expert=expert)[[*rows[0], *rows[1]]]
        assert torch.equal(rectangle.dequantize(), expected[:, list(columns)] if columns else expected)
    on_disk = (quantized / "model.safetensors").stat().st_size
    assert 0.9 < checkpoint(quantized).config.weight_bytes(4) / on_disk < 1.15
    check_tiny(quantized, ("cpu", "reference"), lengths=(1, 45), count=3, oracle=plain)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["gptq", "fp8", "modelopt", "awq"])
def test_whole_models_on_triton(narrow, tmp_path, name):
    quantized, plain = write_quantized(narrow, tmp_path, name, skipped=["lm_head", "mlp"])
    check_tiny(quantized, ["triton"], lengths=[3], count=1, oracle=plain)


def test_fp8_experts_in_one_tensor(tmp_path):
    source = write_tiny(tmp_path / "source", "mixtral", fused=True, num_hidden_layers=1, **SHAPE)
    quantized, plain = write_quantized(source, tmp_path, "fp8")
    for key, expert in (("0.experts_up", 3), ("0.experts_down", 1)):
        assert torch.equal(read(quantized, key, expert=expert).dequantize(), read(plain, key, expert=expert))


def test_what_shares_a_kernel_call_with_a_module_of_floats_becomes_floats(mixture, tmp_path):
    skipped = ["lm_head", "mlp.gate.", "0.self_attn.k_proj", "experts.2.down_proj"]
    quantized, plain = write_quantized(mixture, tmp_path, "awq", skipped)
    config = checkpoint(quantized).config
    floats = {key for key, weight in config.weights().items() if weight.quantizable and not config.is_quantized(weight)}
    assert floats == {"head", "0.qkv", "1.experts_down"}
    assert isinstance(read(quantized, "1.qkv"), Quantized)
    check_tiny(quantized, lengths=[9], count=2, oracle=plain)


def test_gptq_settings_in_a_file_of_their_own_that_leaves_out_desc_act(mixture, tmp_path):
    quantized, plain = write_quantized(mixture, tmp_path, "gptq")
    (change_config(quantized, "quantization_config") / "quantize_config.json").write_text('{"bits":4,"group_size":32}')
    assert torch.equal(read(quantized, "0.up").dequantize(), read(plain, "0.up"))
    assert "order of activations (desc_act)" in refusal(quantized, tensor_parallel_size=2)


def test_settings_that_a_quantized_checkpoint_cannot_meet(mixture, tmp_path):
    quantized, _ = write_quantized(mixture, tmp_path, "fp8")
    assert prepared(quantized, tensor_parallel_size=2).config.quantization.method == "fp8"
    assert "already quantized (fp8)" in refusal(quantized, quantization="int8")
    with pytest.raises(ModelError, match="192 quantized inputs do not make 4 multiples of 32"):
        checkpoint(quantized).check_shards(4)
    change_config(quantized, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert "do not fit their quantization_config" in refusal(quantized)
    assert "is F8_E4M3, not a 16- or 32-bit float" in refusal(change_config(quantized, "quantization_config"))


def mixed(algorithms):
    layers = {module: {"quant_algo": algorithm} for module, algorithm in algorithms.items()}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def tensors(kind, bits, form):
    groups = {"group_0": {"weights": {"type": kind, "num_bits": bits}}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "bitsandbytes"}, "the bitsandbytes method"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fp8 whose fmt is e5m2"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        ({"quant_algo": "W4A8_NVFP4_FP8", "group_size": 32}, "ModelOpt's W4A8_NVFP4_FP8 in groups of 32"),
        (mixed({"a": "FP8", "b": "W4A16_AWQ"}), "ModelOpt's W4A16_AWQ"),
        (mixed({}), "ModelOpt's MIXED_PRECISION, and names no quantized_layers"),
        (tensors("int", 3, "pack-quantized"), "compressed-tensors int3 (pack-quantized)"),
        (tensors("int", 4, "marlin-24"), "compressed-tensors int4 (marlin-24)"),
        (tensors("float", 6, "mxfp6-pack-quantized"), "compressed-tensors float6 (mxfp6-pack-quantized)"),
        (tensors("float", 8, "float-quantized") | {"transform_config": {"a": 1}}, "compressed-tensors transforms"),
        (FORMATS["awq"] | {"version": "GEMV"}, "AWQ in the gemv layout"),
        (FORMATS["awq"] | {"group_size": 16}, "awq in groups of 16"),
        (FORMATS["gptq"] | {"bits": 3}, "3-bit GPTQ"),
        (FORMATS["gptq"] | {"checkpoint_format": "marlin"}, "GPTQ in the marlin layout"),
        (FORMATS["gptq"] | {"dynamic": {"+:.*down_proj": {"bits": 2}}}, "2-bit GPTQ"),
    ],
)
def test_other_schemes_are_refused_by_name_with_no_need_of_the_weights(tmp_path, settings, expected):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": settings}))
    assert refusal(tmp_path).startswith(f"UnsupportedModel: The model is quantized with {expected}")
