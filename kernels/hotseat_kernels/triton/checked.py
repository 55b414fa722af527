"""The Triton back end as a GPU gets it: a kernel is used only once it has matched PyTorch on that GPU.

An operation is tried at its first call, with the model's own sizes and weights. The engine's warm-up makes every such
call before the server is ready.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hotseat_kernels.interface import (
    Activation,
    Attention,
    Experts,
    HeadNorms,
    Kernels,
    KVCache,
    Matrix,
    Mixture,
    Recurrence,
    Rotation,
    Sequences,
    States,
    StateSlots,
)
from hotseat_kernels.triton import probes
from hotseat_kernels.triton.backend import TritonKernels
from hotseat_kernels.triton.fallback import FallbackKernels
from hotseat_kernels.triton.packed import PackedQuantized
from hotseat_kernels.triton.trials import Probe, Trials


class CheckedKernels(TritonKernels):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._trials = Trials(FallbackKernels(device, dtype))
        triton = TritonKernels(device, dtype)
        self._candidates = {"Triton": triton}
        self._recurrences = {"chunked": triton, "recurrent": TritonKernels(device, dtype, chunked=False)}

    def record(self, work: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], None]]:
        if self._graphs is None:
            return super().record(work)
        # The fallback waits for the GPU, which a graph cannot do.
        return self._graphs.record(work, can_capture=lambda: self._trials.all_passed)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        if not isinstance(weight, PackedQuantized):
            return super().linear(x, weight, bias)
        return self._for(probes.linear, x, weight, bias).linear(x, weight, bias)

    def logits(self, x: Tensor, weight: Matrix) -> Tensor:
        if not isinstance(weight, PackedQuantized):
            return super().logits(x, weight)
        return self._for(probes.linear, x, weight, None).logits(x, weight)

    def mix_experts(self, x: Tensor, scores: Tensor, mixture: Mixture) -> Tensor:
        return self._for(probes.mix_experts, x, scores, mixture).mix_experts(x, scores, mixture)

    def linear_by_head(self, x: Tensor, weights: Experts) -> Tensor:
        return self._for(probes.linear_by_head, x, weights).linear_by_head(x, weights)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        return self._for(probes.activate, x, activation, gated).activate(x, activation, gated)

    def gate(self, gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
        return self._for(probes.gate, gate, x, activation).gate(gate, x, activation)

    def combine(self, x: Tensor, x_scale: float, y: Tensor | None = None, y_scale: float = 1.0) -> Tensor:
        return self._for(probes.combine, x, y is not None).combine(x, x_scale, y, y_scale)

    def group_norm(self, x: Tensor, weight: Tensor, group: int, eps: float) -> Tensor:
        return self._for(probes.group_norm, x, weight, group, eps).group_norm(x, weight, group, eps)

    def write_latent(
        self, cache: KVCache, queries: Tensor, keys: Tensor, slots: Tensor, rotation: Rotation, norm: Tensor, eps: float
    ) -> None:
        kernels = self._for(probes.write_latent, cache, queries, keys, rotation, norm, eps)
        kernels.write_latent(cache, queries, keys, slots, rotation, norm, eps)

    def write_kv(
        self,
        cache: KVCache,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        slots: Tensor,
        rotation: Rotation | None = None,
        norms: HeadNorms | None = None,
    ) -> None:
        kernels = self._for(probes.write_kv, cache, queries, keys is not None, rotation, norms)
        kernels.write_kv(cache, queries, keys, values, slots, rotation, norms)

    def attention(self, queries: Tensor, cache: KVCache, sequences: Sequences, kind: Attention) -> Tensor:
        return self._for(probes.attention, queries, cache, kind).attention(queries, cache, sequences, kind)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, states: States, slots: StateSlots) -> Tensor:
        return self._for(probes.convolve, x, weight, bias, states).convolve(x, weight, bias, states, slots)

    def recur(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        steps: Tensor,
        betas: Tensor | None,
        rule: Recurrence,
        states: States,
        slots: StateSlots,
    ) -> Tensor:
        arguments = (keys, values, steps, betas is not None, rule, states)
        kernels = self._trials.choose(self._recurrences, probes.recur, arguments, timed=probes.recur_on_long_prompts)
        return kernels.recur(queries, keys, values, steps, betas, rule, states, slots)

    def _for(self, probe: Probe, *arguments: object) -> Kernels:
        return self._trials.choose(self._candidates, probe, arguments)
