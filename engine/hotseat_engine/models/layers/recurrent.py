"""The gated delta rule and Mamba-2."""

from dataclasses import replace

from torch import Tensor

from hotseat_engine.models.batch import Batch, LayerCache
from hotseat_engine.models.layers.base import LayerContext, Project, SplitNorm
from hotseat_engine.spec.recurrent import DeltaRuleSpec, Mamba2Spec, RecurrentSpec
from hotseat_kernels.interface import Recurrence


class _Recurrent:
    def __init__(self, spec: RecurrentSpec, context: LayerContext) -> None:
        self._spec, self._kernels = spec, context.kernels
        self._inputs, self.out = context.linear("inputs"), context.linear("out")
        self._heads = len(context.shard.units(spec.value_segment))
        self._key_width = len(context.shard.units(spec.key_segment)) * spec.key_size
        self._value_width = self._heads * spec.value_size
        self._channels = 2 * self._key_width + self._value_width
        convolution = context.weights["convolution"]
        self._taps = context.tensor("convolution").T.contiguous()
        self._conv_bias = context.source.tensor(convolution.bias()) if convolution.has_bias else None
        self._rule = Recurrence(rates=-context.tensor("log_rates").exp(), step_bias=context.tensor("step_bias"))

    def _convolve(self, channels: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        slots = batch.state_slots(cache.group)
        return self._kernels.convolve(channels, self._taps, self._conv_bias, cache.states, slots)

    def _recur(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        steps: Tensor,
        betas: Tensor | None,
        batch: Batch,
        cache: LayerCache,
    ) -> Tensor:
        """Each tensor has one row for each token, as has the result."""
        queries, keys = (each.view(len(each), -1, self._spec.key_size) for each in (queries, keys))
        values, slots = values.view(len(values), self._heads, -1), batch.state_slots(cache.group)
        return self._kernels.recur(queries, keys, values, steps, betas, self._rule, cache.states, slots).flatten(1)


class DeltaRule(_Recurrent):
    def __init__(self, spec: DeltaRuleSpec, context: LayerContext) -> None:
        super().__init__(spec, context)
        self._controls = context.linear("controls")
        self._norm = context.tensor("output_norm").repeat(self._heads)

    def forward(self, x: Tensor, batch: Batch, cache: LayerCache, project: Project) -> Tensor:
        kernels, spec = self._kernels, self._spec
        channels, gates = project(x, self._inputs).split_with_sizes((self._channels, self._value_width), 1)
        betas, steps = project(x, self._controls).chunk(2, 1)
        widths = (self._key_width, self._key_width, self._value_width)
        queries, keys, values = self._convolve(channels, batch, cache).split_with_sizes(widths, 1)
        x = self._recur(queries, keys, values, steps, betas, batch, cache)
        return kernels.gate(gates, kernels.group_norm(x, self._norm, spec.value_size, spec.norm_eps), "silu")


class Mamba2(_Recurrent):
    def __init__(self, spec: Mamba2Spec, context: LayerContext) -> None:
        super().__init__(spec, context)
        self._rule = replace(self._rule, step_range=spec.step_range, skip=context.tensor("skip"))
        self._norm = (
            SplitNorm(context, "output_norm", spec.norm_eps) if spec.key_heads == 1 else _GroupNorm(spec, context)
        )

    def forward(self, x: Tensor, batch: Batch, cache: LayerCache, project: Project) -> Tensor:
        widths = (self._value_width, self._channels, self._heads)
        gates, channels, steps = project(x, self._inputs).split_with_sizes(widths, 1)
        widths = (self._value_width, self._key_width, self._key_width)
        values, keys, queries = self._convolve(channels, batch, cache).split_with_sizes(widths, 1)
        x = self._recur(queries, keys, values, steps, None, batch, cache)
        return self._norm(self._kernels.gate(gates, x, "silu"))


class _GroupNorm:
    """Mamba-2's norm, where each rank has whole groups."""

    def __init__(self, spec: Mamba2Spec, context: LayerContext) -> None:
        self._kernels, self._weight = context.kernels, context.tensor("output_norm")
        self._size, self._eps = spec.value_segment.size // spec.key_heads, spec.norm_eps

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.group_norm(x, self._weight, self._size, self._eps)
