"""The methods that `transformers` defines itself: fp8, and mxfp4 for gpt-oss."""

from hotseat_engine.loading.formats.base import Fields
from hotseat_engine.loading.formats.fp4 import MXFP4
from hotseat_engine.loading.formats.makers.rules import Rules, UnsupportedSchemeError, everything, fp8_blocks, within

# With ue8m0, each scale is a power of two.
_FP8_OPTIONS = {"fmt": ("e4m3", "float8_e4m3fn"), "scale_fmt": ("float", "ue8m0"), "expert_dtype": ("fp8",)}


def read_fp8(fields: Fields) -> Rules:
    for option, known in _FP8_OPTIONS.items():
        if fields.get(option) not in (None, *known):
            raise UnsupportedSchemeError(f"fp8 whose {option} is {fields[option]}")
    skipped = fields.get("modules_to_not_convert") or fields.get("ignored_layers")
    return [within(None, ["lm_head"]), within(None, skipped), everything(fp8_blocks(fields.get("weight_block_size")))]


def read_mxfp4(fields: Fields) -> Rules:
    return [within(None, fields.get("modules_to_not_convert")), within(MXFP4, ["experts"])]
