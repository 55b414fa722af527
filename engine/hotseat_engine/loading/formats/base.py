"""What a weight format provides, and the format of plain floats."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hotseat_engine.loading.formats.checkpoint import StoredTensor
from hotseat_engine.spec.quantization import Scheme
from hotseat_kernels.quantized import Weight

MIN_GROUP_SIZE = 32
"""Except in FP4, the kernels take quantization groups of a multiple of this, or of a whole row."""

Fields = Mapping[str, Any]
Move = Callable[[Tensor], Tensor]
"""Takes a stored piece to the device that is to unpack it."""


class StoredWeight(ABC):
    """The tensors that make up one module's weight in a checkpoint."""

    @abstractmethod
    def read(self, rows: range, columns: range | None, move: Move) -> Weight:
        """A rectangle of the weight as [outputs, inputs]. It may be a strided view of the file."""

    def tensors(self) -> list[StoredTensor]:
        """All that `read` takes from the checkpoint."""
        return [field for field in vars(self).values() if isinstance(field, StoredTensor)]


@dataclass(frozen=True)
class FloatWeight(StoredWeight):
    tensor: StoredTensor
    transposed: bool = False

    def read(self, rows: range, columns: range | None, move: Move) -> Tensor:
        view = self.tensor.view()
        if self.transposed:
            return move(view[as_slice(columns) if columns else slice(None), as_slice(rows)]).T
        return move(view[as_slice(rows), as_slice(columns)] if columns else view[as_slice(rows)])


@dataclass(frozen=True, kw_only=True)
class QuantizedWeight(StoredWeight):
    scheme: Scheme
    """As the tensors show it. Its group size is that of this matrix, and never 0."""
    inputs: int
    values: StoredTensor
    scales: StoredTensor
    input_groups: StoredTensor | None = None
    """Each input's group, if a group's inputs are not neighbours."""

    def has_order_of(self, other: "QuantizedWeight") -> bool:
        """Whether both have their inputs in the same groups, as the rows of one matrix must."""
        if self.input_groups is None or other.input_groups is None:
            return self.input_groups is other.input_groups
        return torch.equal(self.input_groups.view(), other.input_groups.view())

    def sharding_problem(self, runs: list[range]) -> str | None:
        """Why these runs of the inputs would not be matrices in this format, or None if they would."""
        if self.input_groups is not None:
            return "its quantization groups are in the order of activations (desc_act)"
        if self.scheme.group_size == self.inputs and not self.scheme.is_fp4:
            return None
        step = self.scheme.group_size if self.scheme.is_fp4 else MIN_GROUP_SIZE
        if all(len(run) % step == 0 for run in runs):
            return None
        return f"{self.inputs} quantized inputs do not make {len(runs)} multiples of {step}"


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop)
