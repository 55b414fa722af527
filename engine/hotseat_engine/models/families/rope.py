"""Reads the rope_parameters of a `transformers` configuration."""

import math
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from hotseat_engine.spec.config import unsupported
from hotseat_engine.spec.rope import Rope


def read_rope(fields: Mapping[str, Any], head_size: int, max_positions: int) -> Rope:
    kind = fields.get("rope_type", "default")
    rope = Rope(float(fields["rope_theta"]), partial_rotary_factor=float(fields.get("partial_rotary_factor") or 1))
    size = rope.rotary_size(head_size)
    if size % 2 or not 0 < size <= head_size:
        raise unsupported(f"RoPE on {size} of a head's {head_size} elements")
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
        return replace(rope, factor=factor, wavelength_band=band)
    if kind == "yarn":
        rope = _yarn(replace(rope, factor=factor), fields, size, trained)
    else:
        short, long = (tuple(map(float, fields[name])) for name in ("short_factor", "long_factor"))
        if not len(short) == len(long) == size // 2:
            raise ValueError(f"short_factor and long_factor must each have {size // 2} numbers")
        gain = math.sqrt(1 + math.log(max(factor, 1), trained))
        rope = replace(rope, long_threshold=trained, short_factors=short, long_factors=long, attention_factor=gain)
    return replace(rope, attention_factor=float(fields.get("attention_factor") or rope.attention_factor))


def _yarn(rope: Rope, fields: Mapping[str, Any], size: int, trained: int) -> Rope:
    def pair_index(rotations: float) -> float:
        """Of the pair of elements that makes so many rotations over the trained context."""
        return size / 2 * math.log(trained / (2 * math.pi * rotations), rope.theta)

    def gain(mscale: float) -> float:
        return 1 + mscale * math.log(max(rope.factor, 1)) / 10

    first, last = pair_index(fields.get("beta_fast") or 32), pair_index(fields.get("beta_slow") or 1)
    if fields.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    mscale, mscale_all_dim = fields.get("mscale"), fields.get("mscale_all_dim")
    attention_factor = gain(mscale) / gain(mscale_all_dim) if mscale and mscale_all_dim else gain(1)
    return replace(rope, yarn_ramp=(float(first), last + 0.001 * (first == last)), attention_factor=attention_factor)
