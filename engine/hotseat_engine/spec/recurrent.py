"""The mixers that keep a state of fixed size: the gated delta rule and Mamba-2."""

from msgspec import Struct


class DeltaRuleSpec(Struct, frozen=True, kw_only=True, tag=True):
    pass


class Mamba2Spec(Struct, frozen=True, kw_only=True, tag=True):
    pass
