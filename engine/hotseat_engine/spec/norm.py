"""The norms before and after a layer's blocks, and within them."""

from msgspec import Struct

from hotseat_engine.spec.weights import Segment, WeightSpec


class NormSpec(Struct, frozen=True, kw_only=True):
    module: str | None
    """None for a norm of queries or keys that has no weight."""
    eps: float
    layer_norm: bool = False
    """It is LayerNorm with a bias, and not RMSNorm."""
    unbiased: bool = False
    """That LayerNorm has no bias after all."""
    replaces_residual: bool = False
    """As in BERT, the output is also the residual stream from here on."""
    unit_offset: bool = False
    """As in Gemma, the checkpoint stores the weight's distance from 1."""

    def weight(self, key: str, size: int | Segment) -> WeightSpec:
        """Ranks divide the weight if its size is a segment."""
        return WeightSpec(
            key=key,
            shape=(size if isinstance(size, int) else size.size,),
            names=(f"{self.module}.weight",),
            has_bias=self.layer_norm and not self.unbiased,
            row_segments=() if isinstance(size, int) else (size,),
            unit_offset=self.unit_offset,
        )
