"""The layers that follow pooling: a reranker's classifier, or an embedding model's Dense modules."""

import functools
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from hotseat_engine.models.layers.base import WeightSource, load_norm
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.pooling import DenseActivation
from hotseat_kernels.interface import Kernels

_ACTIVATIONS: Mapping[DenseActivation, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


class PooledHead:
    def __init__(self, config: ModelConfig, source: WeightSource, kernels: Kernels) -> None:
        assert config.pooling is not None
        self._kernels = kernels
        self._layers = [
            (
                source.linear(weights[0]),
                spec.activation,
                None if spec.norm is None else load_norm(source, spec.norm, weights[-1]),
            )
            for spec, weights in zip(config.pooling.dense, config.pooling.dense_weights(), strict=True)
        ]
        self._answers = [source.linear(weight).weight for weight in config.answer_weights()]

    def forward(self, x: Tensor) -> Tensor:
        """Takes and gives a float32 row for each text."""
        kernels = self._kernels
        for linear, activation, norm in self._layers:
            x = kernels.logits(x.to(kernels.activation_dtype), linear.weight)
            x = x if linear.bias is None else x + linear.bias
            # Torch rounds a tensor's last elements in another way, so a row's bits would depend on its neighbours.
            rows = x.split_with_sizes([1] * len(x)) if x.device.type == "cpu" else [x]
            x = torch.cat([_ACTIVATIONS[activation](each) for each in rows])
            if norm is not None:
                x = F.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.eps)
        if not self._answers:
            return x
        yes, *no = (kernels.logits(x.to(kernels.activation_dtype), row) for row in self._answers)
        return yes - no[0] if no else yes
