"""Brings one rank's share of a checkpoint to its device."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from hotseat_engine.models.checkpoint import Checkpoint
from hotseat_engine.spec.sharding import Shard
from hotseat_kernels.interface import Experts, Kernels, Matrix
from hotseat_kernels.quantized import Weight

# One thread copies out of the page cache at a fraction of the bus's speed.
_COPY_THREADS = 8
_PIECE_BYTES = 4 << 20


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Linear(NamedTuple):
    name: str
    weight: Matrix
    bias: Tensor | None


class Weights:
    """Use it as a context manager, which ends its threads."""

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, shard: Shard, int8: bool, on_loaded: Callable[[int], None]
    ) -> None:
        """`on_loaded` is told how many numbers each weight had."""
        self._checkpoint, self._kernels, self._shard = checkpoint, kernels, shard
        self._int8, self._on_loaded = int8, on_loaded
        self._threads = ThreadPoolExecutor(_COPY_THREADS, "upload")

    def __enter__(self) -> "Weights":
        return self

    def __exit__(self, *error: object) -> None:
        self._threads.shutdown()

    def norm(self, module: str) -> Norm:
        return Norm(self._vector(f"{module}.weight", torch.float32), self._bias(module, torch.float32))

    def linear(self, module: str) -> Linear:
        weight, kernels = self._read(f"{module}.weight"), self._kernels
        # Rounding these two saves nothing to speak of, and a router's choices are close.
        rounds = self._int8 and not module.endswith(("positions", "router"))
        matrix = kernels.pack_int8(weight) if rounds and isinstance(weight, Tensor) else kernels.pack(weight)
        # Where ranks add up their results, only one may add the bias.
        adds_bias = self._shard.columns(module) is None or self._shard.tensor_rank == 0
        return Linear(module, matrix, self._bias(module, kernels.activation_dtype) if adds_bias else None)

    def experts(self, layer: int, module: str, count: int) -> Experts:
        return self._kernels.pack_experts([self.linear(f"{layer}.{each}.{module}").weight for each in range(count)])

    def _bias(self, module: str, dtype: torch.dtype) -> Tensor | None:
        return self._vector(f"{module}.bias", dtype) if f"{module}.bias" in self._checkpoint else None

    def _vector(self, name: str, dtype: torch.dtype) -> Tensor:
        vector = self._read(name)
        assert isinstance(vector, Tensor)
        return vector.to(self._kernels.device, dtype, copy=True)

    def _read(self, name: str) -> Weight:
        module, _, kind = name.rpartition(".")
        columns = self._shard.columns(module) if kind == "weight" else None
        weight = self._checkpoint.read(name, self._shard.rows(module), columns, self._upload)
        self._on_loaded(weight.shape.numel())
        return weight

    def _upload(self, view: Tensor) -> Tensor:
        """Through pinned memory a piece at a time, so that the host never holds a weight."""
        device = self._kernels.device
        if device.type == "cpu" or view.nbytes <= _PIECE_BYTES:
            return view.to(device)
        uploaded = torch.empty(view.shape, dtype=view.dtype, device=device)

        def copy(source: Tensor, target: Tensor) -> None:
            # Pinning memory makes a context on the thread's current card.
            with torch.cuda.device(device):
                target.copy_(torch.empty(source.shape, dtype=source.dtype, pin_memory=True).copy_(source))

        rows = max(_PIECE_BYTES // view[0].nbytes, 1)
        list(self._threads.map(copy, torch.split(view, rows), torch.split(uploaded, rows)))
        return uploaded
