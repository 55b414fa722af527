"""The settings of NVIDIA's ModelOpt: one algorithm for the model, or with MIXED_PRECISION one for each module."""

from collections.abc import Mapping

from msgspec.structs import replace

from hotseat_engine.loading.formats.base import Fields
from hotseat_engine.loading.formats.fp4 import MXFP4, NVFP4
from hotseat_engine.loading.formats.makers import rules
from hotseat_engine.loading.formats.makers.rules import Rules, UnsupportedSchemeError
from hotseat_engine.spec.quantization import Scheme

_SCHEMES: Mapping[str, Scheme] = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), Scheme(format="fp8", bits=8)),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), NVFP4),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), MXFP4),
    "MXFP8": Scheme(format="fp8", bits=8, group_size=32),
    # With SmoothQuant, the second has a pre_quant_scale among its tensors, and is refused for that.
    **dict.fromkeys(("W8A16", "W8A8_SQ_PER_CHANNEL"), Scheme(format="int", bits=8)),
}


def read(fields: Fields) -> Rules:
    """hf_quant_config.json has its fields under "quantization", and config.json has them at the top."""
    details = {**fields.get("quantization", {}), **fields}
    # With a null algorithm, only the KV cache was quantized.
    if (algorithm := details.get("quant_algo")) is None:
        return []
    skipped = rules.within(None, details.get("exclude_modules", details.get("ignore", ["lm_head"])))
    if algorithm.upper() != "MIXED_PRECISION":
        return [skipped, rules.everything(_scheme(details))]
    modules: dict[Scheme, list[str]] = {}
    for module, settings in (details.get("quantized_layers") or {}).items():
        modules.setdefault(_scheme(settings), []).append(module)
    if not modules:
        raise UnsupportedSchemeError("ModelOpt's MIXED_PRECISION, and names no quantized_layers")
    return [rules.within(scheme, names) for scheme, names in modules.items()]


def _scheme(settings: Fields) -> Scheme:
    algorithm, group_size = settings["quant_algo"], settings.get("group_size")
    if algorithm.upper() == "FP8_PB_WO":
        return rules.fp8_blocks([group_size or 128] * 2)
    if (scheme := _SCHEMES.get(algorithm.upper())) is None:
        raise UnsupportedSchemeError(f"ModelOpt's {algorithm}")
    if scheme == NVFP4 and group_size == 2 * NVFP4.group_size:
        return replace(scheme, group_size=group_size)
    if scheme.group_size and int(group_size or scheme.group_size) != scheme.group_size:
        raise UnsupportedSchemeError(f"ModelOpt's {algorithm} in groups of {group_size}")
    return scheme
