"""The gated delta rule and Mamba-2."""


class DeltaRule:
    pass


class Mamba2:
    pass
