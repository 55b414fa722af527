"""The norms before and after a layer's blocks, and within them."""

from msgspec import Struct

from hotseat_engine.spec.weights import WeightSpec


class NormSpec(Struct, frozen=True, kw_only=True):
    module: str
    eps: float
    layer_norm: bool = False
    """It is LayerNorm with a bias, and not RMSNorm."""
    unit_offset: bool = False
    """As in Gemma, the checkpoint stores the weight's distance from 1."""

    def weight(self, key: str, size: int) -> WeightSpec:
        names = (f"{self.module}.weight",)
        return WeightSpec(key=key, shape=(size,), names=names, has_bias=self.layer_norm, unit_offset=self.unit_offset)
