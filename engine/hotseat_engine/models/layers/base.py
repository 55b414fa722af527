"""What the decoder asks of a layer's parts, and what it gives them to be built from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from hotseat_engine.distributed.group import Group
from hotseat_engine.models.batch import Batch, LayerCache
from hotseat_engine.spec.attention import QueryScaling
from hotseat_engine.spec.norm import NormSpec
from hotseat_engine.spec.rope import Rope
from hotseat_engine.spec.sharding import Shard
from hotseat_engine.spec.weights import WeightSpec
from hotseat_kernels.interface import Experts, Kernels, Matrix


class Linear(NamedTuple):
    key: str
    """Adapters know the layer by it."""
    weight: Matrix
    bias: Tensor | None


class Norm(NamedTuple):
    """The fields are the last arguments of `Kernels.add_norm`."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    layer_norm: bool


Project = Callable[[Tensor, Linear], Tensor]
"""Applies a linear layer, with the LoRA adapter of each row."""


class Mixer(Protocol):
    out: Linear
    """The output projection. The decoder applies it, since the last layer needs it only for some rows."""

    def forward(self, x: Tensor, batch: Batch, cache: LayerCache, project: Project) -> Tensor:
        """Updates the layer's state with the batch's tokens, and returns the input of `out`."""


class Mlp(Protocol):
    def forward(self, x: Tensor, project: Project) -> Tensor:
        """This rank's term of the output. The decoder sums those of all ranks."""


class WeightSource(Protocol):
    """Gives one rank's share of a declared weight, on its device. The result shares no memory with a file."""

    def linear(self, weight: WeightSpec) -> Linear: ...

    def experts(self, weight: WeightSpec) -> Experts: ...

    def tensor(self, weight: WeightSpec) -> Tensor:
        """Unpacked, in float32."""


def load_norm(source: WeightSource, spec: NormSpec, weight: WeightSpec) -> Norm:
    bias = source.tensor(weight.bias()) if weight.has_bias else None
    return Norm(source.tensor(weight), bias, spec.eps, spec.layer_norm)


@dataclass(frozen=True, slots=True)
class LayerContext:
    """Builds one layer, or what comes before them all, on one rank. A part asks for weights by its spec's keys."""

    kernels: Kernels
    group: Group
    source: WeightSource
    weights: Mapping[str, WeightSpec]
    rope_table: Callable[[Rope, int], Tensor]
    """Takes the settings and a head's size. Layers with the same ones share a table."""
    query_scales: Callable[[QueryScaling], Tensor]

    @property
    def shard(self) -> Shard:
        return self.group.shard

    def linear(self, key: str) -> Linear:
        return self.source.linear(self.weights[key])

    def experts(self, key: str) -> Experts:
        return self.source.experts(self.weights[key])

    def tensor(self, key: str) -> Tensor:
        return self.source.tensor(self.weights[key])


class SplitNorm:
    """RMSNorm of rows of which every rank has an equal part, as it has of the weight."""

    def __init__(self, context: LayerContext, key: str, eps: float) -> None:
        self._kernels, self._group, self._weight, self._eps = context.kernels, context.group, context.tensor(key), eps

    def __call__(self, x: Tensor) -> Tensor:
        ranks = self._group.shard.tensor_size
        if ranks == 1:
            return self._kernels.group_norm(x, self._weight, x.shape[1], self._eps)
        # Only a CUDA graph records a step that has collectives, and it holds PyTorch's operations too.
        rows = x.float()
        mean_square = self._group.all_reduce(rows.square().mean(1, keepdim=True)) / ranks
        return (rows * (mean_square + self._eps).rsqrt() * self._weight).to(x.dtype)
