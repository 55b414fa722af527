"""What a weight format provides, and the format of plain floats."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hotseat_engine.loading.formats.checkpoint import StoredTensor, Tensors
from hotseat_engine.spec.quantization import Quantization
from hotseat_kernels.quantized import Weight

MIN_GROUP_SIZE = 32
"""The kernels take quantization groups of a multiple of this, or of a whole row."""

Fields = Mapping[str, Any]
Move = Callable[[Tensor], Tensor]
"""Takes a stored piece to the device that is to unpack it."""


class UnsupportedSchemeError(Exception):
    """Its text names a way of quantizing, to follow "The model is quantized with"."""


class StoredWeight(ABC):
    """The tensors that make up one module's weight in a checkpoint."""

    group_size: int
    """The inputs that share a scale, or 0 for floats."""

    @abstractmethod
    def read(self, rows: range, columns: range | None, move: Move) -> Weight:
        """A rectangle of the weight as [outputs, inputs]. It may be a strided view of the file."""

    def tensors(self) -> list[StoredTensor]:
        """All that `read` takes from the checkpoint."""
        return [field for field in vars(self).values() if isinstance(field, StoredTensor)]

    def fuses_with(self, other: "StoredWeight") -> bool:
        """Whether the rows of both can be one matrix, and stay quantized."""
        return type(other) is type(self) and other.group_size == self.group_size

    def sharding_problem(self, inputs: int, shards: int) -> str | None:
        """Why equal runs of the inputs would not be matrices in this format, or None if they would."""
        if self.group_size in (0, inputs) or inputs // shards % MIN_GROUP_SIZE == 0:
            return None
        return f"{inputs} quantized inputs do not make {shards} multiples of {MIN_GROUP_SIZE}"


@dataclass(frozen=True, kw_only=True)
class WeightFormat:
    description: str
    """For the list of what Hotseat loads, in an error."""
    readers: Mapping[str, Callable[[Fields], Quantization | None]]
    """By quant_method, each reads a quantization_config. It gives None if the weights are floats after all, and
    raises UnsupportedSchemeError for a variant that is not this format."""
    settings_files: Mapping[str, str]
    """The files that makers wrote before config.json had a place for their settings, each with its quant_method."""
    values_name: str
    """The last word in the name of the tensor that holds a module's quantized values."""
    find: Callable[[Tensors, str, tuple[int, int], Quantization], StoredWeight | None]
    """Takes a module's name with a final dot, and its shape. It gives None if the module is not in this format."""
    correct: Callable[[Quantization, Tensors], Quantization] = lambda scheme, tensors: scheme
    """Adds what the tensors show and the settings left out."""


@dataclass(frozen=True)
class FloatWeight(StoredWeight):
    tensor: StoredTensor
    transposed: bool = False
    group_size: int = 0

    def read(self, rows: range, columns: range | None, move: Move) -> Tensor:
        view = self.tensor.view()
        if self.transposed:
            return move(view[as_slice(columns) if columns else slice(None), as_slice(rows)]).T
        return move(view[as_slice(rows), as_slice(columns)] if columns else view[as_slice(rows)])


def with_checked_groups(scheme: Quantization) -> Quantization:
    """Raises UnsupportedSchemeError unless the kernels take groups of its size."""
    if scheme.group_size % MIN_GROUP_SIZE or scheme.group_size < 0 or scheme.block_rows < 1:
        groups = f"groups of {scheme.group_size}, which is no multiple of {MIN_GROUP_SIZE}"
        raise UnsupportedSchemeError(f"{scheme.method} in {groups}")
    return scheme


def regroup(group_size: int, inputs: int, columns: range, device: torch.device) -> tuple[int, Tensor]:
    """The size of the groups in these columns, and the index of the stored group that each of them lies in.

    The groups are smaller than the stored ones if the columns cut through any.
    """
    size = group_size
    if len(columns) < inputs:
        size = len(columns) if group_size == inputs else math.gcd(group_size, len(columns), columns.start)
    return size, torch.arange(columns.start, columns.stop, size, device=device) // group_size


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop)
