"""A layer: its blocks, with their norms and the residual stream between them."""

from torch import Tensor

from hotseat_engine.models.batch import Batch, LayerCache
from hotseat_engine.models.layers import MIXERS, MLPS
from hotseat_engine.models.layers.base import LayerContext, Project, load_norm
from hotseat_engine.spec.layers import LayerSpec

Stream = tuple[Tensor, Tensor | None]
"""The residual stream, and the last block's result. The next norm adds the two, which saves a kernel call."""


class Layer:
    """It runs in two halves, since in the last layer only some of the rows need the second."""

    def __init__(self, spec: LayerSpec, context: LayerContext) -> None:
        self._kernels, self._group = context.kernels, context.group
        self._output_scale = spec.output_scale
        self._post_norms = {key for key, norm in spec.norms().items() if norm.replaces_residual}
        self._norms = {key: load_norm(context.source, norm, context.weights[key]) for key, norm in spec.norms().items()}
        self._mixer = None if spec.mixer is None else MIXERS[type(spec.mixer)](spec.mixer, context)
        self._mlp = None if spec.mlp is None else MLPS[type(spec.mlp)](spec.mlp, context)

    def mix(
        self, residual: Tensor, x: Tensor | None, batch: Batch, cache: LayerCache | None, project: Project
    ) -> Stream:
        """All in which tokens meet. Only `finish` can take the result, which lacks the mixer's output projection."""
        if self._mixer is None:
            return residual, x
        assert cache is not None
        residual, x = self._add_norm(residual, x, "mixer_norm")
        return residual, self._mixer.forward(x, batch, cache, project)

    def finish(self, residual: Tensor, x: Tensor | None, own_input: Tensor | None, project: Project) -> Stream:
        """The rest of the layer, in which each row is on its own."""
        if self._mixer is not None:
            assert x is not None
            x = self._block_output(self._group.all_reduce(project(x, self._mixer.out)), "mixer_output_norm")
        if self._mlp is not None:
            residual, x = self._add_norm(residual, x, "mlp_norm")
            x = self._block_output(self._feed_forward(x, residual, project), "mlp_output_norm")
        return residual, x

    def _feed_forward(self, x: Tensor, residual: Tensor, project: Project) -> Tensor:
        """The sum over all ranks."""
        assert self._mlp is not None
        return self._group.all_reduce(self._mlp.forward(x, project))

    def _add_norm(self, residual: Tensor, x: Tensor | None, key: str) -> tuple[Tensor, Tensor]:
        """The residual stream with x added, and the next block's input."""
        x = self._kernels.add_norm(residual, x, *self._norms[key])
        return x if key in self._post_norms else residual, x

    def _norm(self, x: Tensor, key: str) -> Tensor:
        return self._kernels.add_norm(x, None, *self._norms[key])

    def _block_output(self, x: Tensor, norm_key: str) -> Tensor:
        x = self._norm(x, norm_key) if norm_key in self._norms else x
        return x if self._output_scale == 1 else self._kernels.combine(x, self._output_scale)
