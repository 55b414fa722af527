"""Quantizes with NVIDIA's ModelOpt, in the environment of requirements.txt. common.py says how it is asked."""

import copy

import modelopt.torch.quantization as mtq
import torch
from common import TEXTS, serve
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, INT8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import load_file


def settings_of(recipe):
    if recipe != "mixed":
        return copy.deepcopy(getattr(mtq, f"{recipe}_CFG"))
    # As in NVIDIA's Qwen3.6: FP8 for attention, and NVFP4 for the MLPs and the head.
    settings = copy.deepcopy(mtq.FP8_DEFAULT_CFG)
    nvfp4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
    for modules in ("*mlp*", "*lm_head*"):
        settings["quant_cfg"] += [
            {"quantizer_name": f"{modules}weight_quantizer", "cfg": nvfp4, "enable": True},
            {"quantizer_name": f"{modules}input_quantizer", "enable": False},
        ]
    return settings


def dequantized(tensors, name):
    """ModelOpt cannot load what it exports, so its classes for each type read the tensors."""
    values, scale = tensors[name], tensors.get(f"{name}_scale")
    if scale is None:
        return values
    outputs, width = values.shape
    if values.dtype == torch.uint8:
        double_scale = tensors.get(f"{name}_scale_2")
        kind, size = MXFP4QTensor if double_scale is None else NVFP4QTensor, 2 * width // scale.shape[1]
        tensor = kind(torch.Size([outputs, 2 * width]), torch.float32, values)
        return tensor.dequantize(scale=scale, double_scale=double_scale, block_sizes={-1: size})
    kind = INT8QTensor if values.dtype == torch.int8 else MXFP8QTensor if scale.dtype == torch.uint8 else FP8QTensor
    tensor = kind(values.shape, torch.float32, values)
    if scale.ndim == 4:
        return tensor.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return tensor.dequantize(scale=scale[:, None] if scale.ndim == 1 else scale)


def quantize(model, tokenizer, recipe, folder):
    def calibrate(model):
        for text in TEXTS:
            model(**tokenizer(text, return_tensors="pt"))

    if recipe == "mixed":
        model.config.tie_word_embeddings = False
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        model.all_tied_weights_keys = {}
    mtq.quantize(model, settings_of(recipe), calibrate)
    export_hf_checkpoint(model, export_dir=folder)
    tensors = load_file(folder / "model.safetensors")
    return {name: dequantized(tensors, name) for name in tensors if name.endswith(".weight")}


serve(quantize)
