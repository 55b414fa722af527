"""How a checkpoint's matrices are stored, as far as the memory plan and the loader need to know."""

from msgspec import Struct

from hotseat_engine.spec.weights import HEAD, WeightSpec


class Quantization(Struct, frozen=True, kw_only=True):
    """How a checkpoint's matrices are stored. A weight format in `loading/formats` fills it in."""

    method: str
    bits: int
    group_bytes: int
    """The memory that the scale and the zero point of one group take when loaded."""
    group_size: int = 0
    """The inputs that share a scale, or 0 for all."""
    block_rows: int = 1
    """The outputs that share a scale."""
    zero_offset: int = 0
    """GPTQ's first format stores each zero point less 1."""
    act_order: bool = False
    """A group's inputs are not neighbours."""
    unquantized: frozenset[str] = frozenset({HEAD})
    """The keys of quantizable weights that are loaded as floats. The default is a guess, until the tensors are seen."""

    def group_size_for(self, inputs: int) -> int:
        return min(self.group_size or inputs, inputs)

    def matrix_bytes(self, outputs: int, inputs: int) -> int:
        groups = -(-inputs // self.group_size_for(inputs))
        return outputs * (inputs * self.bits // 8 + self.group_bytes * groups) + 4 * inputs * self.act_order

    def holds(self, weight: WeightSpec) -> bool:
        """Whether the weight stays quantized in memory."""
        return weight.quantizable and weight.key not in self.unquantized

    def weight_bytes(self, weight: WeightSpec) -> int:
        """The loaded size of one matrix of a weight that stays quantized."""
        return self.matrix_bytes(*weight.shape)
