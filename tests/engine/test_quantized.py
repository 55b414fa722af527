"""Quantized checkpoints: single matrices against their makers' libraries, and whole models against `transformers`."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from hotseat_engine import LLM, ModelError
from hotseat_engine.loading.model_config import read_config
from hotseat_engine.loading.weight_loader import WeightLoader
from hotseat_engine.loading.weights import CheckpointWeights
from hotseat_engine.spec.sharding import Shard
from hotseat_kernels.cpu.backend import CpuKernels
from hotseat_kernels.quantized import Quantized
from tests.support.adapters import write_lora
from tests.support.models import (
    EXPERTS,
    Oracle,
    change_config,
    change_weights,
    check_tiny,
    greedy,
    prepared,
    refusal,
    write_tiny,
)
from tests.support.quantized import FORMATS, SHAPE, write_quantized

DATA = Path(__file__).parent / "data"
MAKERS = json.loads((DATA / "quantized.json").read_text())
OUT = "model.layers.0.self_attn.o_proj."


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8, "num_hidden_layers": 1}
    return write_tiny(tmp_path_factory.mktemp("narrow"), **sizes)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 32, "num_hidden_layers": 1}
    return write_tiny(tmp_path_factory.mktemp("wide"), **sizes)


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
        assert rectangle.group % (16 if rectangle.fp4 else 32) == 0
        expected = read(plain, key, expert=expert)[[*rows[0], *rows[1]]]
        assert torch.equal(rectangle.dequantize(), expected[:, list(columns)] if columns else expected)
    on_disk = (quantized / "model.safetensors").stat().st_size
    assert 0.9 < checkpoint(quantized).config.weight_bytes(4) / on_disk < 1.15
    check_tiny(quantized, lengths=(1, 45), count=3, oracle=plain)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "gptq"])
def test_each_of_four_ranks_holds_its_share_in_the_bytes_that_were_planned(mixture, tmp_path, name):
    quantized, plain = write_quantized(mixture, tmp_path, name)
    stored, floats, kernels = checkpoint(quantized), checkpoint(plain), CpuKernels(torch.float32, 1)
    config = stored.config
    stored.check_shards(2)
    assert read_config(quantized).weight_bytes(4) == config.weight_bytes(4)
    weights = [weight for weight in config.weights().values() if config.is_quantized(weight)]
    assert len(weights) == 8
    held = 0
    for shard in (Shard(config, 2, 2, rank) for rank in range(4)):
        loader = WeightLoader(stored, kernels, shard, int8=False, on_loaded=lambda count: None)
        for weight in (weight for weight in weights if weight.layer in shard.layers):
            matrices = loader.experts(weight).matrices if weight.experts else [loader.linear(weight).weight]
            expected = floats.read(weight, shard.rows(weight), shard.columns(weight), expert=weight.copies - 1)
            inputs = torch.eye(expected.shape[1])
            torch.testing.assert_close(kernels.linear(inputs, matrices[-1]), expected.T, atol=1e-3, rtol=1e-3)
            held += sum(matrix.data.nbytes for matrix in matrices)
        loader.close()
    # At these sizes, the padding of a rank's last span shows.
    planned = sum(weight.copies * config.quantization.weight_bytes(weight) for weight in weights)
    assert 1 <= held / planned < 1.08


@pytest.mark.parametrize("name", FORMATS)
def test_a_matrix_of_a_real_width_takes_exactly_the_planned_bytes(wide, tmp_path, name):
    stored = checkpoint(write_quantized(wide, tmp_path, name)[0])
    weight = stored.config.weights()["0.out"]
    matrix = CpuKernels(torch.bfloat16, 1).pack(stored.read(weight))
    order_bytes = 0 if matrix.order is None else matrix.order.nbytes
    assert matrix.data.nbytes + order_bytes == stored.config.quantization.weight_bytes(weight)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["modelopt mixed", "w4a16 with zeros"])
def test_four_processes_give_the_logprobs_of_the_floats(mixture, tmp_path, name):
    quantized, plain = write_quantized(mixture, tmp_path, name)
    with LLM(quantized, device="cpu", dtype="float32", tensor_parallel_size=2, pipeline_parallel_size=2) as llm:
        (completion,) = llm.generate([list(range(30))], greedy(4))
    Oracle(plain).check_greedy(completion, 1e-3)


@pytest.mark.parametrize("name", ["nvfp4", "modelopt nvfp4"])
def test_fused_projections_keep_their_own_global_scales(mixture, tmp_path, name):
    quantized, plain = write_quantized(mixture, tmp_path, name)
    fused = read(quantized, "0.qkv")
    assert len(fused.row_scales.unique()) > 1
    assert torch.equal(fused.dequantize(), read(plain, "0.qkv"))


def test_random_mxfp4_blocks_of_gpt_oss_read_as_transformers_reads_them(tmp_path):
    folder = write_tiny(tmp_path, "gpt_oss", hidden_size=64, intermediate_size=96, num_hidden_layers=1, **EXPERTS)
    generator, expected = torch.Generator().manual_seed(0), {}

    def quantize(weights):
        for part in ("gate_up", "down"):
            name = f"model.layers.0.mlp.experts.{part}_proj"
            experts, inputs, outputs = weights.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator).byte()
            scales = torch.randint(100, 140, blocks.shape[:3], generator=generator).byte()
            weights.update({f"{name}_blocks": blocks, f"{name}_scales": scales})
            expected[part] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)[3].T

    change_config(change_weights(folder, quantize), quantization_config={"quant_method": "mxfp4"})
    gate_then_up = torch.cat([expected["gate_up"][::2], expected["gate_up"][1::2]])
    assert torch.equal(read(folder, "0.experts_up", expert=3).dequantize(), gate_then_up)
    assert torch.equal(
        read(folder, "0.experts_down", None, range(32, 96), expert=3).dequantize(), expected["down"][:, 32:]
    )


@pytest.mark.parametrize("name", ["modelopt mixed", "mxfp4", "w4a16", "w8a8", "gptq 8"])
def test_a_lora_on_top_gives_what_it_does_on_the_floats(narrow, tmp_path, name):
    adapter, found = write_lora(tmp_path / "lora", narrow, size=0.1), []
    for folder in write_quantized(narrow, tmp_path, name):
        llm = LLM(folder, device="cpu", dtype="float32", max_model_len=32)
        llm.load_adapter("lora", adapter)
        completions = llm.generate([[5, 6, 7]] * 2, [greedy(3), replace(greedy(3), adapter="lora")])
        found.append([[sample.logprob for sample in each.samples] for each in completions])
    (alone, adapted), (_, expected) = found
    assert adapted == pytest.approx(expected, abs=1e-3)
    assert adapted != pytest.approx(alone, abs=0.01)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "gptq v2"])
def test_any_tensor_that_is_missing_cut_short_or_of_another_type_is_refused_with_its_module(narrow, tmp_path, name):
    folder, _ = write_quantized(narrow, tmp_path, name)
    config, whole = read_config(folder), load_file(folder / "model.safetensors")
    whole = {key: tensor.clone() for key, tensor in whole.items()}
    optional = ("input_scale", "weight_shape", *(() if name == "gptq" else ("g_idx",)))
    for key in (key for key in whole if key.startswith(OUT) and not key.endswith(optional)):
        tensor, others = whole[key], {other: whole[other] for other in whole if other != key}
        resized = tensor[:-1].clone() if tensor.numel() > 1 else tensor.repeat(3)
        for damaged in ({}, {key: resized}, {key: tensor.float().short()}):
            save_file(others | damaged, folder / "model.safetensors")
            with pytest.raises(ModelError, match=r"layers\.0\.self_attn\.o_proj\."):
                CheckpointWeights(folder, config)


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


def test_two_scales_in_a_row_are_not_taken_for_those_of_two_halves(narrow, tmp_path):
    quantized, _ = write_quantized(narrow, tmp_path, "modelopt")
    change_weights(quantized, lambda weights: weights.update({OUT + "weight_scale": torch.ones(1, 2)}))
    assert "weight_scale is [1, 2] for a matrix of [64, 128]" in refusal(quantized)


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
