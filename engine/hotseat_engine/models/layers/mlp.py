"""The feed-forward blocks: a dense MLP, and a mixture of experts."""

from torch import Tensor

from hotseat_engine.models.layers.base import LayerContext, Project
from hotseat_engine.spec.layers import DenseMlpSpec, ExpertsSpec


class DenseMlp:
    def __init__(self, spec: DenseMlpSpec, context: LayerContext) -> None:
        self._spec, self._kernels = spec, context.kernels
        self._up, self._down = context.linear("up"), context.linear("down")

    def forward(self, x: Tensor, project: Project) -> Tensor:
        spec = self._spec
        return project(self._kernels.activate(project(x, self._up), spec.activation, spec.gated), self._down)


class MixtureOfExperts:
    def __init__(self, spec: ExpertsSpec, context: LayerContext) -> None:
        self._spec, self._kernels = spec, context.kernels
        self._router, self._up, self._down = context.linear("router"), context.experts("up"), context.experts("down")

    def forward(self, x: Tensor, project: Project) -> Tensor:
        spec, scores = self._spec, project(x, self._router)
        return self._kernels.mix_experts(x, scores, self._up, self._down, spec.activation, spec.top_k, spec.renormalize)
