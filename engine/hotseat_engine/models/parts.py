"""One stored module's weight, of floats or quantized, and how to read a rectangle of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from hotseat_engine.api.errors import ModelError
from hotseat_engine.models.files import Stored
from hotseat_engine.spec.config import SMALLEST_GROUP, Dtype, Quantization
from hotseat_kernels.quantized import Quantized, Weight

Move = Callable[[Tensor], Tensor]
FLOATS: Mapping[str, Dtype] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# Where in a 32-bit word each of eight neighbours lies.
_GPTQ_SHIFTS = (0, 4, 8, 12, 16, 20, 24, 28)
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


class Part(Protocol):
    @property
    def group(self) -> int:
        """The inputs that share a scale, or 0 for floats."""

    def read(self, rows: range, columns: range | None, move: Move) -> Weight: ...


@dataclass(frozen=True, slots=True)
class Floats:
    weight: Stored
    transposed: bool = False
    group: int = 0

    def read(self, rows: range, columns: range | None, move: Move) -> Tensor:
        view = self.weight.view()
        if self.transposed:
            return move(view[_cut(columns) if columns else slice(None), _cut(rows)]).T
        return move(view[_cut(rows), _cut(columns)] if columns else view[_cut(rows)])


@dataclass(frozen=True, slots=True)
class Float8:
    weight: Stored
    scales: Stored
    block_rows: int
    """The outputs that share a scale."""
    group: int

    def read(self, rows: range, columns: range | None, move: Move) -> Quantized:
        outputs, inputs = self.weight.shape
        columns = columns or range(inputs)
        values = move(self.weight.view()[_cut(rows), _cut(columns)])
        grid = move(self.scales.view()).float().reshape(-(-outputs // self.block_rows), -1)
        group, groups = _regroup(self.group, inputs, columns, grid.device)
        blocks = torch.arange(rows.start, rows.stop, device=grid.device) // self.block_rows
        return Quantized(values, grid[blocks][:, groups], group)


@dataclass(frozen=True, slots=True)
class FourBit:
    """Stored as [in, out]. GPTQ packs eight inputs into a word and AWQ eight outputs. Both pack zeros by output."""

    scheme: Quantization
    inputs: int
    weight: Stored
    scales: Stored
    zeros: Stored
    input_groups: Stored | None
    """Each input's group, if they are not neighbours."""
    group: int

    def read(self, rows: range, columns: range | None, move: Move) -> Quantized:
        columns = columns or range(self.inputs)
        shifts = _AWQ_SHIFTS if self.scheme.method == "awq" else _GPTQ_SHIFTS
        if self.scheme.method == "awq":
            values = _unpack(move(self.weight.view()[_cut(columns), _words(rows)]), rows, shifts).T
        else:
            values = _unpack(move(self.weight.view()[_words(columns), _cut(rows)]).T, columns, shifts)
        group, groups = _regroup(self.group, self.inputs, columns, values.device)
        scales = move(self.scales.view()[:, _cut(rows)])[groups].T
        zeros = _unpack(move(self.zeros.view()[:, _words(rows)]), rows, shifts)[groups].T
        # It wraps: the first format can only have stored 15 for a zero point of 0.
        zeros = (zeros + self.scheme.zero_offset) & 15
        order = None
        if self.input_groups is not None:
            order = move(self.input_groups.view()).argsort(stable=True).int()
            values = values[:, order]
        return Quantized(values.contiguous(), scales.contiguous(), group, zeros.contiguous(), order)


def find_part(
    stored: Mapping[str, Stored], name: str, shape: tuple[int, ...], scheme: Quantization | None, transposed: bool
) -> Part:
    """Raises ModelError unless the tensors for `name`, which ends in .weight or .bias, make up this shape."""
    module = name.removesuffix("weight")
    if f"{module}pre_quant_scale" in stored:
        raise ModelError("UnsupportedModel", f"The weights have {module}pre_quant_scale, which Hotseat does not apply.")
    if scheme and len(shape) == 2:
        if scheme.method != "fp8" and f"{module}qweight" in stored:
            return _find_four_bit(stored, module, shape, scheme)
        if scheme.method == "fp8" and name in stored and stored[name].dtype == "F8_E4M3":
            return _find_float8(stored, module, shape, scheme)
    return Floats(find_tensor(stored, name, shape[::-1] if transposed else shape), transposed)


def find_tensor(
    stored: Mapping[str, Stored], name: str, shape: tuple[int, ...] | None, dtypes: Sequence[str] = tuple(FLOATS)
) -> Stored:
    if (tensor := stored.get(name)) is None:
        raise ModelError("BadWeights", f"The weights lack the tensor {name}.")
    if tensor.dtype not in dtypes:
        wanted = "a 16- or 32-bit float" if dtypes[0] in FLOATS else dtypes[0]
        raise ModelError("UnsupportedModel", f"The tensor {name} is {tensor.dtype}, not {wanted}.")
    if shape is not None and tensor.shape != shape:
        found = f"{tensor.name} is {list(tensor.shape)}"
        raise ModelError("BadWeights", f"The weights do not fit config.json, which needs {list(shape)}: {found}.")
    return tensor


def stack(weights: Sequence[Weight], quantized: bool) -> Weight:
    """One above the other. Unless `quantized`, the result is of floats whatever they are."""
    if not quantized:
        floats = [weight.dequantize() if isinstance(weight, Quantized) else weight for weight in weights]
        return floats[0] if len(floats) == 1 else torch.cat(floats)
    first, *_ = parts = [weight for weight in weights if isinstance(weight, Quantized)]
    if len(parts) == 1:
        return first
    values = torch.cat([part.values.view(torch.uint8) for part in parts]).view(first.values.dtype)
    zeros = None if first.zeros is None else torch.cat([part.zeros for part in parts if part.zeros is not None])
    return Quantized(values, torch.cat([part.scales for part in parts]), first.group, zeros, first.order)


def can_cut(part: Part, inputs: int, shards: int) -> bool:
    """Whether equal runs of its inputs are quantized matrices of their own."""
    if isinstance(part, FourBit) and part.input_groups is not None:
        return False
    return part.group in (0, inputs) or inputs // shards % SMALLEST_GROUP == 0


def _find_float8(stored: Mapping[str, Stored], module: str, shape: tuple[int, ...], scheme: Quantization) -> Float8:
    outputs, inputs = shape
    weight = find_tensor(stored, f"{module}weight", shape, ["F8_E4M3"])
    # Despite its name, weight_scale_inv multiplies too.
    name = f"{module}weight_scale_inv" if f"{module}weight_scale_inv" in stored else f"{module}weight_scale"
    scales = find_tensor(stored, name, None)
    sizes = [size for size in scales.shape if size != 1]
    for rows, group in ((scheme.block_rows, scheme.group_of(inputs)), (1, inputs), (outputs, inputs)):
        if sizes == [size for size in (-(-outputs // rows), -(-inputs // group)) if size != 1]:
            return Float8(weight, scales, rows, group)
    found = f"{scales.name} is {list(scales.shape)} for a matrix of {list(shape)}"
    raise ModelError("BadWeights", f"The weights do not fit their quantization_config: {found}.")


def _find_four_bit(stored: Mapping[str, Stored], module: str, shape: tuple[int, ...], scheme: Quantization) -> FourBit:
    outputs, inputs = shape
    group = scheme.group_of(inputs)
    groups, output_words = -(-inputs // group), -(-outputs // 8)
    packed = (inputs, output_words) if scheme.method == "awq" else (-(-inputs // 8), outputs)
    input_groups = None
    if scheme.act_order and groups > 1:
        input_groups = find_tensor(stored, f"{module}g_idx", (inputs,), ["I32", "I64"])
    return FourBit(
        scheme,
        inputs,
        find_tensor(stored, f"{module}qweight", packed, ["I32"]),
        find_tensor(stored, f"{module}scales", (groups, outputs)),
        find_tensor(stored, f"{module}qzeros", (groups, output_words), ["I32"]),
        input_groups,
        group,
    )


def _regroup(group: int, inputs: int, columns: range, device: torch.device) -> tuple[int, Tensor]:
    """The group size of these columns, smaller if they cut through a group, and the stored group of each of theirs."""
    size = group
    if len(columns) < inputs:
        size = len(columns) if group == inputs else math.gcd(group, len(columns), columns.start)
    return size, torch.arange(columns.start, columns.stop, size, device=device) // group


def _unpack(words: Tensor, wanted: range, shifts: Sequence[int]) -> Tensor:
    """The 4-bit numbers of each row, from the words that `_words(wanted)` picked."""
    # Bytes are a quarter of the traffic that shifting whole words would be.
    pairs = words.contiguous().view(-1).view(torch.uint8).view(*words.shape, 4)
    numbers = torch.stack([pairs[..., shift // 8] >> shift % 8 & 15 for shift in shifts], -1).flatten(1)
    return numbers[:, wanted.start % 8 :][:, : len(wanted)]


def _cut(span: range) -> slice:
    return slice(span.start, span.stop)


def _words(span: range) -> slice:
    return slice(span.start // 8, -(-span.stop // 8))
