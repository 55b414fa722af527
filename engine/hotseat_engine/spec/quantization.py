"""How a checkpoint's matrices are stored, as far as the memory plan and the loader need to know."""

import math
from collections.abc import Mapping
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from hotseat_engine.spec.weights import WeightSpec

Format = Literal["fp8", "int", "awq", "gptq", "nvfp4", "mxfp4"]

# The back ends repeat the scale of a longer group for each run of this many inputs.
_MAX_SPAN = 128
_FP4_SPANS = {"nvfp4": 16, "mxfp4": 32}


class Scheme(Struct, frozen=True, kw_only=True):
    """How one matrix is quantized."""

    format: Format
    bits: int
    group_size: int = 0
    """The inputs that share a scale, or 0 for all."""
    block_rows: int = 1
    """The outputs that share a scale."""
    has_zeros: bool = False
    """Zero points are stored."""
    zero_offset: int = 0
    """GPTQ's first format stores each zero point less 1."""
    act_order: bool = False
    """A group's inputs are not neighbours."""

    @property
    def name(self) -> str:
        return f"int{self.bits}" if self.format == "int" else self.format

    @property
    def is_fp4(self) -> bool:
        return self.format in _FP4_SPANS

    def group_size_for(self, inputs: int) -> int:
        return min(self.group_size or inputs, inputs)

    def matrix_bytes(self, outputs: int, inputs: int) -> int:
        """When loaded. FP4 has a byte for each span and 4 for each row, and the others have 4 for each span."""
        if self.is_fp4:
            scale_bytes = -(-inputs // _FP4_SPANS[self.format]) + 4
        else:
            span = _MAX_SPAN if self.group_size_for(inputs) == inputs else math.gcd(self.group_size, _MAX_SPAN)
            scale_bytes = 4 * -(-inputs // span)
        return outputs * (inputs * self.bits // 8 + scale_bytes) + 4 * inputs * self.act_order


class Quantization(Struct, frozen=True, kw_only=True):
    schemes: tuple[Scheme, ...]
    """All that the checkpoint's settings name."""
    held: tuple[tuple[Scheme, frozenset[str]], ...] = ()
    """The keys of the weights that stay in each scheme when loaded. The settings say, until the tensors are seen."""

    @property
    def method(self) -> str:
        return " and ".join(sorted({scheme.name for scheme in self.schemes}))

    def holding(self, schemes: Mapping[str, Scheme | None]) -> Self:
        """Takes each weight's scheme by its key, with None for floats."""
        keys: dict[Scheme, set[str]] = {}
        for key, scheme in schemes.items():
            if scheme:
                keys.setdefault(scheme, set()).add(key)
        return replace(self, held=tuple((scheme, frozenset(each)) for scheme, each in keys.items()))

    def scheme_of(self, weight: WeightSpec) -> Scheme | None:
        return next((scheme for scheme, keys in self.held if weight.key in keys), None)

    def holds(self, weight: WeightSpec) -> bool:
        """Whether the weight stays quantized in memory."""
        return self.scheme_of(weight) is not None

    def weight_bytes(self, weight: WeightSpec) -> int:
        """The loaded size of one matrix of a weight that stays quantized."""
        scheme = self.scheme_of(weight)
        assert scheme is not None
        return scheme.matrix_bytes(*weight.shape)
