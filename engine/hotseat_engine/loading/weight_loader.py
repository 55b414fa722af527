"""Brings one rank's share of a checkpoint to its device."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from hotseat_engine.loading.weights import CheckpointWeights
from hotseat_engine.models.layers.base import Linear
from hotseat_engine.spec.sharding import Shard
from hotseat_engine.spec.weights import WeightSpec
from hotseat_kernels.interface import Experts, Kernels, Matrix
from hotseat_kernels.quantized import Weight

# One thread copies out of the page cache at a fraction of the bus's speed.
_COPY_THREADS = 8
_PIECE_BYTES = 4 << 20


class WeightLoader:
    """The decoder's `WeightSource`. It has threads until it is closed."""

    def __init__(
        self, stored: CheckpointWeights, kernels: Kernels, shard: Shard, int8: bool, on_loaded: Callable[[int], None]
    ) -> None:
        """`on_loaded` is told the number of parameters in each weight that has been read."""
        self._stored, self._kernels, self._shard = stored, kernels, shard
        self._int8, self._on_loaded = int8, on_loaded
        self._threads = ThreadPoolExecutor(_COPY_THREADS, "upload")

    def close(self) -> None:
        self._threads.shutdown()

    def linear(self, weight: WeightSpec) -> Linear:
        # Where ranks add up their results, only one may add the bias.
        adds_bias = weight.has_bias and (weight.column_segment is None or self._shard.tensor_rank == 0)
        bias = self.tensor(weight.bias(), self._kernels.activation_dtype) if adds_bias else None
        return Linear(weight.key, self._matrix(weight), bias)

    def experts(self, weight: WeightSpec) -> Experts:
        return self._kernels.pack_experts([self._matrix(weight, expert) for expert in range(weight.experts)])

    def tensor(self, weight: WeightSpec, dtype: torch.dtype = torch.float32) -> Tensor:
        """For a weight that has experts, such as their bias, the first dimension is theirs."""
        copies = [
            self._floats(weight, expert).to(self._kernels.device, dtype, copy=True) for expert in range(weight.copies)
        ]
        return torch.stack(copies) if weight.experts else copies[0]

    def _floats(self, weight: WeightSpec, expert: int) -> Tensor:
        values = self._read(weight, expert)
        return values if isinstance(values, Tensor) else values.dequantize()

    def _matrix(self, weight: WeightSpec, expert: int = 0) -> Matrix:
        values = self._read(weight, expert)
        if self._int8 and weight.takes_int8 and isinstance(values, Tensor):
            return self._kernels.pack_int8(values)
        return self._kernels.pack(values)

    def _read(self, weight: WeightSpec, expert: int = 0) -> Weight:
        rows, columns = self._shard.rows(weight), self._shard.columns(weight)
        values = self._stored.read(weight, rows=rows, columns=columns, move=self._upload, expert=expert)
        self._on_loaded(values.shape.numel())
        return values

    def _upload(self, view: Tensor) -> Tensor:
        """Copies to a GPU through pinned memory, a piece at a time, so that the host never holds a whole weight."""
        device = self._kernels.device
        if device.type == "cpu" or view.nbytes <= _PIECE_BYTES:
            return view.to(device)
        uploaded = torch.empty(view.shape, dtype=view.dtype, device=device)

        def copy(source: Tensor, target: Tensor) -> None:
            # Pinning memory makes a CUDA context on the thread's current GPU.
            with torch.cuda.device(device):
                target.copy_(torch.empty(source.shape, dtype=source.dtype, pin_memory=True).copy_(source))

        rows = max(_PIECE_BYTES // view[0].nbytes, 1)
        list(self._threads.map(copy, torch.split(view, rows), torch.split(uploaded, rows)))
        return uploaded
