"""Matches a checkpoint's tensors to the weights that a config declares, and reads any rectangle of those weights."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading import stacked
from hotseat_engine.loading.formats import open_checkpoint
from hotseat_engine.loading.formats.base import Move, QuantizedWeight, StoredWeight
from hotseat_engine.loading.formats.checkpoint import FLOAT_DTYPES, StoredTensor, Tensors, find_tensor
from hotseat_engine.loading.formats.quantization import find_weight, has_weight
from hotseat_engine.loading.formats.rows import concatenate, take_rows
from hotseat_engine.loading.unread import check_unread
from hotseat_engine.spec.config import Dtype, ModelConfig
from hotseat_engine.spec.quantization import Scheme
from hotseat_engine.spec.weights import WeightSpec
from hotseat_kernels.quantized import Weight


@dataclass(frozen=True)
class _Part:
    """One of the stored weights that a matrix or a vector is fused from."""

    height: int
    stored: StoredWeight
    order: Tensor | None
    """Where each row is stored, if they are interleaved."""

    def read(self, rows: range, columns: range | None, move: Move) -> Weight:
        if self.order is None:
            return self.stored.read(rows, columns, move)
        wanted = self.order[rows.start : rows.stop]
        span = range(int(wanted.min()), int(wanted.max()) + 1)
        return take_rows(self.stored.read(span, columns, move), wanted - span.start)


class CheckpointWeights:
    """Making one reads little more than the files' headers, and raises ModelError unless they fit the config."""

    def __init__(self, path: Path, config: ModelConfig) -> None:
        checkpoint = open_checkpoint(path)
        named = checkpoint.tensors(config.allow_pickle)
        self.files = checkpoint.weight_files(config.allow_pickle)
        for folder in config.pooling.folders if config.pooling else ():
            inner = open_checkpoint(path / folder)
            named += [(f"{folder}.{name}", tensor) for name, tensor in inner.tensors(config.allow_pickle)]
            self.files += inner.weight_files(config.allow_pickle)
        self.dtype = _main_dtype(tensor for _, tensor in named)
        self.config = config
        """With what the tensors show that config.json does not."""
        self._tensors = dict(named)
        self._parts: dict[str, list[list[_Part]]] = {}
        """By a weight's key, and then by expert."""
        if config.native:
            self._match()
            read = self._read_names()
            check_unread((each for each in named if each[1].name not in read), self.config)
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
            for part in self._parts[weight.key][expert]:
                if wanted := range(max(start, 0), min(stop, part.height)):
                    pieces.append(part.read(wanted, columns, move))
                start, stop = start - part.height, stop - part.height
        fused = concatenate(pieces, self.config.is_quantized(weight))
        if isinstance(fused, Tensor) and weight.unit_offset:
            return fused.float() + 1
        if isinstance(fused, Tensor) and weight.added_row:
            added = move(self._tensors[weight.added_row].view()[: weight.token_types]).float().unsqueeze(1)
            return (fused.float() + (added[..., columns.start : columns.stop] if columns else added)).flatten(0, 1)
        return fused

    def check_shards(self, shards: int) -> None:
        """Raises ModelError unless tensor parallelism can cut the quantized matrices by their inputs."""
        for weight in self.config.weights().values() if shards > 1 else ():
            if (segment := weight.column_segment) is None:
                continue
            units = (segment.units_of(rank, shards) for rank in range(shards))
            runs = [range(each.start * segment.unit, each.stop * segment.unit) for each in units]
            for part in self._all_parts(weight):
                if isinstance(part, QuantizedWeight) and (problem := part.sharding_problem(runs)):
                    advice = "Use engine.pipelineParallelSize, or another checkpoint."
                    problem = f"tensorParallelSize {shards} cannot cut this model: {problem}."
                    raise ModelError("UnsupportedModel", f"{problem} {advice}")

    def _match(self) -> None:
        config, tensors = self.config, self._tensors
        # As in transformers, a stored head counts even if the config says that it is tied. Fine-tunes have such heads.
        if has_weight(tensors, config.head().names[0]):
            config = replace(config, tied_head=False)
        self.config = config
        weights = config.weights().values()
        transposed = stacked.are_transposed(weights, tensors)
        for weight in weights:
            for each in (weight, weight.bias()) if weight.has_bias else (weight,):
                self._parts[each.key] = self._find_experts(each, transposed and each.stacked_transposed)
        if config.quantization:
            held = {weight.key: self._held_scheme(weight) for weight in weights if weight.quantizable}
            self.config = replace(config, quantization=config.quantization.holding(held))

    def _find_experts(self, weight: WeightSpec, transposed: bool) -> list[list[_Part]]:
        """A weight that has no experts counts as one."""
        if not stacked.is_stacked(weight, self._tensors):
            orders = _row_orders(weight)
            return [self._find(weight, self._tensors, orders, expert) for expert in range(weight.copies)]
        orders = _row_orders(weight.as_one_tensor(""))
        experts = (stacked.expert_tensors(weight, self._tensors, each, transposed) for each in range(weight.experts))
        return [self._find(weight.as_one_tensor(name), tensors, orders) for name, tensors in experts]

    def _find(self, weight: WeightSpec, tensors: Tensors, orders: list[Tensor | None], expert: int = 0) -> list[_Part]:
        parts, schemes = [], self._schemes(weight)
        for (name, rows), order in zip(weight.sources(expert), orders, strict=True):
            height = rows + weight.skipped_rows
            if weight.has_spare_rows and name in tensors:
                height = max((height, *tensors[name].shape[:1]))
            found = find_weight(tensors, name, (height, *weight.shape[1:]), schemes, weight.transposed)
            parts.append(_Part(height, found, order))
        if weight.added_row:
            table = find_tensor(tensors, weight.added_row, None)
            find_tensor(tensors, weight.added_row, (max((weight.token_types, *table.shape[:1])), *weight.shape[1:]))
        return parts

    def _schemes(self, weight: WeightSpec) -> tuple[Scheme, ...]:
        """The one that the settings give this weight comes first, but the tensors have the last word."""
        if (quantization := self.config.quantization) is None:
            return ()
        stated = quantization.scheme_of(weight)
        return (stated, *quantization.schemes) if stated else quantization.schemes

    def _read_names(self) -> set[str]:
        """The tensors that some weight is read from, as their files name them."""
        parts = (part for experts in self._parts.values() for parts in experts for part in parts)
        tables = (self._tensors[weight.added_row] for weight in self.config.weights().values() if weight.added_row)
        return {tensor.name for part in parts for tensor in part.stored.tensors()} | {table.name for table in tables}

    def _all_parts(self, weight: WeightSpec) -> list[StoredWeight]:
        return [part.stored for parts in self._parts[weight.key] for part in parts]

    def _held_scheme(self, weight: WeightSpec) -> Scheme | None:
        """One kernel call takes one scheme, so if a part or an expert has another, all are loaded as floats."""
        schemes = set()
        for parts in self._parts[weight.key]:
            quantized = [part.stored for part in parts if isinstance(part.stored, QuantizedWeight)]
            if len(quantized) < len(parts) or not all(map(quantized[0].has_order_of, quantized[1:])):
                return None
            schemes |= {each.scheme for each in quantized}
        return schemes.pop() if len(schemes) == 1 else None


def _row_orders(weight: WeightSpec) -> list[Tensor | None]:
    return [None if order is None else torch.tensor(order) for order in weight.row_orders()]


def _main_dtype(tensors: Iterable[StoredTensor]) -> Dtype:
    """The float type that most parameters have."""
    counts: Counter[Dtype] = Counter({"float32": 0})
    for tensor in tensors:
        if tensor.dtype in FLOAT_DTYPES:
            counts[FLOAT_DTYPES[tensor.dtype]] += math.prod(tensor.shape)
    return counts.most_common(1)[0][0]
