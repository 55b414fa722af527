"""What a model is given for one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from hotseat_kernels.interface import Adapters, Sequences


@dataclass(frozen=True, slots=True)
class Lora:
    modules: Mapping[str, Adapters]
    count: int
    choices: Tensor
    """Each token's adapter, or -1."""
    output_choices: Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    """The tensors are int32, with one entry for each token unless said otherwise."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    sequences: Sequences
    output_rows: Tensor
    """The tokens whose logits are wanted."""
    lora: Lora | None = None
    soft: Sequence[tuple[int, Tensor]] = ()
    """A first row, and the vectors of a soft prompt that take the place of the embeddings from there."""
