"""Writes whole checkpoints in each quantized format. tests/engine/data has what the formats' makers write."""

import shutil

import torch
from transformers.integrations.mxfp4 import FP4_VALUES

from tests.support.models import change_config, change_weights


def compressed_tensors(form, kind, bits, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": kind, "num_bits": bits, **weights}}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups, "ignore": ["lm_head"]}


def mixed_precision(algorithms):
    layers = {module: {"quant_algo": algorithm} for module, algorithm in algorithms.items()}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


FORMATS = {
    "fp8": {"quant_method": "fp8", "weight_block_size": [16, 64]},
    "modelopt": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "modelopt blocks": {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": 32},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
    "gptq v2": {"quant_method": "gptq", "bits": 4, "group_size": -1, "checkpoint_format": "gptq_v2"},
    "gptq 8": {"quant_method": "gptq", "bits": 8, "group_size": 32},
    "w4a16": compressed_tensors("pack-quantized", "int", 4, group_size=32),
    "w4a16 with zeros": compressed_tensors("pack-quantized", "int", 4, group_size=32, symmetric=False),
    "w8a16 with zeros": compressed_tensors("pack-quantized", "int", 8, group_size=32, symmetric=False),
    "w8a8": compressed_tensors("int-quantized", "int", 8),
    "nvfp4": compressed_tensors("nvfp4-pack-quantized", "float", 4, group_size=16),
    "mxfp4": compressed_tensors("mxfp4-pack-quantized", "float", 4, group_size=32),
    "modelopt nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
    "modelopt nvfp4 by 32": {"quant_method": "modelopt", "quant_algo": "W4A8_NVFP4_FP8", "group_size": 32},
    "modelopt mixed": mixed_precision({"self_attn": "FP8", "linear_attn": "FP8", "mlp": "W4A16_NVFP4"}),
}
# Wide enough for several groups, and for two ranks.
SHAPE = {"hidden_size": 96, "intermediate_size": 192, "num_attention_heads": 8, "vocab_size": 264}


def write_quantized(source, folder, name, skipped=("lm_head", "mlp.gate.")):
    """Two copies of the model with new random matrices: in this format, and as the same numbers in floats."""
    settings, floats = FORMATS[name], {}

    def quantize(weights):
        generator = torch.Generator().manual_seed(0)
        for key, weight in list(weights.items()):
            if weight.ndim > 1 and not any(word in key for word in ("embed", *skipped)):
                floats[key], tensors = _matrix(key, weights.pop(key).shape, settings, generator)
                # A tensor of fused experts has no .weight to its name.
                stem = key.removesuffix("weight")
                weights |= {
                    stem + (part if stem != key else part.removeprefix("weight")): t for part, t in tensors.items()
                }

    quantized = change_weights(shutil.copytree(source, folder / "quantized"), quantize)
    plain = change_weights(shutil.copytree(source, folder / "plain"), lambda weights: weights.update(floats))
    return change_config(quantized, quantization_config=settings), plain


def _matrix(key, shape, settings, generator):
    """A random matrix as floats, and as the tensors that follow its module's name."""
    if "bits" in settings:
        return _gptq_or_awq(shape, settings, generator)
    if groups := settings.get("config_groups"):
        weights = groups["group_0"]["weights"]
        if weights["type"] == "int":
            return _integers(shape, weights, generator)
        return _fp4(shape, weights["group_size"], generator, by_modelopt=False)
    algorithms = [each["quant_algo"] for module, each in settings.get("quantized_layers", {}).items() if module in key]
    if any("NVFP4" in each for each in algorithms or [settings.get("quant_algo", "")]):
        return _fp4(shape, settings.get("group_size", 16), generator, by_modelopt=True)
    return _float8(shape, settings, generator)


def _scales(shape, generator):
    """Powers of two, so that no back end rounds them."""
    return 2.0 ** torch.randint(-6, -3, shape, generator=generator)


def _float8(shape, settings, generator):
    *experts, outputs, inputs = shape
    rows, group = settings.get("weight_block_size") or [settings.get("group_size", 1000)] * 2
    values = (torch.randn(shape, generator=generator) * 4).to(torch.float8_e4m3fn)
    scales = _scales((*experts, -(-outputs // rows), -(-inputs // group)), generator)
    floats = values.float() * scales[..., torch.arange(outputs) // rows, :][..., torch.arange(inputs) // group]
    if settings["quant_method"] == "fp8":
        return floats, {"weight": values, "weight_scale_inv": scales}
    scales = scales[:, None, :, None] if "group_size" in settings else scales.squeeze()
    return floats, {"weight": values, "weight_scale": scales, "input_scale": torch.tensor(1.0)}


def _fp4(shape, group, generator, by_modelopt):
    outputs, inputs = shape
    codes = torch.randint(16, shape, generator=generator)
    pairs, scales = (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), _scales((outputs, inputs // group), generator)
    floats = torch.tensor(FP4_VALUES)[codes] * scales.repeat_interleave(group, 1)
    if group == 32 and not by_modelopt:
        return floats, {"weight_packed": pairs, "weight_scale": (scales.log2() + 127).byte()}
    # Matrices that are fused get different global scales.
    factor = 2.0 ** torch.randint(-11, -3, (), generator=generator)
    tensors = {"weight_scale": (scales / factor).to(torch.float8_e4m3fn)}
    if by_modelopt:
        return floats, tensors | {"weight": pairs, "weight_scale_2": factor, "input_scale": torch.tensor(1.0)}
    return floats, tensors | {"weight_packed": pairs, "weight_global_scale": 1 / factor[None]}


def _integers(shape, weights, generator):
    (outputs, inputs), bits, group = shape, weights["num_bits"], weights.get("group_size", shape[1])
    values, middle = torch.randint(2**bits, shape, generator=generator), 2 ** (bits - 1)
    scales = _scales((outputs, inputs // group), generator).bfloat16() * 4 / middle
    zeros, tensors = torch.full(scales.shape, middle), {"weight_scale": scales}
    if not weights.get("symmetric", True):
        zeros = torch.randint(2**bits, scales.shape, generator=generator)
        tensors["weight_zero_point"] = _words(zeros.T, bits).T
    floats = (values - zeros.repeat_interleave(group, 1)) * scales.float().repeat_interleave(group, 1)
    if "group_size" not in weights:
        return floats, tensors | {"weight": (values - middle).char()}
    return floats, tensors | {"weight_packed": _words(values, bits), "weight_shape": torch.tensor(shape)}


def _gptq_or_awq(shape, settings, generator):
    (outputs, inputs), bits = shape, settings["bits"]
    groups = torch.arange(inputs) // (settings["group_size"] % (inputs + 1))
    if settings.get("desc_act"):
        # Matrices with the same inputs have the same order.
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
    values = torch.randint(2**bits, (inputs, outputs), generator=generator)
    zeros = torch.randint(2**bits, (int(groups.max()) + 1, outputs), generator=generator)
    scales = _scales(zeros.shape, generator).half() * 8 / 2**bits
    floats = ((values - zeros[groups]) * scales.float()[groups]).T
    if settings["quant_method"] == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return floats, {"qweight": _words(values, 4, order), "qzeros": _words(zeros, 4, order), "scales": scales}
    zeros = zeros if "checkpoint_format" in settings else (zeros - 1) % 2**bits
    packed = {"qweight": _words(values.T, bits).T, "qzeros": _words(zeros, bits)}
    return floats, packed | {"scales": scales, "g_idx": groups.int()}


def _words(numbers, bits, order=slice(None)):
    return (numbers.unflatten(1, (-1, 32 // bits))[..., order] << torch.arange(0, 32, bits)).sum(-1).int()
