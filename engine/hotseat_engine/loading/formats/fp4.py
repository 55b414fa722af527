"""FP4 (E2M1), two to a byte. MXFP4 scales each 32 by a power of two, and NVFP4 each 16 by FP8 and a global scale."""

from dataclasses import dataclass

import torch

from hotseat_engine.loading.formats.base import Move, QuantizedWeight, as_slice
from hotseat_engine.loading.formats.checkpoint import StoredTensor, Tensors, find_tensor
from hotseat_engine.loading.formats.groups import find_blocks, read_blocks, unpack, word_slice
from hotseat_engine.spec.quantization import Scheme
from hotseat_kernels.quantized import Quantized

NVFP4 = Scheme(format="nvfp4", bits=4, group_size=16)
MXFP4 = Scheme(format="mxfp4", bits=4, group_size=32)


@dataclass(frozen=True, kw_only=True)
class Fp4Weight(QuantizedWeight):
    global_scale: StoredTensor | None = None
    global_rows: int = 0
    """The outputs that share a global scale."""
    divides: bool = False
    """compressed-tensors divides by its global scale, and ModelOpt multiplies."""

    def read(self, rows: range, columns: range | None, move: Move) -> Quantized:
        columns, group_size = columns or range(self.inputs), self.scheme.group_size
        pairs = self.values.view().flatten(1)[as_slice(rows), word_slice(columns, 2)]
        values = unpack(move(pairs), columns, 4)
        scales = move(self.scales.view()[as_slice(rows), word_slice(columns, group_size)]).contiguous()
        if self.global_scale is None:
            return Quantized(values, scales.view(torch.float8_e8m0fnu), group_size, fp4=True)
        factors = read_blocks(self.global_scale, self.values.shape[0], self.global_rows, rows, move).float().flatten()
        factors = 1 / factors if self.divides else factors
        if (repeats := group_size // NVFP4.group_size) > 1:
            # Some of ModelOpt's recipes have longer groups than the kernels take.
            scales = scales.view(torch.uint8).repeat_interleave(repeats, 1).view(scales.dtype)
        return Quantized(values, scales, NVFP4.group_size, fp4=True, row_scales=factors)


def find_nvfp4(tensors: Tensors, module: str, shape: tuple[int, int], scheme: Scheme) -> Fp4Weight | None:
    if (name := _values_name(tensors, module)) is None:
        return None
    outputs, inputs = shape
    divides = name.endswith("packed")
    values = find_tensor(tensors, name, (outputs, -(-inputs // 2)), ["U8"])
    scales = find_tensor(tensors, f"{module}weight_scale", (outputs, -(-inputs // scheme.group_size)), ["F8_E4M3"])
    global_scale = find_tensor(tensors, module + ("weight_global_scale" if divides else "weight_scale_2"), None)
    return Fp4Weight(
        scheme=scheme,
        inputs=inputs,
        values=values,
        scales=scales,
        global_scale=global_scale,
        global_rows=find_blocks(global_scale, (outputs, 1), scheme)[0],
        divides=divides,
    )


def find_mxfp4(tensors: Tensors, module: str, shape: tuple[int, int], scheme: Scheme) -> Fp4Weight | None:
    outputs, inputs = shape
    groups = -(-inputs // scheme.group_size)
    if f"{module}weight_blocks" in tensors:
        values = find_tensor(tensors, f"{module}weight_blocks", (outputs, groups, scheme.group_size // 2), ["U8"])
        scales_name = f"{module}weight_scales"
    elif name := _values_name(tensors, module):
        values, scales_name = find_tensor(tensors, name, (outputs, -(-inputs // 2)), ["U8"]), f"{module}weight_scale"
    else:
        return None
    scales = find_tensor(tensors, scales_name, (outputs, groups), ["U8", "F8_E8M0"])
    return Fp4Weight(scheme=scheme, inputs=inputs, values=values, scales=scales)


def _values_name(tensors: Tensors, module: str) -> str | None:
    names = (f"{module}weight_packed", f"{module}weight")
    return next((name for name in names if name in tensors and tensors[name].dtype == "U8"), None)
