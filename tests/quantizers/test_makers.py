"""Checkpoints that llmcompressor and ModelOpt write themselves, against the floats that they read back from them."""

import pytest

from hotseat_engine import LLM
from hotseat_engine.loading.model_config import read_config
from tests.support.models import Oracle, greedy, prepared, refusal, write_tiny

TOLERANCE = 0.05
PROMPTS = [
    "The capital of France is Paris, and the capital of Italy is Rome. The longest river in the world is",
    "import math\n\ndef area(radius):\n",
    "Once",
]
RECIPES = {
    "llmcompressor": [
        *("W4A16", "W4A16_ASYM", "W4A16_GPTQ", "W4A8", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"),
        *("NVFP4", "MXFP4", "MXFP8", "mixed"),
    ],
    "modelopt": [
        *("FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_2D_BLOCKWISE_WEIGHT_ONLY", "INT8_WEIGHT_ONLY"),
        *("INT8_DEFAULT", "NVFP4_DEFAULT", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "MXFP4_DEFAULT", "MXFP8_DEFAULT", "mixed"),
    ],
}
"""By the makers' names for their presets."""


def case(maker, *arguments):
    """A maker's tests run in one worker, so that it starts once."""
    return pytest.param(maker, *arguments, marks=pytest.mark.xdist_group(maker))


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}
    return write_tiny(tmp_path_factory.mktemp("mixture"), "qwen3_moe", **sizes)


def difference(quantized, plain):
    """The largest in the logprobs of the five likeliest tokens, at each of the tokens that are generated."""
    # The settings alone give the size that the tensors then show.
    stated, found = read_config(quantized), prepared(quantized).config
    assert stated.weight_bytes(2) == found.weight_bytes(2) < 2 * found.num_parameters()
    oracle = Oracle(plain)
    with LLM(quantized, device="cpu", max_model_len=128, kv_cache_memory_bytes="32Mi", cpu_threads=1) as llm:
        return max(oracle.check_greedy(each, TOLERANCE) for each in llm.generate(PROMPTS, greedy(16)))


@pytest.mark.parametrize(("maker", "recipe"), [case(maker, recipe) for maker in RECIPES for recipe in RECIPES[maker]])
def test_smollm2_matches_the_makers_dequantized_model(quantize, smol, maker, recipe):
    print(f"{maker} {recipe}: off by {difference(*quantize(maker, smol, recipe)):.5f}")


@pytest.mark.parametrize(("maker", "recipe"), [case("llmcompressor", "NVFP4"), case("modelopt", "W4A16_NVFP4")])
def test_experts(quantize, mixture, maker, recipe):
    print(f"{maker} {recipe} in experts: off by {difference(*quantize(maker, mixture, recipe)):.5f}")


@pytest.mark.parametrize(
    ("maker", "recipe", "words"),
    [
        case("llmcompressor", "W3A16", "compressed-tensors int3"),
        case("llmcompressor", "MXFP6A16", "compressed-tensors float6"),
        case("modelopt", "INT8_SMOOTHQUANT", "pre_quant_scale"),
    ],
)
def test_other_formats_are_refused_by_name(quantize, smol, maker, recipe, words):
    assert words in refusal(quantize(maker, smol, recipe)[0])
