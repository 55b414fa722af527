"""How a part of a model declares a weight. Code that needs to know what a weight is for reads it here."""

import math
from collections.abc import Sequence
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

EXPERT = "{expert}"
"""Stands for an expert's number in a name. In the same way, "{layer}" stands for the layer's."""
EMBEDDING, POSITIONS, FINAL_NORM, HEAD = "embedding", "positions", "final_norm", "head"
"""The keys of the weights that are in no layer."""


class Segment(Struct, frozen=True):
    """A run of a weight's rows or columns that tensor parallelism divides among the ranks."""

    count: int
    unit: int = 1
    """The segment has `count` units of this many rows, such as heads. A unit is never cut."""
    replicated: bool = False
    """With more ranks than units, neighbouring ranks hold the same unit, as with KV heads."""

    @property
    def size(self) -> int:
        return self.count * self.unit

    def units_of(self, rank: int, ranks: int) -> range:
        """The units that a rank holds. Only the last ranks may have fewer than the others."""
        if self.replicated and self.count < ranks:
            return range(self.count)[rank * self.count // ranks :][:1]
        each = -(-self.count // ranks)
        return range(self.count)[rank * each :][:each]


class WeightSpec(Struct, frozen=True, kw_only=True):
    """One tensor as the engine holds it, or one for each expert. A matrix is [outputs, inputs]."""

    key: str
    """The engine's name for the weight. It is an identifier, and nothing parses it."""
    shape: tuple[int, ...]
    names: tuple[str, ...]
    """The checkpoint's tensors that the weight is fused from: one in all, or one for each row segment."""
    layer: int | None = None
    experts: int = 0
    """If set, there is a matrix of this shape for each expert, and one kernel call multiplies by them all."""
    has_bias: bool = False

    row_segments: tuple[Segment, ...] = ()
    """The rows, from top to bottom, if each rank holds only its part of every segment."""
    column_segment: Segment | None = None
    """The columns, if each rank holds only its part of them. The ranks' outputs must then be summed."""

    quantizable: bool = False
    """If the checkpoint stores the weight quantized, it stays so in memory."""
    takes_int8: bool = False
    """model.quantization rounds it while loading."""
    takes_lora: bool = False

    transposed: bool = False
    """The checkpoint stores the matrix as [inputs, outputs]."""
    segments_per_name: tuple[int, ...] = ()
    """How many of the row segments each name gives, if that is neither all nor one."""
    interleave: int = 1
    """A stored tensor that gives several segments has this many runs of rows, each with a slice of every segment."""
    stacked_name: str | None = None
    """A tensor of [experts, outputs, inputs] that a checkpoint may have in place of `names`."""
    stacked_transposed: bool = False
    """That tensor is [experts, inputs, outputs] if it holds floats."""
    unit_offset: bool = False
    """The checkpoint stores the weight's distance from 1."""
    added_row: str | None = None
    """The name of a table whose first row is added to every row."""
    skipped_rows: int = 0
    """The stored tensor starts with this many rows that are not used."""
    has_spare_rows: bool = False
    """The stored tensor may end with rows that are not used."""

    @property
    def copies(self) -> int:
        return self.experts or 1

    @property
    def num_parameters(self) -> int:
        return self.copies * (math.prod(self.shape) + self.has_bias * self.shape[0])

    def bias(self) -> "WeightSpec":
        """Only for a weight that has one."""
        names = tuple(name.removesuffix("weight") + "bias" for name in self.names)
        return WeightSpec(
            key=f"{self.key}.bias",
            shape=self.shape[:1],
            names=names,
            layer=self.layer,
            experts=self.experts,
            row_segments=self.row_segments,
        )

    def sources(self, expert: int = 0) -> list[tuple[str, int]]:
        """The name of each tensor that the weight is fused from, with the number of rows that it gives."""
        heights = [segment.size for segment in self.row_segments] if len(self.names) > 1 else self.shape[:1]
        return [(name.replace(EXPERT, str(expert)), rows) for name, rows in zip(self.names, heights, strict=True)]

    def in_layer(self, layer: int) -> Self:
        """A layer's part declares a weight without knowing which layer it is in. This fills that in."""

        def numbered(name: str) -> str:
            return name.replace("{layer}", str(layer))

        return replace(
            self,
            key=f"{layer}.{self.key}",
            layer=layer,
            names=tuple(map(numbered, self.names)),
            stacked_name=self.stacked_name and numbered(self.stacked_name),
        )


def linear(key: str, modules: Sequence[str], *, outputs: int | Sequence[Segment], inputs: int | Segment) -> WeightSpec:
    """The matrix of a linear layer, which the checkpoint has as these modules. Ranks divide what is in segments."""
    rows = outputs if isinstance(outputs, int) else sum(segment.size for segment in outputs)
    return WeightSpec(
        key=key,
        shape=(rows, inputs if isinstance(inputs, int) else inputs.size),
        names=tuple(f"{module}.weight" for module in modules),
        row_segments=() if isinstance(outputs, int) else tuple(outputs),
        column_segment=None if isinstance(inputs, int) else inputs,
        quantizable=True,
        takes_int8=True,
        takes_lora=True,
    )
