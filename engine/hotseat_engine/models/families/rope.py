"""Reads the rope_parameters of a `transformers` configuration."""

import math
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from hotseat_engine.spec.config import unsupported
from hotseat_engine.spec.rope import Rope

# A key of one kind of scaling that is left over in another kind counts in no implementation, so one set serves all.
_KEYS = frozenset(
    {"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"}
    | {"low_freq_factor", "high_freq_factor", "short_factor", "long_factor", "attention_factor"}
    | {"beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "attn_factor", "apply_yarn_scaling"}
    # These only describe the training.
    | {"finetuned", "max_position_embeddings"}
    # These divide a head among time, height and width, which all have the same position in a text.
    | {"mrope_section", "mrope_interleaved"}
)
_NEUTRAL: Mapping[str, float] = {"extrapolation_factor": 1, "llama_4_scaling_beta": 0}
"""Keys that are not implemented here, each with the value at which it does nothing."""


def read_rope(fields: Mapping[str, Any], head_size: int, max_positions: int, *, interleaved: bool = False) -> Rope:
    """Raises ModelError for a key or a kind of scaling that is not known."""
    kind = fields.get("rope_type", "default")
    if kind not in ("default", "mrope", "linear", "proportional", "llama3", "yarn", "longrope"):
        raise unsupported(f"{kind} RoPE scaling")
    if unknown := _unknown_keys(fields):
        raise unsupported(f"the RoPE option {unknown[0]}")
    fraction = float(fields.get("partial_rotary_factor") or 1)
    rope = Rope(float(fields["rope_theta"]), partial_rotary_factor=fraction, interleaved=interleaved)
    if kind == "proportional":
        pairs, factor = int(fields.get("partial_rotary_factor", 1) * head_size // 2), float(fields.get("factor", 1))
        rope = replace(rope, partial_rotary_factor=1.0, rotated_pairs=pairs, factor=factor)
    size = rope.rotary_size(head_size)
    if size % 2 or not 0 < size <= head_size:
        raise unsupported(f"RoPE on {size} of a head's {head_size} elements")
    if kind in ("default", "mrope", "proportional"):
        return rope
    if kind == "linear":
        return replace(rope, factor=float(fields["factor"]))
    trained = fields["original_max_position_embeddings"]
    factor = float(fields.get("factor") or max_positions / trained)
    if kind == "llama3":
        band = (trained / fields["high_freq_factor"], trained / fields["low_freq_factor"])
        return replace(rope, factor=factor, wavelength_band=band)
    if kind == "yarn":
        return _yarn(replace(rope, factor=factor), fields, size, trained)
    short, long = (tuple(map(float, fields[name])) for name in ("short_factor", "long_factor"))
    if not len(short) == len(long) == size // 2:
        raise ValueError(f"short_factor and long_factor must each have {size // 2} numbers")
    gain = float(fields.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1), trained)))
    return replace(rope, long_threshold=trained, short_factors=short, long_factors=long, attention_factor=gain)


def take_key(fields: Mapping[str, Any], key: str) -> tuple[Any, dict[str, Any]]:
    """For a family that applies a key itself: its value or None, and the other fields, which `read_rope` accepts."""
    others = dict(fields)
    return others.pop(key, None), others


def keys_ignored_by_transformers(fields: Mapping[str, Any]) -> list[str]:
    """The keys that ask for something which the common code of `transformers` does not do."""
    ours = [key for key in ("attn_factor", "apply_yarn_scaling") if fields.get(key) not in (None, 1)]
    return (ours if fields["rope_type"] == "yarn" else []) + _unknown_keys(fields)


def _unknown_keys(fields: Mapping[str, Any]) -> list[str]:
    return sorted(key for key in fields.keys() - _KEYS if fields[key] not in (None, _NEUTRAL.get(key)))


def yarn_score_factor(fields: Mapping[str, Any]) -> float:
    """What DeepSeek's attention multiplies its scores by, beside what `read_rope` gives the rotated part."""
    if fields.get("rope_type", "default") == "default" or not fields.get("mscale_all_dim"):
        return 1.0
    return _gain(fields["factor"], fields["mscale_all_dim"]) ** 2


def _yarn(rope: Rope, fields: Mapping[str, Any], size: int, trained: int) -> Rope:
    def pair_index(rotations: float) -> float:
        """Of the pair of elements that makes so many rotations over the trained context."""
        return size / 2 * math.log(trained / (2 * math.pi * rotations), rope.theta)

    first, last = pair_index(fields.get("beta_fast") or 32), pair_index(fields.get("beta_slow") or 1)
    if fields.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    ramp = (float(first), last + 0.001 * (first == last))
    return replace(rope, yarn_ramp=ramp, attention_factor=_yarn_attention_factor(fields, rope.factor))


def _yarn_attention_factor(fields: Mapping[str, Any], factor: float) -> float:
    """An `attention_factor` is the result itself, while an `attn_factor` multiplies what YaRN computes."""
    if given := fields.get("attention_factor"):
        return float(given)
    mscale, mscale_all_dim = fields.get("mscale"), fields.get("mscale_all_dim")
    if fields.get("apply_yarn_scaling") is False:
        gain = 1.0
    elif mscale and mscale_all_dim:
        gain = _gain(factor, mscale) / _gain(factor, mscale_all_dim)
    elif mscale_all_dim or mscale not in (None, 1):
        # DeepSeek's code applies either by itself, and `transformers` only the two together.
        raise unsupported("only one of the RoPE options mscale and mscale_all_dim")
    else:
        gain = _gain(factor, 1)
    return gain * float(fields.get("attn_factor") or 1)


def _gain(factor: float, mscale: float) -> float:
    return 1 + mscale * math.log(max(factor, 1)) / 10
