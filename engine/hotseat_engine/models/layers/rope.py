"""The angles of rotary position embeddings."""

import math

import torch
from torch import Tensor

from hotseat_engine.spec.rope import Rope


def rope_table(rope: Rope, head_size: int, length: int, device: torch.device | None = None) -> Tensor:
    """Each position's cosines and sines, in float32 as the models were trained.

    If `length` is past long RoPE's threshold, as many rows again follow, with the frequencies of long sequences.
    """
    size = rope.rotary_size(head_size)
    periods = rope.theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    if rope.long_threshold is None:
        frequencies = [_scaled(rope, 1.0 / periods)]
    else:
        factors = (rope.short_factors, rope.long_factors)[: 1 + (length > rope.long_threshold)]
        frequencies = [1.0 / (torch.tensor(each, dtype=torch.float32) * periods) for each in factors]
    # A table can take hundreds of megabytes, and the memory plan allows for no second copy, so it is made in place.
    positions = torch.arange(length, dtype=torch.float32, device=device).unsqueeze(1)
    table = (positions * torch.stack(frequencies).repeat(1, 2).unsqueeze(1).to(positions.device)).flatten(0, 1)
    table[:, : size // 2].cos_()
    table[:, size // 2 :].sin_()
    return table.mul_(rope.attention_factor)


def _scaled(rope: Rope, frequencies: Tensor) -> Tensor:
    """Each frequency is a blend of itself and of itself divided by the factor."""
    unscaled = torch.zeros_like(frequencies)
    if rope.rotated_pairs is not None:
        frequencies = frequencies * (torch.arange(len(frequencies)) < rope.rotated_pairs)
    if rope.wavelength_band is not None:
        high, low = (2 * math.pi / wavelength for wavelength in rope.wavelength_band)
        unscaled = ((frequencies - low) / (high - low)).clamp(0, 1)
    if rope.yarn_ramp is not None:
        first, last = rope.yarn_ramp
        unscaled = 1 - ((torch.arange(len(frequencies)) - first) / (last - first)).clamp(0, 1)
    return unscaled * frequencies + (1 - unscaled) * frequencies / rope.factor
