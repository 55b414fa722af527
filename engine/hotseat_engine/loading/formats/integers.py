"""Signed 4- and 8-bit integers as [outputs, inputs], which compressed-tensors stores in bytes or packs into words."""

from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor

from hotseat_engine.loading.formats import groups
from hotseat_engine.loading.formats.base import Move, QuantizedWeight, as_slice
from hotseat_engine.loading.formats.checkpoint import StoredTensor, Tensors, find_tensor
from hotseat_engine.spec.quantization import Scheme
from hotseat_kernels.quantized import Quantized


@dataclass(frozen=True, kw_only=True)
class IntegerWeight(QuantizedWeight):
    """Packing makes the numbers unsigned. Values are packed by input, and zero points by output."""

    block_rows: int
    zeros: StoredTensor | None

    def read(self, rows: range, columns: range | None, move: Move) -> Quantized:
        columns, bits, outputs = columns or range(self.inputs), self.scheme.bits, self.values.shape[0]
        if self.values.dtype == "I32":
            words = self.values.view()[as_slice(rows), groups.word_slice(columns, 32 // bits)]
            values = groups.unpack(move(words), columns, bits)
        else:
            values = self._unsigned(move(self.values.view()[as_slice(rows), as_slice(columns)]))
        group_size, own = groups.regroup(self.scheme.group_size, self.inputs, columns, values.device)
        scales = groups.read_blocks(self.scales, outputs, self.block_rows, rows, move)[:, own]
        zeros = None
        if self.zeros and self.zeros.dtype == "I32":
            zeros = groups.unpack(move(self.zeros.view()[groups.word_slice(rows, 32 // bits)]).T, rows, bits)[own].T
        elif self.zeros:
            zeros = self._unsigned(groups.read_blocks(self.zeros, outputs, self.block_rows, rows, move))[:, own]
        return groups.integers(values, scales, zeros, group_size, bits, self.input_groups)

    def _unsigned(self, numbers: Tensor) -> Tensor:
        return numbers.view(torch.uint8) + (1 << self.scheme.bits - 1)


def find(tensors: Tensors, module: str, shape: tuple[int, int], scheme: Scheme) -> IntegerWeight | None:
    (outputs, inputs), per_word = shape, 32 // scheme.bits
    if (packed := tensors.get(f"{module}weight_packed")) and packed.dtype == "I32":
        values = find_tensor(tensors, f"{module}weight_packed", (outputs, -(-inputs // per_word)), ["I32"])
    elif (plain := tensors.get(f"{module}weight")) and plain.dtype == "I8":
        values = find_tensor(tensors, f"{module}weight", shape, ["I8"])
        # A byte does not show how many of its bits are used, and 4-bit numbers are right as 8-bit ones too.
        scheme = replace(scheme, bits=8)
    else:
        return None
    scales = find_tensor(tensors, f"{module}weight_scale", None)
    block_rows, group_size = groups.find_blocks(scales, shape, scheme)
    zeros, name = None, f"{module}weight_zero_point"
    if name in tensors and tensors[name].dtype == "I32":
        zeros = find_tensor(tensors, name, (-(-outputs // per_word), -(-inputs // group_size)), ["I32"])
    elif scheme.has_zeros:
        zeros = find_tensor(tensors, name, scales.shape, ["I8"])
    found = replace(scheme, group_size=group_size, has_zeros=zeros is not None)
    found, input_groups = groups.find_order(tensors, f"{module}weight_g_idx", inputs, found)
    return IntegerWeight(
        scheme=found,
        inputs=inputs,
        values=values,
        scales=scales,
        input_groups=input_groups,
        block_rows=block_rows,
        zeros=zeros,
    )
