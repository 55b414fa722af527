"""Multi-head latent attention, as a layer's mixer."""

from msgspec import Struct


class LatentAttentionSpec(Struct, frozen=True, kw_only=True, tag=True):
    pass
