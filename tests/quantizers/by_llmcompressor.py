"""Quantizes with llmcompressor, in the environment of requirements.txt. common.py says how it is asked."""

import functools

import torch
from common import TEXTS, serve
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4 import base as nvfp4
from compressed_tensors.config import CompressionFormat
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from safetensors.torch import load_file


def group(preset, *targets, **weights):
    scheme = preset_name_to_scheme(preset, list(targets) or ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=weights)
    return scheme


def groups_of(recipe):
    if recipe == "mixed":
        return [
            group("FP8_DYNAMIC", "re:.*[qkv]_proj"),
            group("W8A16", "re:.*down_proj", group_size=32),
            group("W4A16_ASYM", "re:.*o_proj", group_size=64),
            group("NVFP4A16"),
        ]
    # The presets' groups of 128 do not divide SmolLM2's 576.
    preset = recipe.removesuffix("_GPTQ")
    return [group(preset, group_size=64) if preset.startswith(("W3A", "W4A", "W8A16")) else group(preset)]


def quantize(model, tokenizer, recipe, folder):
    groups = {f"group_{index}": each for index, each in enumerate(groups_of(recipe))}
    modifier = GPTQModifier if recipe.endswith("_GPTQ") else QuantizationModifier
    oneshot(
        model=model,
        processor=tokenizer,
        recipe=modifier(config_groups=groups, ignore=["lm_head"]),
        dataset=Dataset.from_dict(dict(tokenizer(TEXTS))),
        num_calibration_samples=len(TEXTS),
    )
    model.save_pretrained(folder, save_compressed=True)
    return dequantized(model, load_file(folder / "model.safetensors"))


def dequantized(model, tensors):
    """Module by module, since `transformers` drops the global scales of experts when it loads the checkpoint."""
    tensors = {name: each.float() if each.dtype == torch.bfloat16 else each for name, each in tensors.items()}
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            keys = [key for key in tensors if key.startswith(f"{name}.")]
            own = {key.removeprefix(f"{name}."): tensors.pop(key) for key in keys}
            compressor = BaseCompressor.get_value_from_registry(CompressionFormat(scheme.format).value)
            tensors[f"{name}.weight"] = compressor.decompress(own, scheme)["weight"].detach().float()
    return tensors


# The library would round NVFP4's weights to bfloat16, which changes logprobs by more than anything in Hotseat does.
nvfp4.unpack_fp4_from_uint8 = functools.partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)
serve(quantize)
