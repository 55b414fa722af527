"""4-bit integers with a scale and a zero point for each group of inputs, as AWQ and GPTQ pack them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from hotseat_engine.loading.formats import base
from hotseat_engine.loading.formats.base import Fields, Move, StoredWeight, UnsupportedSchemeError, as_slice
from hotseat_engine.loading.formats.checkpoint import StoredTensor, Tensors, find_tensor
from hotseat_engine.spec.quantization import Quantization
from hotseat_kernels.quantized import Quantized

# Where in a 32-bit word each of eight neighbours lies.
_GPTQ_SHIFTS = (0, 4, 8, 12, 16, 20, 24, 28)
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


@dataclass(frozen=True, kw_only=True)
class Int4Weight(StoredWeight):
    """Stored as [in, out]. GPTQ packs eight inputs into a word and AWQ eight outputs. Both pack zeros by output."""

    scheme: Quantization
    inputs: int
    values: StoredTensor
    scales: StoredTensor
    zeros: StoredTensor
    input_groups: StoredTensor | None
    """Each input's group, if a group's inputs are not neighbours."""
    group_size: int

    def read(self, rows: range, columns: range | None, move: Move) -> Quantized:
        columns = columns or range(self.inputs)
        shifts = _AWQ_SHIFTS if self.scheme.method == "awq" else _GPTQ_SHIFTS
        if self.scheme.method == "awq":
            values = _unpack(move(self.values.view()[as_slice(columns), _words(rows)]), rows, shifts).T
        else:
            values = _unpack(move(self.values.view()[_words(columns), as_slice(rows)]).T, columns, shifts)
        group_size, groups = base.regroup(self.group_size, self.inputs, columns, values.device)
        scales = move(self.scales.view()[:, as_slice(rows)])[groups].T
        zeros = _unpack(move(self.zeros.view()[:, _words(rows)]), rows, shifts)[groups].T
        # The sum wraps around, since GPTQ's first format can only have stored 15 for a zero point of 0.
        zeros = (zeros + self.scheme.zero_offset) & 15
        order = None
        if self.input_groups is not None:
            order = move(self.input_groups.view()).argsort(stable=True).int()
            values = values[:, order]
        return Quantized(values.contiguous(), scales.contiguous(), group_size, zeros.contiguous(), order)

    def fuses_with(self, other: StoredWeight) -> bool:
        if not (isinstance(other, Int4Weight) and super().fuses_with(other)):
            return False
        if self.input_groups is None or other.input_groups is None:
            return True
        return torch.equal(self.input_groups.view(), other.input_groups.view())

    def sharding_problem(self, inputs: int, shards: int) -> str | None:
        if self.input_groups is not None:
            return "its GPTQ groups are in the order of activations (desc_act)"
        return super().sharding_problem(inputs, shards)


def _unpack(words: Tensor, wanted: range, shifts: Sequence[int]) -> Tensor:
    """The 4-bit numbers of each row, from the words that `_words(wanted)` picked."""
    # Shifting bytes moves a quarter of the memory that shifting whole words would.
    pairs = words.contiguous().view(-1).view(torch.uint8).view(*words.shape, 4)
    numbers = torch.stack([pairs[..., shift // 8] >> shift % 8 & 15 for shift in shifts], -1).flatten(1)
    return numbers[:, wanted.start % 8 :][:, : len(wanted)]


def _words(span: range) -> slice:
    return slice(span.start // 8, -(-span.stop // 8))


def _find(tensors: Tensors, module: str, shape: tuple[int, int], scheme: Quantization) -> Int4Weight | None:
    if scheme.method not in ("awq", "gptq") or f"{module}qweight" not in tensors:
        return None
    outputs, inputs = shape
    group_size = scheme.group_size_for(inputs)
    groups, output_words = -(-inputs // group_size), -(-outputs // 8)
    packed = (inputs, output_words) if scheme.method == "awq" else (-(-inputs // 8), outputs)
    is_reordered = scheme.act_order and groups > 1
    return Int4Weight(
        scheme=scheme,
        inputs=inputs,
        input_groups=find_tensor(tensors, f"{module}g_idx", (inputs,), ["I32", "I64"]) if is_reordered else None,
        values=find_tensor(tensors, f"{module}qweight", packed, ["I32"]),
        scales=find_tensor(tensors, f"{module}scales", (groups, outputs)),
        zeros=find_tensor(tensors, f"{module}qzeros", (groups, output_words), ["I32"]),
        group_size=group_size,
    )


def _with_act_order(scheme: Quantization, tensors: Tensors) -> Quantization:
    """Some published configs leave desc_act out. Then only the order of a g_idx shows it."""
    groups = next((tensor for name, tensor in tensors.items() if name.endswith(".g_idx")), None)
    is_reordered = groups and groups.dtype == "I32" and bool((groups.view().diff() < 0).any())
    return replace(scheme, act_order=True) if is_reordered else scheme


def _scheme(method: str, group_size: Any) -> Quantization:
    """A group_size of -1 stands for a whole row."""
    scheme = Quantization(method=method, bits=4, group_bytes=5, group_size=max(int(group_size), 0))
    return base.with_checked_groups(scheme)


def _read_awq(fields: Fields) -> Quantization:
    if (bits := fields.get("bits", fields.get("w_bit", 4))) != 4:
        raise UnsupportedSchemeError(f"{bits}-bit AWQ")
    if (form := str(fields.get("version") or fields.get("format") or "gemm").lower()) != "gemm":
        raise UnsupportedSchemeError(f"AWQ in the {form} layout")
    if not fields.get("zero_point", True):
        raise UnsupportedSchemeError("AWQ with no zero points")
    if fields.get("backend") == "llm-awq":
        raise UnsupportedSchemeError("AWQ in llm-awq's layout")
    return _scheme("awq", fields.get("group_size", fields.get("q_group_size", 128)))


def _read_gptq(fields: Fields) -> Quantization:
    if (bits := fields.get("bits")) != 4:
        raise UnsupportedSchemeError(f"{bits}-bit GPTQ")
    form = "marlin" if fields.get("is_marlin_format") else fields.get("checkpoint_format") or fields.get("format")
    if form not in (None, "gptq", "gptq_v2") or fields.get("pack_dtype") not in (None, "int32"):
        raise UnsupportedSchemeError(f"GPTQ in the {form} layout, in words of {fields.get('pack_dtype', 'int32')}")
    for option in ("rotation", "adapter"):
        if fields.get(option):
            raise UnsupportedSchemeError(f"GPTQ's {option}")
    settings = {"bits": 4, "group_size": fields.get("group_size", -1), "desc_act": bool(fields.get("desc_act"))}
    for override in (fields.get("dynamic") or {}).values():
        if any((override or {}).get(name, value) != value for name, value in settings.items()):
            raise UnsupportedSchemeError("GPTQ settings that differ between modules (dynamic)")
    act_order = settings["desc_act"] and not fields.get("static_groups")
    return replace(_scheme("gptq", settings["group_size"]), zero_offset=int(form != "gptq_v2"), act_order=act_order)


INT4 = base.WeightFormat(
    description="4-bit AWQ and GPTQ",
    readers={"awq": _read_awq, "gptq": _read_gptq},
    settings_files={"quantize_config.json": "gptq", "quant_config.json": "awq"},
    values_name="qweight",
    find=_find,
    correct=_with_act_order,
)
