"""How positions enter attention."""

from msgspec import Struct


class Rope(Struct, frozen=True):
    """Rotary position embeddings."""

    theta: float
    partial_rotary_factor: float = 1.0
    """The fraction of each head that is rotated."""
    factor: float = 1.0
    """Divides the frequencies."""
    wavelength_band: tuple[float, float] | None = None
    """Llama 3's scaling: wavelengths below this band are not scaled, and those within it only in part."""
    yarn_ramp: tuple[float, float] | None = None
    """YaRN: pairs of elements whose index is below this range are not scaled, and those within it only in part."""
    long_threshold: int | None = None
    """Long RoPE: a sequence of more tokens than this uses `long_factors` for all of them, and else `short_factors`."""
    short_factors: tuple[float, ...] = ()
    """For each pair of elements, what divides its frequency."""
    long_factors: tuple[float, ...] = ()
    attention_factor: float = 1.0
    """Multiplies the cosines and sines."""
    rotated_pairs: int | None = None
    """Proportional RoPE: only the first so many pairs of elements turn, and the others have a frequency of 0."""
    interleaved: bool = False
    """Element 2i is paired with element 2i + 1, and not with the one that is half the rotated part further on."""

    def rotary_size(self, head_size: int) -> int:
        return int(head_size * self.partial_rotary_factor)
