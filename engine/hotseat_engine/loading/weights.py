"""Matches a checkpoint's tensors to the weights that a config declares, and reads any rectangle of those weights."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.formats import open_checkpoint
from hotseat_engine.loading.formats.base import Move, StoredWeight
from hotseat_engine.loading.formats.checkpoint import FLOAT_DTYPES, StoredTensor, Tensors, find_tensor
from hotseat_engine.loading.formats.quantization import correct_quantization, find_weight, has_weight
from hotseat_engine.spec.config import Dtype, ModelConfig
from hotseat_engine.spec.weights import WeightSpec
from hotseat_kernels.quantized import Quantized, Weight

# A checkpoint that stacks its experts' matrices in one tensor stacks their FP8 scales in the same way.
_STACKED_SUFFIXES = ("", "_scale_inv")

_Parts = list[tuple[int, StoredWeight]]
"""What one matrix or vector is fused from, each with its number of rows."""


class CheckpointWeights:
    """Making one reads little more than the files' headers, and raises ModelError unless they fit the config."""

    def __init__(self, path: Path, config: ModelConfig) -> None:
        checkpoint = open_checkpoint(path)
        named = checkpoint.tensors(config.allow_pickle)
        self.files = checkpoint.weight_files(config.allow_pickle)
        self.dtype = _main_dtype(tensor for _, tensor in named)
        self.config = config
        """With what the tensors show that config.json does not."""
        self._tensors = dict(named)
        self._parts: dict[str, list[_Parts]] = {}
        """By a weight's key, and then by expert."""
        if config.native:
            self._match()
        elif (count := sum(math.prod(tensor.shape) for _, tensor in named)) < config.num_parameters():
            # Only `transformers` knows which tensor is which weight, so all that can be checked here is the count.
            needed = f"config.json needs {config.num_parameters():,}"
            raise ModelError("BadWeights", f"The weights have {count:,} parameters, but {needed}.")

    def read(
        self,
        weight: WeightSpec,
        rows: Sequence[range] | None = None,
        columns: range | None = None,
        move: Move = lambda piece: piece,
        expert: int = 0,
    ) -> Weight:
        """These runs of the weight's rows, one below the other, and of its inputs only `columns`.

        The result may be a strided view of the file, so copy what is to be kept.
        """
        pieces = []
        for run in [range(weight.shape[0])] if rows is None else rows:
            start, stop = run.start + weight.skipped_rows, run.stop + weight.skipped_rows
            for height, part in self._parts[weight.key][expert]:
                if wanted := range(max(start, 0), min(stop, height)):
                    pieces.append(part.read(wanted, columns, move))
                start, stop = start - height, stop - height
        fused = _concatenate(pieces, self.config.is_quantized(weight))
        if isinstance(fused, Tensor) and weight.unit_offset:
            return fused.float() + 1
        if isinstance(fused, Tensor) and weight.added_row:
            row = move(self._tensors[weight.added_row].view()[0]).float()
            return fused.float() + (row[columns.start : columns.stop] if columns else row)
        return fused

    def check_shards(self, shards: int) -> None:
        """Raises ModelError unless tensor parallelism can cut the quantized matrices by their inputs."""
        for weight in self.config.weights().values() if shards > 1 else ():
            for _, part in self._all_parts(weight) if weight.column_segment else ():
                if problem := part.sharding_problem(weight.shape[1], shards):
                    advice = "Use engine.pipelineParallelSize, or another checkpoint."
                    problem = f"tensorParallelSize {shards} cannot cut this model: {problem}."
                    raise ModelError("UnsupportedModel", f"{problem} {advice}")

    def _match(self) -> None:
        config, tensors = self.config, self._tensors
        # As in transformers, a stored head counts even if the config says that it is tied. Fine-tunes have such heads.
        if has_weight(tensors, config.head().names[0]):
            config = replace(config, tied_head=False)
        if config.quantization:
            config = replace(config, quantization=correct_quantization(config.quantization, tensors))
        self.config = config
        weights = config.weights().values()
        for weight in weights:
            tensors.update(_unstacked_experts(weight, tensors))
            for each in (weight, weight.bias()) if weight.has_bias else (weight,):
                self._parts[each.key] = [self._find(each, expert) for expert in range(each.copies)]
        # Serving only the first layers would give fluent nonsense.
        count = len(config.layers)
        extra = config.layers[-1].mlp_norm.weight("", config.hidden_size).in_layer(count).names[0]
        if extra in tensors:
            raise ModelError("BadWeights", f"The weights have {extra}, but config.json says {count} layers.")
        if config.quantization:
            floats = frozenset(each.key for each in weights if each.quantizable and not self._stays_quantized(each))
            self.config = replace(config, quantization=replace(config.quantization, unquantized=floats))

    def _find(self, weight: WeightSpec, expert: int) -> _Parts:
        tensors, parts = self._tensors, []
        for name, rows in weight.sources(expert):
            height = rows + weight.skipped_rows
            if weight.has_spare_rows and name in tensors:
                height = max((height, *tensors[name].shape[:1]))
            shape = (height, *weight.shape[1:])
            parts.append((height, find_weight(tensors, name, shape, self.config.quantization, weight.transposed)))
        if weight.added_row:
            table = find_tensor(tensors, weight.added_row, None)
            find_tensor(tensors, weight.added_row, (*table.shape[:1], *weight.shape[1:]))
        return parts

    def _all_parts(self, weight: WeightSpec) -> _Parts:
        return [part for parts in self._parts[weight.key] for part in parts]

    def _stays_quantized(self, weight: WeightSpec) -> bool:
        """One kernel call takes one format, so if a part or an expert has another, all are loaded as floats."""
        group_sizes = {part.group_size for _, part in self._all_parts(weight)}
        fuses = (first.fuses_with(part) for (_, first), *rest in self._parts[weight.key] for _, part in rest)
        return len(group_sizes) == 1 and 0 not in group_sizes and all(fuses)


def _main_dtype(tensors: Iterable[StoredTensor]) -> Dtype:
    """The float type that most parameters have."""
    counts: Counter[Dtype] = Counter({"float32": 0})
    for tensor in tensors:
        if tensor.dtype in FLOAT_DTYPES:
            counts[FLOAT_DTYPES[tensor.dtype]] += math.prod(tensor.shape)
    return counts.most_common(1)[0][0]


def _concatenate(pieces: Sequence[Weight], quantized: bool) -> Weight:
    """One below the other. Unless `quantized`, the result is of floats whatever the pieces are."""
    if not quantized:
        floats = [piece.dequantize() if isinstance(piece, Quantized) else piece for piece in pieces]
        return floats[0] if len(floats) == 1 else torch.cat(floats)
    first, *_ = parts = [piece for piece in pieces if isinstance(piece, Quantized)]
    if len(parts) == 1:
        return first
    values = torch.cat([part.values.view(torch.uint8) for part in parts]).view(first.values.dtype)
    zeros = None if first.zeros is None else torch.cat([part.zeros for part in parts if part.zeros is not None])
    return Quantized(values, torch.cat([part.scales for part in parts]), first.group, zeros, first.order)


def _unstacked_experts(weight: WeightSpec, tensors: Tensors) -> Iterator[tuple[str, StoredTensor]]:
    """If the checkpoint has the experts in one tensor, views of it under the names that each would have on its own."""
    for suffix in _STACKED_SUFFIXES if weight.stacked_name else ():
        stacked = tensors.get(f"{weight.stacked_name}{suffix}")
        if stacked is None or len(stacked.shape) != 3:
            continue
        experts, rows, columns = stacked.shape
        # A scale that is for the whole matrix serves each of its parts.
        height, step = (1, 0) if rows == 1 else (rows // len(weight.names),) * 2
        for expert in range(experts):
            for index, (name, _) in enumerate(weight.sources(expert)):
                view = functools.partial(_expert_rows, stacked, expert, index * step, height)
                yield name + suffix, StoredTensor(stacked.name, (height, columns), stacked.dtype, view)


def _expert_rows(stacked: StoredTensor, expert: int, start: int, count: int) -> Tensor:
    return stacked.view(index=expert)[start : start + count]
