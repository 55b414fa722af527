"""Gemma 4's layers, and the inputs of their own that they take in its small models."""

import math

from torch import Tensor

from hotseat_engine.models.layers.base import LayerContext, Project
from hotseat_engine.models.layers.embedding import Embedding
from hotseat_engine.models.layers.layer import Layer, Stream
from hotseat_engine.models.layers.mlp import MixtureOfExperts
from hotseat_engine.spec.gemma4 import Gemma4LayerSpec, LayerInputsSpec


class LayerInputs:
    def __init__(self, spec: LayerInputsSpec, context: LayerContext) -> None:
        config = context.shard.config
        self._kernels, self._size = context.kernels, spec.size
        self._table = Embedding(context, "inputs_table", math.sqrt(spec.size))
        self._projection = context.linear("inputs_projection")
        self._norm = context.tensor("inputs_norm").repeat(len(config.layers))
        # The model divides the projection by the root of the hidden size. Under the norm, that only scales epsilon.
        self._eps = spec.eps * config.hidden_size

    def forward(self, tokens: Tensor, embeddings: Tensor, project: Project) -> Tensor:
        """Each row has the inputs of all layers, side by side."""
        projected = self._kernels.group_norm(project(embeddings, self._projection), self._norm, self._size, self._eps)
        return self._kernels.combine(projected, math.sqrt(0.5), self._table.forward(tokens), math.sqrt(0.5))


class Gemma4Layer(Layer):
    def __init__(self, spec: Gemma4LayerSpec, context: LayerContext) -> None:
        super().__init__(spec, context)
        self._scalar, self._inputs = float(context.tensor("scalar")), spec.inputs
        self._experts = None if spec.experts is None else MixtureOfExperts(spec.experts, context)
        if spec.experts is not None:
            weight = context.tensor("router_norm") / math.sqrt(context.shard.config.hidden_size)
            self._norms["router_norm"] = self._norms["mlp_norm"]._replace(weight=weight)
        if spec.inputs is not None:
            self._input_gate, self._input_out = context.linear("input_gate"), context.linear("input_out")

    def finish(self, residual: Tensor, x: Tensor | None, own_input: Tensor | None, project: Project) -> Stream:
        kernels = self._kernels
        residual, x = super().finish(residual, x, own_input, project)
        if self._inputs is not None:
            assert own_input is not None
            residual = kernels.combine(residual, 1.0, x)
            x = kernels.gate(project(residual, self._input_gate), own_input, self._inputs.activation)
            x = self._norm(project(x, self._input_out), "input_output_norm")
        return kernels.combine(residual, self._scalar, x, self._scalar), None

    def _feed_forward(self, x: Tensor, residual: Tensor, project: Project) -> Tensor:
        dense = super()._feed_forward(x, residual, project)
        if self._experts is None:
            return dense
        routed = self._experts.forward(
            self._norm(residual, "experts_norm"), project, self._norm(residual, "router_norm")
        )
        routed = self._norm(self._group.all_reduce(routed), "experts_output_norm")
        return self._kernels.combine(self._norm(dense, "dense_output_norm"), 1.0, routed)
