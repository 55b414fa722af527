"""The operations on recurrent states."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hotseat_kernels.cpu import _native, addresses
from hotseat_kernels.cpu.arena import Arena
from hotseat_kernels.cpu.base import NativeKernels
from hotseat_kernels.interface import Recurrence, States, StateSlots


@dataclass(frozen=True, slots=True)
class _CpuStates(States):
    """Each head's matrix is stored as tiles of columns, which routines.h describes."""

    native: _native.States


class RecurrentKernels(NativeKernels):
    def new_states(
        self, num_slots: int, channels: int, width: int, heads: int, key_size: int, value_size: int
    ) -> States:
        inputs = torch.empty(num_slots, width - 1, channels, dtype=torch.float32)
        # A snapshot fills megabytes at once, which on small pages would be thousands of page faults.
        matrices = Arena(0).empty((num_slots, heads, key_size, value_size), torch.float32)
        sizes = (num_slots, channels, width, heads, key_size, value_size)
        return _CpuStates(inputs, matrices, _native.States(inputs.data_ptr(), matrices.data_ptr(), *sizes))

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, states: States, slots: StateSlots) -> Tensor:
        assert isinstance(states, _CpuStates)
        (rows, _), (_, kept, channels) = x.shape, states.inputs.shape
        if weight.shape != (kept + 1, channels):
            raise addresses.mismatch(weight, f"{kept + 1} taps of {channels} channels")
        out = self._empty(rows, channels)
        self._cpu.convolve(
            states.native,
            _native_slots(slots, rows),
            *addresses.rows(x, rows, channels),
            addresses.floats(weight, weight.numel()), addresses.floats(bias, channels), out.data_ptr(),
        )  # fmt: skip
        return out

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
        assert isinstance(states, _CpuStates)
        (rows, key_heads, _), (_, heads, key_size, value_size) = keys.shape, states.matrices.shape
        if not key_heads or heads % key_heads:
            raise ValueError(f"{heads} heads cannot share {key_heads} key heads evenly")
        rates, step_bias, skip = (addresses.floats(each, heads) for each in (rule.rates, rule.step_bias, rule.skip))
        out = self._empty(rows, heads, value_size)
        self._cpu.recur(
            states.native,
            _native_slots(slots, rows),
            _native.RecurrenceRule(rates, step_bias, *rule.step_range, skip),
            addresses.strided_heads(queries, rows, key_heads, key_size),
            addresses.strided_heads(keys, rows, key_heads, key_size),
            addresses.strided_heads(values, rows, heads, value_size),
            key_heads,
            *addresses.rows(steps, rows, heads),
            *addresses.rows(betas, rows, heads),
            out.data_ptr(),
        )
        return out


def _native_slots(slots: StateSlots, rows: int) -> _native.StateSlots:
    count = slots.sources.numel()
    starts, sources = addresses.ints(slots.query_starts, count + 1), addresses.ints(slots.sources, count)
    return _native.StateSlots(rows, count, starts, sources, addresses.ints(slots.targets, rows))
