"""A table with a row for each token."""

from torch import Tensor

from hotseat_engine.models.layers.base import LayerContext


class Embedding:
    """Ranks divide the vocabulary."""

    def __init__(self, context: LayerContext, key: str, scale: float) -> None:
        self._kernels, self._group, self._scale = context.kernels, context.group, scale
        self.table, weight = context.linear(key).weight, context.weights[key]
        (self._vocabulary,) = context.shard.rows(weight) or [range(weight.shape[0])]

    def forward(self, tokens: Tensor) -> Tensor:
        if self._group.shard.tensor_size == 1:
            return self._kernels.embed(tokens, self.table, self._scale)
        # A rank gives zeros for the tokens that are outside its part of the vocabulary.
        wanted = tokens - self._vocabulary.start
        nearest = wanted.clamp(0, len(self._vocabulary) - 1)
        rows = self._kernels.embed(nearest, self.table, self._scale)
        return self._group.all_reduce(rows * (wanted == nearest).unsqueeze(1))
