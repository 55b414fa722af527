"""FP8 (E4M3) with a scale for each block, row or matrix, from Hugging Face, compressed-tensors or ModelOpt."""

from dataclasses import dataclass
from typing import Any

import torch

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.formats import base
from hotseat_engine.loading.formats.base import Fields, Move, StoredWeight, UnsupportedSchemeError, as_slice
from hotseat_engine.loading.formats.checkpoint import StoredTensor, Tensors, find_tensor, squeezed
from hotseat_engine.spec.quantization import Quantization
from hotseat_kernels.quantized import Quantized


@dataclass(frozen=True)
class Fp8Weight(StoredWeight):
    values: StoredTensor
    scales: StoredTensor
    block_rows: int
    """The outputs that share a scale."""
    group_size: int

    def read(self, rows: range, columns: range | None, move: Move) -> Quantized:
        outputs, inputs = self.values.shape
        columns = columns or range(inputs)
        values = move(self.values.view()[as_slice(rows), as_slice(columns)])
        grid = move(self.scales.view()).float().reshape(-(-outputs // self.block_rows), -1)
        group_size, groups = base.regroup(self.group_size, inputs, columns, grid.device)
        blocks = torch.arange(rows.start, rows.stop, device=grid.device) // self.block_rows
        return Quantized(values, grid[blocks][:, groups], group_size)


def _find(tensors: Tensors, module: str, shape: tuple[int, int], scheme: Quantization) -> Fp8Weight | None:
    if scheme.method != "fp8" or f"{module}weight" not in tensors or tensors[f"{module}weight"].dtype != "F8_E4M3":
        return None
    outputs, inputs = shape
    values = find_tensor(tensors, f"{module}weight", shape, ["F8_E4M3"])
    # Despite its name, weight_scale_inv multiplies too.
    name = f"{module}weight_scale_inv" if f"{module}weight_scale_inv" in tensors else f"{module}weight_scale"
    scales = find_tensor(tensors, name, None)
    # The number of scales tells whether each is for a block, for a row or for the whole matrix.
    # Stacked experts may have one for the gate and one for the up projection.
    whole_rows = [(rows, inputs) for rows in (1, outputs, -(-outputs // 2))]
    for rows, group_size in ((scheme.block_rows, scheme.group_size_for(inputs)), *whole_rows):
        if squeezed(scales.shape) == squeezed((-(-outputs // rows), -(-inputs // group_size))):
            return Fp8Weight(values, scales, rows, group_size)
    found = f"{scales.name} is {list(scales.shape)} for a matrix of {list(shape)}"
    raise ModelError("BadWeights", f"The weights do not fit their quantization_config: {found}.")


def _scheme(block: Any) -> Quantization:
    rows, size = map(int, block or (1, 0))
    return base.with_checked_groups(Quantization(method="fp8", bits=8, group_bytes=4, group_size=size, block_rows=rows))


def _read_fp8(fields: Fields) -> Quantization:
    for option, usual in (("fmt", "e4m3"), ("scale_fmt", "float"), ("expert_dtype", "fp8")):
        if fields.get(option) not in (None, usual):
            raise UnsupportedSchemeError(f"fp8 whose {option} is {fields[option]}")
    return _scheme(fields.get("weight_block_size"))


def _read_compressed_tensors(fields: Fields) -> Quantization | None:
    if fields.get("transform_config"):
        raise UnsupportedSchemeError("compressed-tensors transforms")
    if (sparsity := (fields.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise UnsupportedSchemeError(f"compressed-tensors {sparsity}")
    blocks = set()
    for group in (fields.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        form = group.get("format") or fields["format"]
        is_plain = form in ("float-quantized", "naive-quantized", "dense") and weights.get("symmetric", True)
        if kind != "float8" or not is_plain or weights.get("actorder") in ("group", "dynamic", True):
            raise UnsupportedSchemeError(f"compressed-tensors {kind} ({form})")
        if block := weights.get("block_structure"):
            blocks.add(tuple(block.split("x") if isinstance(block, str) else block))
        elif (weights.get("group_size") or 0) > 0:
            blocks.add((1, weights["group_size"]))
    if len(blocks) > 1:
        raise UnsupportedSchemeError("compressed-tensors blocks of several sizes")
    return _scheme(next(iter(blocks), None))


def _read_modelopt(fields: Fields) -> Quantization | None:
    details = {**fields.get("quantization", {}), **fields}
    algorithm = details.get("quant_algo")
    if algorithm is None:
        return None
    if algorithm.upper() not in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"):
        raise UnsupportedSchemeError(f"ModelOpt's {algorithm}")
    return _scheme([details.get("group_size") or 128] * 2 if algorithm.upper() == "FP8_PB_WO" else None)


FP8 = base.WeightFormat(
    description="FP8",
    readers={"fp8": _read_fp8, "compressed-tensors": _read_compressed_tensors, "modelopt": _read_modelopt},
    settings_files={"hf_quant_config.json": "modelopt"},
    values_name="weight",
    find=_find,
)
