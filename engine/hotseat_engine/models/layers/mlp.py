"""The feed-forward blocks: a dense MLP, and a mixture of experts."""

import torch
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
        self._kernels, self._router, self._sigmoid = context.kernels, context.linear("router"), spec.router.sigmoid
        self._mixture = _load_mixture(spec, context)
        self._shared = DenseMlp(spec.shared.mlp, context) if spec.shared else None
        self._shared_gate = context.linear("shared_gate") if spec.shared and spec.shared.gate_module else None
        self._latent = None
        if spec.latent:
            out = context.linear("latent_out")
            # Every rank projects its term of the sum, so only one may add the bias.
            self._latent = context.linear("latent_in"), out._replace(bias=None) if context.shard.tensor_rank else out

    def forward(self, x: Tensor, project: Project, router_input: Tensor | None = None) -> Tensor:
        """The router scores x, unless it has an input of its own."""
        kernels, scored = self._kernels, x if router_input is None else router_input
        scores = kernels.logits(scored, self._router.weight) if self._sigmoid else project(scored, self._router)
        if self._latent is None:
            routed = kernels.mix_experts(x, scores, self._mixture)
        else:
            into, out = self._latent
            routed = project(kernels.mix_experts(project(x, into), scores, self._mixture), out)
        if self._shared is None:
            return routed
        shared = self._shared.forward(x, project)
        if self._shared_gate is not None:
            shared = kernels.gate(project(x, self._shared_gate), shared, "sigmoid")
        return kernels.combine(routed, 1.0, shared)


def _load_mixture(spec: ExpertsSpec, context: LayerContext) -> Mixture:
    def bias(key: str) -> Tensor | None:
        return context.source.tensor(context.weights[key].bias()) if spec.has_bias else None

    router, scales = spec.router, None
    if router.expert_scales:
        scales = context.tensor("expert_scales") * router.scale
    elif router.scale != 1:
        scales = torch.full((spec.num_experts,), router.scale, dtype=torch.float32, device=context.kernels.device)
    return Mixture(
        context.experts("experts_up"),
        context.experts("experts_down"),
        spec.activation,
        top_k=spec.top_k,
        renormalize=spec.renormalize,
        gated=spec.gated,
        limit=spec.limit,
        up_bias=bias("experts_up"),
        # The ranks' outputs are summed, so only one may add this bias.
        down_bias=None if context.shard.tensor_rank else bias("experts_down"),
        sigmoid=router.sigmoid,
        choice_bias=context.tensor("choice_bias") if router.choice_bias else None,
        groups=router.groups,
        top_groups=router.top_groups,
        scales=scales,
        weights_inputs=router.weights_inputs,
    )
