"""The feed-forward blocks: a dense MLP, and a mixture of experts."""

from torch import Tensor

from hotseat_engine.models.layers.base import LayerContext, Project
from hotseat_engine.spec.mlp import DenseMlpSpec, ExpertsSpec
from hotseat_kernels.interface import Mixture


class DenseMlp:
    def __init__(self, spec: DenseMlpSpec, context: LayerContext) -> None:
        self._spec, self._kernels = spec, context.kernels
        self._up, self._down = context.linear("up"), context.linear("down")

    def forward(self, x: Tensor, project: Project) -> Tensor:
        spec = self._spec
        return project(self._kernels.activate(project(x, self._up), spec.activation, spec.gated), self._down)


class MixtureOfExperts:
    def __init__(self, spec: ExpertsSpec, context: LayerContext) -> None:
        self._kernels, self._router = context.kernels, context.linear("router")
        up, down = context.experts("up"), context.experts("down")
        self._mixture = Mixture(up, down, spec.activation, top_k=spec.top_k, renormalize=spec.renormalize)

    def forward(self, x: Tensor, project: Project) -> Tensor:
        return self._kernels.mix_experts(x, project(x, self._router), self._mixture)
