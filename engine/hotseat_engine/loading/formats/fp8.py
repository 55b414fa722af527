"""FP8 (E4M3) with a scale for each block, row or matrix. MXFP8 is that with a power of two for each 32 inputs."""

from dataclasses import dataclass

import torch

from hotseat_engine.loading.formats.base import Move, QuantizedWeight, as_slice
from hotseat_engine.loading.formats.checkpoint import FLOAT_DTYPES, Tensors, find_tensor
from hotseat_engine.loading.formats.groups import find_blocks, read_blocks, regroup
from hotseat_engine.spec.quantization import Scheme
from hotseat_kernels.quantized import Quantized


@dataclass(frozen=True, kw_only=True)
class Fp8Weight(QuantizedWeight):
    block_rows: int

    def read(self, rows: range, columns: range | None, move: Move) -> Quantized:
        columns = columns or range(self.inputs)
        values = move(self.values.view()[as_slice(rows), as_slice(columns)])
        scales = read_blocks(self.scales, self.values.shape[0], self.block_rows, rows, move)
        if scales.itemsize == 1:
            scales = scales.view(torch.float8_e8m0fnu)
        group_size, groups = regroup(self.scheme.group_size, self.inputs, columns, values.device)
        return Quantized(values, scales.float()[:, groups], group_size)


def find(tensors: Tensors, module: str, shape: tuple[int, int], scheme: Scheme) -> Fp8Weight | None:
    if f"{module}weight" not in tensors or tensors[f"{module}weight"].dtype != "F8_E4M3":
        return None
    values = find_tensor(tensors, f"{module}weight", shape, ["F8_E4M3"])
    # Despite its name, weight_scale_inv multiplies too.
    name = f"{module}weight_scale_inv" if f"{module}weight_scale_inv" in tensors else f"{module}weight_scale"
    scales = find_tensor(tensors, name, None, [*FLOAT_DTYPES, "U8", "F8_E8M0"])
    block_rows, group_size = find_blocks(scales, shape, scheme)
    # The engine reads the checkpoint again with this scheme, and needs the settings' block to find the same scales.
    found = Scheme(format="fp8", bits=8, group_size=group_size, block_rows=scheme.block_rows)
    return Fp8Weight(scheme=found, inputs=shape[1], values=values, scales=scales, block_rows=block_rows)
