"""How a part of a model declares a weight. Code that needs to know what a weight is for reads it here."""

import itertools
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
    """The tensors that the weight is fused from: one in all, or one for each row segment. A name may recur."""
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
    """That tensor is published as [experts, inputs, outputs]. Its shape shows if it was saved the other way round."""
    unit_offset: bool = False
    """The checkpoint stores the weight's distance from 1."""
    added_row: str | None = None
    """The name of a table whose first row is added to every row."""
    token_types: int = 1
    """The matrix is loaded this many times, one below the other, each with the next row of that table."""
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
            segments_per_name=self.segments_per_name,
            interleave=self.interleave,
            stacked_name=self.stacked_name and f"{self.stacked_name}_bias",
        )

    def sources(self, expert: int = 0) -> list[tuple[str, int]]:
        """The name of each tensor that the weight is fused from, with the number of rows that it gives."""
        sources = zip(self.names, self._heights(), strict=True)
        return [(name.replace(EXPERT, str(expert)), sum(heights)) for name, heights in sources]

    def row_orders(self) -> list[list[int] | None]:
        """For each of the `sources`, where it stores each row that it gives, or None if they are in order."""
        return [_interleaved_rows(heights, self.interleave) for heights in self._heights()]

    def as_one_tensor(self, name: str) -> Self:
        """The same weight, in a checkpoint that has it fused."""
        return replace(self, names=(name,), segments_per_name=())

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

    def _heights(self) -> list[list[int]]:
        """For each name, the sizes of the row segments that it gives."""
        sizes = [segment.size for segment in self.row_segments] or [self.shape[0]]
        counts = self.segments_per_name or ([len(sizes)] if len(self.names) == 1 else [1] * len(sizes))
        return [sizes[start:stop] for start, stop in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def _interleaved_rows(heights: Sequence[int], runs: int) -> list[int] | None:
    if runs == 1 or len(heights) == 1:
        return None
    rows: list[int] = []
    stride, start = sum(heights) // runs, 0
    for width in (height // runs for height in heights):
        rows += (run * stride + start + row for run in range(runs) for row in range(width))
        start += width
    return rows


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
