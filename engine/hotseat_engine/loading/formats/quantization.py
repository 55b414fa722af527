"""The table of quantized weight formats, and how a checkpoint's settings and a module's tensors choose among them.

Only weights are read: activations and the KV cache stay in floats, so their scales are not needed.
"""

from collections.abc import Mapping
from typing import Any

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.formats.base import Fields, FloatWeight, StoredWeight, UnsupportedSchemeError
from hotseat_engine.loading.formats.checkpoint import Checkpoint, Tensors, find_tensor
from hotseat_engine.loading.formats.fp8 import FP8
from hotseat_engine.loading.formats.int4 import INT4
from hotseat_engine.spec.quantization import Quantization

FORMATS = (FP8, INT4)
SETTINGS_FILES: Mapping[str, str] = {name: method for each in FORMATS for name, method in each.settings_files.items()}


def read_quantization(checkpoint: Checkpoint, config: Fields) -> Quantization | None:
    """From the small files alone. Which modules are quantized shows only in their tensors."""
    places = (config, config.get("text_config") or {})
    given = (place.get(name) for place in places for name in ("quantization_config", "compression_config"))
    fields: dict[str, Any] = next(filter(None, given), {})
    for name, maker in SETTINGS_FILES.items():
        if checkpoint.has_file(name) and fields.get("quant_method", maker) == maker:
            fields = {"quant_method": maker} | checkpoint.settings(name) | fields
    if not fields:
        return None
    # MLX and the first bitsandbytes checkpoints do not name their method.
    unnamed = "bitsandbytes" if "load_in_8bit" in fields else "modelopt" if "quantization" in fields else "unnamed"
    method = str(fields.get("quant_method", unnamed)).lower()
    # A maker such as ModelOpt writes several formats under one quant_method, so each format that reads it gets a try.
    refused = f"the {method} method"
    for read in (each.readers[method] for each in FORMATS if method in each.readers):
        try:
            return read(fields)
        except UnsupportedSchemeError as error:
            refused = str(error)
    loaded = ", and ".join(each.description for each in FORMATS)
    raise ModelError("UnsupportedModel", f"The model is quantized with {refused}. Hotseat loads {loaded}.")


def correct_quantization(scheme: Quantization, tensors: Tensors) -> Quantization:
    for each in FORMATS:
        scheme = each.correct(scheme, tensors)
    return scheme


def has_weight(tensors: Tensors, name: str) -> bool:
    """Whether the checkpoint has this weight, as floats or in any other format."""
    return name in tensors or any(name.removesuffix("weight") + each.values_name in tensors for each in FORMATS)


def find_weight(
    tensors: Tensors, name: str, shape: tuple[int, ...], scheme: Quantization | None, transposed: bool
) -> StoredWeight:
    """The weight that would have this name if it were floats. Raises ModelError unless its tensors make this shape."""
    module = name.removesuffix("weight")
    if f"{module}pre_quant_scale" in tensors:
        raise ModelError("UnsupportedModel", f"The weights have {module}pre_quant_scale, which Hotseat does not apply.")
    if scheme and len(shape) == 2:
        for each in FORMATS:
            if found := each.find(tensors, module, shape, scheme):
                return found
    return FloatWeight(find_tensor(tensors, name, shape[::-1] if transposed else shape), transposed)
