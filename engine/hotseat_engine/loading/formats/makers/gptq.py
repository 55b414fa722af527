"""The settings of AutoGPTQ, GPTQModel and AutoAWQ."""

from typing import Any

from msgspec.structs import replace

from hotseat_engine.loading.formats.base import Fields
from hotseat_engine.loading.formats.makers import rules
from hotseat_engine.loading.formats.makers.rules import Rules, UnsupportedSchemeError
from hotseat_engine.spec.quantization import Format, Scheme


def read_awq(fields: Fields) -> Rules:
    if (bits := int(fields.get("bits", fields.get("w_bit", 4)))) != 4:
        raise UnsupportedSchemeError(f"{bits}-bit AWQ")
    if (form := str(fields.get("version") or fields.get("format") or "gemm").lower()) != "gemm":
        raise UnsupportedSchemeError(f"AWQ in the {form} layout")
    if not fields.get("zero_point", True):
        raise UnsupportedSchemeError("AWQ with no zero points")
    if fields.get("backend") == "llm-awq":
        raise UnsupportedSchemeError("AWQ in llm-awq's layout")
    scheme = _scheme("awq", 4, fields.get("group_size", fields.get("q_group_size", 128)))
    skipped = rules.within(None, fields.get("modules_to_not_convert"))
    return [rules.within(None, ["lm_head"]), skipped, rules.everything(scheme)]


def read_gptq(fields: Fields) -> Rules:
    # GPTQModel's `dynamic` gives the modules that match "+:PATTERN" other settings, and skips those of "-:PATTERN".
    overrides = [
        rules.matching(None, pattern[2:])
        if pattern.startswith("-:")
        else rules.matching(_gptq_scheme({**fields, **(override or {})}), pattern.removeprefix("+:"))
        for pattern, override in (fields.get("dynamic") or {}).items()
    ]
    head = rules.within(None, [] if fields.get("lm_head") else ["lm_head"])
    return [head, *overrides, rules.everything(_gptq_scheme(fields))]


def _gptq_scheme(fields: Fields) -> Scheme:
    if (bits := int(fields["bits"])) not in (4, 8):
        raise UnsupportedSchemeError(f"{bits}-bit GPTQ")
    form = "marlin" if fields.get("is_marlin_format") else fields.get("checkpoint_format") or fields.get("format")
    if form not in (None, "gptq", "gptq_v2") or fields.get("pack_dtype") not in (None, "int32"):
        raise UnsupportedSchemeError(f"GPTQ in the {form} layout, in words of {fields.get('pack_dtype', 'int32')}")
    for option in ("rotation", "adapter"):
        if fields.get(option):
            raise UnsupportedSchemeError(f"GPTQ's {option}")
    act_order = bool(fields.get("desc_act")) and not fields.get("static_groups")
    scheme = _scheme("gptq", bits, fields.get("group_size", -1))
    return replace(scheme, zero_offset=int(form != "gptq_v2"), act_order=act_order)


def _scheme(form: Format, bits: int, group_size: Any) -> Scheme:
    """A group_size of -1 stands for a whole row."""
    return rules.with_checked_groups(Scheme(format=form, bits=bits, group_size=max(int(group_size), 0), has_zeros=True))
