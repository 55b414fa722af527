"""Writes whole checkpoints in each quantized format. tests/engine/data has what the formats' makers write."""

import shutil

import torch

from tests.support.models import change_config, change_weights

FORMATS = {
    "fp8": {"quant_method": "fp8", "weight_block_size": [16, 64]},
    "modelopt": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "modelopt blocks": {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": 32},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
    "gptq v2": {"quant_method": "gptq", "bits": 4, "group_size": -1, "checkpoint_format": "gptq_v2"},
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
                make = _four_bit if "bits" in settings else _float8
                floats[key], tensors = make(weights.pop(key).shape, settings, generator)
                # A tensor of fused experts has no .weight to its name.
                stem = key.removesuffix("weight")
                weights |= {
                    stem + (part if stem != key else part.removeprefix("weight")): t for part, t in tensors.items()
                }

    quantized = change_weights(shutil.copytree(source, folder / "quantized"), quantize)
    plain = change_weights(shutil.copytree(source, folder / "plain"), lambda weights: weights.update(floats))
    return change_config(quantized, quantization_config=settings), plain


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


def _four_bit(shape, settings, generator):
    outputs, inputs = shape
    groups = torch.arange(inputs) // (settings["group_size"] % (inputs + 1))
    if settings.get("desc_act"):
        # Matrices with the same inputs have the same order.
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
    values = torch.randint(16, (inputs, outputs), generator=generator)
    zeros = torch.randint(16, (int(groups.max()) + 1, outputs), generator=generator)
    scales = _scales(zeros.shape, generator).half() / 2
    floats = ((values - zeros[groups]) * scales.float()[groups]).T
    if settings["quant_method"] == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return floats, {"qweight": _words(values, order), "qzeros": _words(zeros, order), "scales": scales}
    zeros = zeros if "checkpoint_format" in settings else (zeros - 1) % 16
    return floats, {"qweight": _words(values.T).T, "qzeros": _words(zeros), "scales": scales, "g_idx": groups.int()}


def _words(numbers, order=range(8)):
    return (numbers.unflatten(1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)).sum(-1).int()
