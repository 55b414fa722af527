"""The settings of compressed-tensors, which llmcompressor writes: groups of targets, each with its own scheme."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from hotseat_engine.loading.formats.base import Fields
from hotseat_engine.loading.formats.fp4 import MXFP4, NVFP4
from hotseat_engine.loading.formats.makers import rules
from hotseat_engine.loading.formats.makers.rules import Rules, UnsupportedSchemeError
from hotseat_engine.spec.quantization import Scheme

_ANY_KIND = ("naive-quantized", "dense", "mixed-precision")
_FORMS: Mapping[str, Sequence[str]] = {
    "int4": ("pack-quantized", "int-quantized", *_ANY_KIND),
    "int8": ("pack-quantized", "int-quantized", *_ANY_KIND),
    "float8": ("float-quantized", "mxfp8-quantized", *_ANY_KIND),
    "float4": ("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
}
"""How each kind of number may be stored."""


def read(fields: Fields) -> Rules:
    if fields.get("transform_config"):
        raise UnsupportedSchemeError("compressed-tensors transforms")
    if fields.get("moe_sparsity_config"):
        raise UnsupportedSchemeError("compressed-tensors moe_sparsity_config")
    if (sparsity := (fields.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise UnsupportedSchemeError(f"compressed-tensors {sparsity}")
    groups = [
        (_scheme(group["weights"], group.get("format") or fields["format"]), group.get("targets") or ["Linear"])
        for group in (fields.get("config_groups") or {}).values()
        if group.get("weights")
    ]
    ignored = fields.get("ignore") or []
    # As in the library, a name outranks a regular expression, and both outrank a class.
    return [
        rules.exactly(None, ignored),
        *_expressions(None, ignored),
        *(rules.exactly(scheme, targets) for scheme, targets in groups),
        *(rule for scheme, targets in groups for rule in _expressions(scheme, targets)),
        *(rules.everything(scheme) for scheme, targets in reversed(groups) if "Linear" in targets),
    ]


def _expressions(scheme: Scheme | None, targets: Sequence[str]) -> Rules:
    return [rules.matching(scheme, target.removeprefix("re:")) for target in targets if target.startswith("re:")]


def _scheme(weights: Fields, form: str) -> Scheme:
    bits, group_size = int(weights.get("num_bits", 8)), max(int(weights.get("group_size") or 0), 0)
    kind = f"{weights.get('type', 'int')}{bits}"
    if form not in _FORMS.get(kind, ()):
        raise UnsupportedSchemeError(f"compressed-tensors {kind} ({form})")
    has_zeros, act_order = not weights.get("symmetric", True), weights.get("actorder") in ("group", "dynamic", True)
    if kind.startswith("float") and (has_zeros or act_order):
        raise UnsupportedSchemeError(f"compressed-tensors {kind} with {'zero points' if has_zeros else 'actorder'}")
    if kind == "float4":
        if scheme := next((each for each in (NVFP4, MXFP4) if each.group_size == group_size), None):
            return scheme
        raise UnsupportedSchemeError(f"compressed-tensors float4 in groups of {group_size}")
    block = weights.get("block_structure") or (1, group_size)
    rows, size = map(int, block.split("x") if isinstance(block, str) else block)
    if kind == "float8":
        return rules.fp8_blocks((rows, size))
    # 4-bit numbers that are stored in bytes are loaded so too.
    scheme = Scheme(format="int", bits=bits if form in ("pack-quantized", "mixed-precision") else 8, block_rows=rows)
    return rules.with_checked_groups(replace(scheme, group_size=size, has_zeros=has_zeros, act_order=act_order))
