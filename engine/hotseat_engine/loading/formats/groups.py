"""What the quantized formats share: numbers packed into words, and the groups of weights that have one scale."""

import math
from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.formats.base import Move
from hotseat_engine.loading.formats.checkpoint import StoredTensor, Tensors, find_tensor, squeezed
from hotseat_engine.spec.quantization import Scheme
from hotseat_kernels.quantized import Quantized


def word_slice(span: range, per_word: int) -> slice:
    """The words that hold these numbers."""
    return slice(span.start // per_word, -(-span.stop // per_word))


def unpack(words: Tensor, wanted: range, bits: int, order: Sequence[int] | None = None) -> Tensor:
    """The unsigned numbers of each row as uint8, from the words that `word_slice` picked. The lowest bits come first.

    `order` has the place in a word of each of its numbers, if they are shuffled.
    """
    per_word = 8 * words.itemsize // bits
    # Shifting bytes moves a quarter of the memory that shifting whole words would.
    numbers = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    if bits == 4:
        numbers = torch.stack([numbers & 15, numbers >> 4], -1).flatten(1)
    if order:
        numbers = torch.unflatten(numbers, 1, (-1, per_word))[..., list(order)].flatten(1)
    return numbers[:, wanted.start % per_word :][:, : len(wanted)]


def find_blocks(scales: StoredTensor, shape: tuple[int, int], scheme: Scheme) -> tuple[int, int]:
    """The outputs and the inputs that share a scale. How many scales there are tells a block from a row or a matrix."""
    outputs, inputs = shape
    whole_rows = [(1, inputs), (outputs, inputs)]
    if scales.shape[:1] == (2,) and outputs % 2 == 0:
        # Stacked experts may have one scale for the gate and one for the up projection.
        whole_rows.append((outputs // 2, inputs))
    for rows, group_size in ((scheme.block_rows, scheme.group_size_for(inputs)), *whole_rows):
        if squeezed(scales.shape) == squeezed((-(-outputs // rows), -(-inputs // group_size))):
            return rows, group_size
    found = f"{scales.name} is {list(scales.shape)} for a matrix of {list(shape)}"
    raise ModelError("BadWeights", f"The weights do not fit their quantization_config: {found}.")


def read_blocks(stored: StoredTensor, outputs: int, block_rows: int, rows: range, move: Move) -> Tensor:
    """[rows, groups], from a tensor that has a row for each block of outputs."""
    grid = stored.view().reshape(-(-outputs // block_rows), -1)
    if block_rows == 1:
        return move(grid[rows.start : rows.stop])
    return move(grid[torch.arange(rows.start, rows.stop) // block_rows])


def regroup(group_size: int, inputs: int, columns: range, device: torch.device) -> tuple[int, Tensor]:
    """The size of the groups in these columns, and the index of the stored group that each of them lies in.

    The groups are smaller than the stored ones if the columns cut through any.
    """
    size = group_size
    if len(columns) < inputs:
        size = len(columns) if group_size == inputs else math.gcd(group_size, len(columns), columns.start)
    return size, torch.arange(columns.start, columns.stop, size, device=device) // group_size


def find_order(tensors: Tensors, name: str, inputs: int, scheme: Scheme) -> tuple[Scheme, StoredTensor | None]:
    """Each input's group, if those are out of order, and the scheme that says so. Some published configs do not."""
    groups = None
    if scheme.group_size < inputs and (scheme.act_order or name in tensors):
        groups = find_tensor(tensors, name, (inputs,), ["I32", "I64"])
        # The first table counts for all, since `hotseat check` downloads only the first layer's.
        first = next(tensor for other, tensor in tensors.items() if other.endswith("g_idx"))
        if not scheme.act_order and not any((each.view().diff() < 0).any() for each in (first, groups)):
            groups = None
    return replace(scheme, act_order=groups is not None), groups


def integers(
    values: Tensor, scales: Tensor, zeros: Tensor | None, group_size: int, bits: int, groups: StoredTensor | None
) -> Quantized:
    """From unsigned values and zero points. With none of the latter, zero is in the middle of the range."""
    order = None
    if groups is not None:
        in_order, order = groups.view().to(values.device).sort(stable=True)
        if not torch.equal(in_order.long(), torch.arange(len(order), device=order.device) // group_size):
            raise ModelError("BadWeights", f"{groups.name} does not put the inputs in groups of {group_size}.")
        values, order = values[:, order], order.int()
    if bits == 8:
        values = (values ^ 128).view(torch.int8)
        zeros = None if zeros is None else zeros.short() - 128
    elif zeros is None:
        zeros = torch.full_like(scales, 8, dtype=torch.uint8)
    zeros = None if zeros is None else zeros.contiguous()
    return Quantized(values.contiguous(), scales.contiguous(), group_size, zeros, order)
