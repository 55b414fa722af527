"""The tables of quantized formats and their makers, and how settings and a module's tensors choose among them.

Only weights are read: activations and the KV cache stay in floats, so their scales are not needed.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_engine.loading.formats import fp4, fp8, gptq, integers
from hotseat_engine.loading.formats.base import Fields, FloatWeight, QuantizedWeight, StoredWeight
from hotseat_engine.loading.formats.checkpoint import Checkpoint, Tensors, find_tensor
from hotseat_engine.loading.formats.makers import compressed_tensors, hugging_face, modelopt
from hotseat_engine.loading.formats.makers.gptq import read_awq, read_gptq
from hotseat_engine.loading.formats.makers.rules import Rules, UnsupportedSchemeError
from hotseat_engine.spec.quantization import Format, Quantization, Scheme
from hotseat_engine.spec.weights import WeightSpec

_MAKERS: Mapping[str, Callable[[Fields], Rules]] = {
    "fp8": hugging_face.read_fp8,
    "mxfp4": hugging_face.read_mxfp4,
    "compressed-tensors": compressed_tensors.read,
    "modelopt": modelopt.read,
    "awq": read_awq,
    "gptq": read_gptq,
}
"""By quant_method. Each raises UnsupportedSchemeError for a variant that Hotseat lacks."""
SETTINGS_FILES: Mapping[str, str] = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
"""The files that makers wrote before config.json had a place for their settings, each with its quant_method."""
_FORMATS: Mapping[Format, Callable[[Tensors, str, tuple[int, int], Scheme], QuantizedWeight | None]] = {
    "fp8": fp8.find,
    "int": integers.find,
    "awq": gptq.find,
    "gptq": gptq.find,
    "nvfp4": fp4.find_nvfp4,
    "mxfp4": fp4.find_mxfp4,
}
"""Each takes a module's name with a final dot, and its shape. It gives None if the module is not in that format."""
_LOADED = "FP8, NVFP4, MXFP4, 4-bit AWQ, and 4- and 8-bit GPTQ and compressed-tensors integers"


def read_quantization(
    checkpoint: Checkpoint, config: Fields, weights: Iterable[WeightSpec] = ()
) -> Quantization | None:
    """From the small files alone, which also say which of these weights are quantized."""
    rules = _read_rules(checkpoint, config)
    if not (schemes := tuple(dict.fromkeys(rule.scheme for rule in rules if rule.scheme))):
        return None
    stated = {weight.key: _stated_scheme(weight, rules) for weight in weights if weight.quantizable}
    return Quantization(schemes=schemes).holding(stated)


def has_weight(tensors: Tensors, name: str) -> bool:
    """Whether the checkpoint has this weight, as floats or in any other format."""
    return any(name.removesuffix("weight") + values in tensors for values in ("weight", "qweight", "weight_packed"))


def find_weight(
    tensors: Tensors, name: str, shape: tuple[int, ...], schemes: Sequence[Scheme], transposed: bool
) -> StoredWeight:
    """The weight that would have this name if it were floats, in the first of the schemes that its tensors fit.

    Raises ModelError unless they make this shape.
    """
    module = name.removesuffix("weight")
    if f"{module}pre_quant_scale" in tensors:
        raise ModelError("UnsupportedModel", f"The weights have {module}pre_quant_scale, which Hotseat does not apply.")
    misfits = []
    for scheme in schemes if len(shape) == 2 else ():
        try:
            if found := _FORMATS[scheme.format](tensors, module, (shape[0], shape[1]), scheme):
                return found
        except ModelError as error:
            misfits.append(error)
    if misfits:
        raise misfits[0]
    return FloatWeight(find_tensor(tensors, name, shape[::-1] if transposed else shape), transposed)


def _read_rules(checkpoint: Checkpoint, config: Fields) -> Rules:
    try:
        return _rules_of(_settings(checkpoint, config))
    except UnsupportedSchemeError as error:
        raise ModelError("UnsupportedModel", f"The model is quantized with {error}. Hotseat loads {_LOADED}.") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        files = " and ".join([str(checkpoint.config_file), *filter(checkpoint.has_file, SETTINGS_FILES)])
        cause = f"they lack {error}" if isinstance(error, KeyError) else one_line(error)
        raise ModelError("BadConfig", f"The quantization settings in {files} are not valid: {cause}.") from None


def _settings(checkpoint: Checkpoint, config: Fields) -> Fields:
    """Those in config.json outrank those in the maker's own file."""
    places = (config, config.get("text_config") or {})
    given = (place.get(name) for place in places for name in ("quantization_config", "compression_config"))
    fields: dict[str, Any] = next(filter(None, given), {})
    if not isinstance(fields, dict):
        raise TypeError("quantization_config must be an object")
    for name, maker in SETTINGS_FILES.items():
        if checkpoint.has_file(name) and fields.get("quant_method", maker) == maker:
            fields = {"quant_method": maker} | checkpoint.settings(name) | fields
    return fields


def _rules_of(fields: Fields) -> Rules:
    if not fields:
        return []
    # MLX and the first bitsandbytes checkpoints do not name their method.
    is_modelopt = "quantization" in fields or "quant_algo" in fields
    unnamed = "bitsandbytes" if "load_in_8bit" in fields else "modelopt" if is_modelopt else "unnamed"
    method = str(fields.get("quant_method", unnamed)).lower()
    if method not in _MAKERS:
        raise UnsupportedSchemeError(f"the {method} method")
    return _MAKERS[method](fields)


def _stated_scheme(weight: WeightSpec, rules: Rules) -> Scheme | None:
    """The first expert stands for all. Parts that differ in their schemes are loaded as floats."""
    modules = (name.removesuffix(".weight") for name, _ in weight.sources())
    schemes = {next((rule.scheme for rule in rules if rule.matches(module)), None) for module in modules}
    return schemes.pop() if len(schemes) == 1 else None
