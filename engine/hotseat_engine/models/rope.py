"""Rotary position embeddings: their settings as `transformers` gives them, and their angles."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from hotseat_engine.spec.config import Rope, unsupported


def read_rope(fields: Mapping[str, Any], head_size: int, max_positions: int) -> Rope:
    kind = fields.get("rope_type", "default")
    rope = Rope(float(fields["rope_theta"]), share=float(fields.get("partial_rotary_factor") or 1))
    width = int(head_size * rope.share)
    if width % 2 or not 0 < width <= head_size:
        raise unsupported(f"RoPE on {width} of a head's {head_size} elements")
    if kind == "default":
        return rope
    if kind == "linear":
        return replace(rope, factor=float(fields["factor"]))
    if kind not in ("llama3", "yarn", "longrope"):
        raise unsupported(f"{kind} RoPE scaling")
    trained = fields["original_max_position_embeddings"]
    factor = float(fields.get("factor") or max_positions / trained)
    if kind == "llama3":
        band = (trained / fields["high_freq_factor"], trained / fields["low_freq_factor"])
        return replace(rope, factor=factor, band=band)
    if kind == "yarn":
        rope = _yarn(replace(rope, factor=factor), fields, width, trained)
    else:
        short, long = (tuple(map(float, fields[name])) for name in ("short_factor", "long_factor"))
        if not len(short) == len(long) == width // 2:
            raise ValueError(f"short_factor and long_factor must each have {width // 2} numbers")
        amplitude = math.sqrt(1 + math.log(max(factor, 1), trained))
        rope = replace(rope, threshold=trained, short_factors=short, long_factors=long, amplitude=amplitude)
    return replace(rope, amplitude=float(fields.get("attention_factor") or rope.amplitude))


def _yarn(rope: Rope, fields: Mapping[str, Any], width: int, trained: int) -> Rope:
    def pair_that_turns(times: float) -> float:
        return width / 2 * math.log(trained / (2 * math.pi * times), rope.theta)

    def gain(weight: float) -> float:
        return 1 + weight * math.log(max(rope.factor, 1)) / 10

    first, last = pair_that_turns(fields.get("beta_fast") or 32), pair_that_turns(fields.get("beta_slow") or 1)
    if fields.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    above, below = fields.get("mscale"), fields.get("mscale_all_dim")
    amplitude = gain(above) / gain(below) if above and below else gain(1)
    return replace(rope, ramp=(float(first), last + 0.001 * (first == last)), amplitude=amplitude)


def rope_table(rope: Rope, head_size: int, length: int) -> Tensor:
    """Each position's cosines and sines, in float32 as the models were trained.

    If `length` is past the threshold, as many rows again follow, for the sequences that are.
    """
    width = int(head_size * rope.share)
    periods = rope.theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    if rope.threshold is None:
        speeds = [_slowed(rope, 1.0 / periods)]
    else:
        factors = (rope.short_factors, rope.long_factors)[: 1 + (length > rope.threshold)]
        speeds = [1.0 / (torch.tensor(each, dtype=torch.float32) * periods) for each in factors]
    angles = torch.cat([torch.outer(torch.arange(length, dtype=torch.float32), each) for each in speeds])
    return torch.cat([angles.cos(), angles.sin()], -1).mul_(rope.amplitude)


def _slowed(rope: Rope, speeds: Tensor) -> Tensor:
    kept = torch.zeros_like(speeds)
    if rope.band is not None:
        fast, slow = (2 * math.pi / wavelength for wavelength in rope.band)
        kept = ((speeds - slow) / (fast - slow)).clamp(0, 1)
    if rope.ramp is not None:
        first, last = rope.ramp
        kept = 1 - ((torch.arange(len(speeds)) - first) / (last - first)).clamp(0, 1)
    return kept * speeds + (1 - kept) * speeds / rope.factor
