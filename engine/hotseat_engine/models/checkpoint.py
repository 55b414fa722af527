"""Reads a checkpoint's folder as the weights that the decoder asks for, whole or a rank's share of them."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from hotseat_engine.api.errors import ModelError
from hotseat_engine.models.families import FAMILIES
from hotseat_engine.models.files import Stored, stored_tensors, weight_files
from hotseat_engine.models.layouts import part_heights, plain_name
from hotseat_engine.models.parts import FLOATS, FourBit, Move, Part, can_cut, find_part, find_tensor, stack
from hotseat_engine.spec.config import SMALLEST_GROUP, Dtype, ModelConfig
from hotseat_kernels.quantized import Weight

_FUSED_EXPERTS = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(_scale_inv)?")


class Checkpoint:
    """Making one reads little more than the files' headers, and raises ModelError unless they fit the config."""

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self.files = weight_files(folder, config.pickled)
        self.config = config
        tensors = [tensor for file in self.files for tensor in stored_tensors(file)]
        self.dtype = _main_dtype(tensors)
        self._parts: dict[str, list[tuple[int, Part]]] = {}
        if config.native:
            self._layout = FAMILIES[config.family].layout
            self._stored = dict(_by_plain_name(tensors))
            self._match(config)
        elif (count := sum(math.prod(tensor.shape) for tensor in tensors)) < config.foreign_parameters:
            # Only `transformers` knows which name is which, and finds out as it loads them.
            needed = f"config.json needs {config.foreign_parameters:,}"
            raise ModelError("BadWeights", f"The weights have {count:,} parameters, but {needed}.")

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def read(
        self, name: str, rows: Sequence[range] | None = None, columns: range | None = None, move: Move = lambda x: x
    ) -> Weight:
        """These runs of the weight's rows, one below the other, and of its inputs only `columns`.

        `move` takes each stored piece to the device that is to unpack and stack it. The result may be a strided view
        of the file, so copy what is to be kept.
        """
        skipped = self._skipped_rows(name)
        pieces = []
        for run in [range(self._shapes[name][0])] if rows is None else rows:
            start, stop = run.start + skipped, run.stop + skipped
            for height, part in self._parts[name]:
                if wanted := range(max(start, 0), min(stop, height)):
                    pieces.append(part.read(wanted, columns, move))
                start, stop = start - height, stop - height
        weight = stack(pieces, self.config.is_quantized(name))
        if isinstance(weight, Tensor) and self._layout.norms_less_one and name.endswith("norm.weight"):
            return weight.float() + 1
        if isinstance(weight, Tensor) and self._layout.token_types and name == "positions.weight":
            first_type = move(self._stored[self._layout.token_types].view()[0]).float()
            return weight.float() + (first_type[columns.start : columns.stop] if columns else first_type)
        return weight

    def locate(self, stored_module: str) -> tuple[str, int, int, int] | None:
        """For a linear layer as `transformers` names it: our module, its first row there, its outputs and inputs."""
        return self._layout.locate(self.config, stored_module) if self.config.native else None

    def check_shards(self, shards: int) -> None:
        """Raises ModelError unless tensor parallelism can cut the quantized matrices by their inputs."""
        for name, parts in self._parts.items() if shards > 1 else ():
            inputs = self._shapes[name][-1]
            if name.endswith((".out.weight", ".down.weight")) and not can_cut(parts[0][1], inputs, shards):
                is_ordered = self.config.quantization and self.config.quantization.act_order
                uneven = f"{inputs} quantized inputs do not make {shards} multiples of {SMALLEST_GROUP}"
                why = "its GPTQ groups are in the order of activations (desc_act)" if is_ordered else uneven
                advice = "Use engine.pipelineParallelSize, or another checkpoint."
                raise ModelError(
                    "UnsupportedModel", f"tensorParallelSize {shards} cannot cut this model: {why}. {advice}"
                )

    def _match(self, config: ModelConfig) -> None:
        # A head of its own counts even if the config says that it is tied, as in transformers. Fine-tunes have them.
        if self._stored.keys() & {"lm_head.weight", "lm_head.qweight"}:
            config = replace(config, tied_head=False)
        # Some published configs leave desc_act out.
        groups = next((tensor for name, tensor in self._stored.items() if name.endswith(".g_idx")), None)
        if config.quantization and groups and groups.dtype == "I32" and bool((groups.view().diff() < 0).any()):
            config = replace(config, quantization=replace(config.quantization, act_order=True))
        self.config = config
        self._shapes = config.weight_shapes()
        self._parts = {name: self._find(name, shape) for name, shape in self._shapes.items()}
        if self._layout.token_types:
            types = find_tensor(self._stored, self._layout.token_types, None)
            find_tensor(self._stored, self._layout.token_types, (*types.shape[:1], config.hidden_size))
        # Serving only the first layers would give fluent nonsense.
        if (extra := self._layout.parts(config, f"{config.layers}.mlp_norm")[0] + ".weight") in self._stored:
            raise ModelError("BadWeights", f"The weights have {extra}, but config.json says {config.layers} layers.")
        if config.quantization:
            self.config = replace(config, quantization=replace(config.quantization, floats=self._float_matrices()))

    def _skipped_rows(self, name: str) -> int:
        return self.config.position_offset if name == "positions.weight" else 0

    def _find(self, name: str, shape: tuple[int, ...]) -> list[tuple[int, Part]]:
        module, _, kind = name.rpartition(".")
        names = [f"{part}.{kind}" for part in self._layout.parts(self.config, module)]
        heights = part_heights(self.config, shape[0] + self._skipped_rows(name), len(names))
        if module == "positions" and self.config.pooling and names[0] in self._stored:
            # An embedding model may allow fewer tokens than it has positions for.
            heights = [max((*heights, *self._stored[names[0]].shape[:1]))]
        transposed = self._layout.transposed and name[0].isdigit() and len(shape) == 2
        return [
            (height, find_part(self._stored, part, (height, *shape[1:]), self.config.quantization, transposed))
            for part, height in zip(names, heights, strict=True)
        ]

    def _float_matrices(self) -> frozenset[str]:
        """Those stored as floats, and those that share a kernel call with one of another format."""
        floats = set()
        expert_groups: dict[str, set[int]] = {}
        names = [name for name in self._parts if re.search(r"(qkv|out|up|down|head)\.weight$", name)]
        for name in names:
            parts = [part for _, part in self._parts[name]]
            group = parts[0].group if _are_alike(parts) else 0
            expert_groups.setdefault(_any_expert(name), set()).add(group)
        for name in names:
            groups = expert_groups[_any_expert(name)]
            if len(groups) > 1 or 0 in groups:
                floats.add(name.removesuffix(".weight"))
        return frozenset(floats)


def _main_dtype(tensors: Sequence[Stored]) -> Dtype:
    """The float type that most numbers have."""
    counts: Counter[Dtype] = Counter({"float32": 0})
    for tensor in tensors:
        if tensor.dtype in FLOATS:
            counts[FLOATS[tensor.dtype]] += math.prod(tensor.shape)
    return counts.most_common(1)[0][0]


def _any_expert(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)


def _are_alike(parts: Sequence[Part]) -> bool:
    if len({part.group for part in parts}) > 1:
        return False
    orders = [part.input_groups.view() for part in parts if isinstance(part, FourBit) and part.input_groups]
    return all(torch.equal(orders[0], order) for order in orders[1:])


def _by_plain_name(tensors: Sequence[Stored]) -> Iterator[tuple[str, Stored]]:
    """With a tensor that holds all of a layer's experts taken apart."""
    for tensor in tensors:
        name = plain_name(tensor.name)
        if not (fused := _FUSED_EXPERTS.fullmatch(name)) or len(tensor.shape) != 3:
            yield name, tensor
            continue
        modules = fused[2].split("_")
        # A scale that is for the whole matrix serves both its halves.
        height, step = (1, 0) if tensor.shape[1] == 1 else (tensor.shape[1] // len(modules),) * 2
        for expert in range(tensor.shape[0]):
            for index, module in enumerate(modules):
                view = functools.partial(_expert_rows, tensor, expert, index * step, height)
                part = Stored(tensor.name, (height, tensor.shape[2]), tensor.dtype, view)
                yield f"{fused[1]}.{expert}.{module}_proj.weight{fused[3] or ''}", part


def _expert_rows(tensor: Stored, expert: int, start: int, count: int) -> Tensor:
    return tensor.view()[expert, start : start + count]
