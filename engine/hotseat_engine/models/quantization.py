"""Tells from a checkpoint's small files how it is quantized. Which modules are is told by their tensors.

Only weights are read: activations and the KV cache stay in floats, so their scales are not needed.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hotseat_engine.api.errors import ModelError
from hotseat_engine.models.files import read_json
from hotseat_engine.spec.config import SMALLEST_GROUP, Quantization

Fields = Mapping[str, Any]
OWN_FILES: Mapping[str, str] = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
"""Where each maker wrote its settings before config.json had a place for them."""


def read_quantization(folder: Path, config: Fields) -> Quantization | None:
    places = (config, config.get("text_config") or {})
    given = (place.get(name) for place in places for name in ("quantization_config", "compression_config"))
    fields: dict[str, Any] = next(filter(None, given), {})
    for name, maker in OWN_FILES.items():
        if (folder / name).exists() and fields.get("quant_method", maker) == maker:
            fields = {"quant_method": maker} | read_json(folder / name) | fields
    if not fields:
        return None
    # MLX and the first bitsandbytes checkpoints do not name their method.
    unnamed = "bitsandbytes" if "load_in_8bit" in fields else "modelopt" if "quantization" in fields else "unnamed"
    method = str(fields.get("quant_method", unnamed)).lower()
    if method not in _READERS:
        raise _refusal(f"the {method} method")
    scheme = _READERS[method](fields)
    if scheme is not None and (scheme.group % SMALLEST_GROUP or scheme.group < 0 or scheme.block_rows < 1):
        raise _refusal(f"{method} in groups of {scheme.group}, which is no multiple of {SMALLEST_GROUP}")
    return scheme


def _refusal(scheme: str) -> ModelError:
    return ModelError(
        "UnsupportedModel", f"The model is quantized with {scheme}. Hotseat loads FP8, and 4-bit AWQ and GPTQ."
    )


def _float8(block: Any) -> Quantization:
    rows, group = map(int, block or (1, 0))
    return Quantization(method="fp8", block_rows=rows, group=group)


def _read_fp8(fields: Fields) -> Quantization:
    for option, usual in (("fmt", "e4m3"), ("scale_fmt", "float"), ("expert_dtype", "fp8")):
        if fields.get(option) not in (None, usual):
            raise _refusal(f"fp8 whose {option} is {fields[option]}")
    return _float8(fields.get("weight_block_size"))


def _read_compressed_tensors(fields: Fields) -> Quantization | None:
    if fields.get("transform_config"):
        raise _refusal("compressed-tensors transforms")
    if (sparsity := (fields.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _refusal(f"compressed-tensors {sparsity}")
    blocks = set()
    for group in (fields.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        kind, form = (
            f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}",
            group.get("format") or fields["format"],
        )
        is_plain = form in ("float-quantized", "naive-quantized", "dense") and weights.get("symmetric", True)
        if kind != "float8" or not is_plain or weights.get("actorder") in ("group", "dynamic", True):
            raise _refusal(f"compressed-tensors {kind} ({form})")
        if block := weights.get("block_structure"):
            blocks.add(tuple(block.split("x") if isinstance(block, str) else block))
        elif (weights.get("group_size") or 0) > 0:
            blocks.add((1, weights["group_size"]))
    if len(blocks) > 1:
        raise _refusal("compressed-tensors blocks of several sizes")
    return _float8(next(iter(blocks), None))


def _read_modelopt(fields: Fields) -> Quantization | None:
    details = {**fields.get("quantization", {}), **fields}
    algorithm = details.get("quant_algo")
    if algorithm is None:
        return None
    if algorithm.upper() not in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"):
        raise _refusal(f"ModelOpt's {algorithm}")
    return _float8([details.get("group_size") or 128] * 2 if algorithm.upper() == "FP8_PB_WO" else None)


def _read_awq(fields: Fields) -> Quantization:
    if (bits := fields.get("bits", fields.get("w_bit", 4))) != 4:
        raise _refusal(f"{bits}-bit AWQ")
    if (form := str(fields.get("version") or fields.get("format") or "gemm").lower()) != "gemm":
        raise _refusal(f"AWQ in the {form} layout")
    if not fields.get("zero_point", True) or fields.get("backend") == "llm-awq":
        raise _refusal("AWQ with no zero points" if not fields.get("zero_point", True) else "AWQ in llm-awq's layout")
    return Quantization(method="awq", group=max(int(fields.get("group_size", fields.get("q_group_size", 128))), 0))


def _read_gptq(fields: Fields) -> Quantization:
    if (bits := fields.get("bits")) != 4:
        raise _refusal(f"{bits}-bit GPTQ")
    form = "marlin" if fields.get("is_marlin_format") else fields.get("checkpoint_format") or fields.get("format")
    if form not in (None, "gptq", "gptq_v2") or fields.get("pack_dtype") not in (None, "int32"):
        raise _refusal(f"GPTQ in the {form} layout, in words of {fields.get('pack_dtype', 'int32')}")
    for option in ("rotation", "adapter"):
        if fields.get(option):
            raise _refusal(f"GPTQ's {option}")
    settings = {"bits": 4, "group_size": fields.get("group_size", -1), "desc_act": bool(fields.get("desc_act"))}
    for override in (fields.get("dynamic") or {}).values():
        if any((override or {}).get(name, value) != value for name, value in settings.items()):
            raise _refusal("GPTQ settings that differ between modules (dynamic)")
    return Quantization(
        method="gptq",
        group=max(int(settings["group_size"]), 0),
        zero_offset=int(form != "gptq_v2"),
        act_order=settings["desc_act"] and not fields.get("static_groups"),
    )


_READERS: Mapping[str, Callable[[Fields], Quantization | None]] = {
    "fp8": _read_fp8,
    "compressed-tensors": _read_compressed_tensors,
    "modelopt": _read_modelopt,
    "awq": _read_awq,
    "gptq": _read_gptq,
}
