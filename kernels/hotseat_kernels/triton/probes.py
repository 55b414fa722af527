"""Runs each operation on seeded random inputs, so that two back ends can be compared.

A probe takes a back end and the arguments of a real call. It uses their weights and settings, but of activations,
caches and states only the shapes and types, and changes none of them. It yields all that the operation computes or
stores, in steps that reach each of the kernel's tilings.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hotseat_kernels import BLOCK_SIZE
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
from hotseat_kernels.triton.launch import current_gpu

_ROWS = 19
_LONGEST_WINDOW = 8192
# A prompt that stores a state in mid-chunk, a decode that stores to its source, and drafts that start from nothing.
_STATE_STARTS, _STATE_SOURCES = (0, 90, 91, 94), (0, 1, -1)
_STATE_TARGETS = {20: 2, 89: 3, 90: 1, 92: 4}
_NUM_SLOTS = 5
_TIMED_TOKENS = 1024


def activate(kernels: Kernels, x: Tensor, activation: Activation, gated: bool) -> Iterator[Tensor]:
    yield kernels.activate(_random_rows(_ROWS, x)[0], activation, gated)


def gate(kernels: Kernels, gate: Tensor, x: Tensor, activation: Activation) -> Iterator[Tensor]:
    gate, x = _random_rows(_ROWS, gate, x)
    yield kernels.gate(gate, x, activation)


def combine(kernels: Kernels, x: Tensor, has_second: bool) -> Iterator[Tensor]:
    x, y = _random_rows(_ROWS, x, x)
    yield kernels.combine(x, 0.5, y if has_second else None, -2.0)


def group_norm(kernels: Kernels, x: Tensor, weight: Tensor, group: int, eps: float) -> Iterator[Tensor]:
    yield kernels.group_norm(_random_rows(_ROWS, x)[0], weight, group, eps)


def linear(kernels: Kernels, x: Tensor, weight: Matrix, bias: Tensor | None) -> Iterator[Tensor]:
    for count in (3, 40, 130):
        yield kernels.linear(_random_rows(count, x)[0], weight, bias)


def linear_by_head(kernels: Kernels, x: Tensor, weights: Experts) -> Iterator[Tensor]:
    yield kernels.linear_by_head(_random_rows(_ROWS, x)[0], weights)


def mix_experts(kernels: Kernels, x: Tensor, scores: Tensor, mixture: Mixture) -> Iterator[Tensor]:
    # Rows repeat a few scores. Among thousands, some would be so near a tie that two right routers disagree.
    (few,) = _random_rows(8, scores)
    for rows_each in (0, 20, 70):
        count = 1 + rows_each * scores.shape[1] // mixture.top_k
        yield kernels.mix_experts(_random_rows(count, x)[0], few.repeat(count // len(few) + 1, 1)[:count], mixture)


def write_kv(
    kernels: Kernels,
    cache: KVCache,
    queries: Tensor,
    has_keys: bool,
    rotation: Rotation | None,
    norms: HeadNorms | None,
) -> Iterator[Tensor]:
    cache = _random_cache(cache, 2)
    queries, keys, values = _random_rows(_ROWS, queries, cache.keys[0], cache.values[0])
    rotation = None if rotation is None else _turned(kernels, rotation)
    kernels.write_kv(
        cache, queries, keys if has_keys else None, values if has_keys else None, _slots(kernels), rotation, norms
    )
    yield from (queries, cache.keys.flatten(0, 1), cache.values.flatten(0, 1))


def write_latent(
    kernels: Kernels, cache: KVCache, queries: Tensor, keys: Tensor, rotation: Rotation, norm: Tensor, eps: float
) -> Iterator[Tensor]:
    cache, (queries, keys) = _random_cache(cache, 2), _random_rows(_ROWS, queries, keys)
    kernels.write_latent(cache, queries, keys, _slots(kernels), _turned(kernels, rotation), norm, eps)
    yield from (queries, cache.keys.flatten(0, 1))


def attention(kernels: Kernels, queries: Tensor, cache: KVCache, kind: Attention) -> Iterator[Tensor]:
    """A prompt's chunk that crosses the window's length, a decode and a short prompt. They share their blocks."""
    context = 90 + min(kind.window, _LONGEST_WINDOW)
    num_blocks = -(-context // BLOCK_SIZE)
    cache, blocks = _random_cache(cache, num_blocks), _indices(kernels, range(num_blocks)[::-1])
    # With more sequences than the GPU has room for, no context is split among programs.
    padding = [0] * 2 * current_gpu().num_sms
    steps = [([40, 1, 3], [max(context - 70, 60), context, 3]), ([1, *padding], [context, *padding])]
    for query_lens, context_lens in steps:
        lists = ([0, *itertools.accumulate(query_lens)], context_lens, [0] * len(query_lens))
        starts, lengths, block_starts = (_indices(kernels, each) for each in lists)
        sequences = Sequences(starts, lengths, block_starts, blocks, max(query_lens))
        yield kernels.attention(_random_rows(sum(query_lens), queries)[0], cache, sequences, kind)


def convolve(kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None, states: States) -> Iterator[Tensor]:
    states, slots = States(*_random_rows(_NUM_SLOTS, states.inputs, states.matrices)), _state_slots(kernels)
    yield kernels.convolve(_random_rows(len(slots.targets), x)[0], weight, bias, states, slots)
    yield states.inputs


def recur(
    kernels: Kernels, keys: Tensor, values: Tensor, steps: Tensor, has_betas: bool, rule: Recurrence, states: States
) -> Iterator[Tensor]:
    states, slots = States(*_random_rows(_NUM_SLOTS, states.inputs, states.matrices)), _state_slots(kernels)
    queries, keys, values, steps, betas = _random_rows(len(slots.targets), keys, keys, values, steps, steps)
    yield kernels.recur(queries, keys, values, steps, betas if has_betas else None, rule, states, slots)
    yield states.matrices


def recur_on_long_prompts(
    kernels: Kernels, keys: Tensor, values: Tensor, steps: Tensor, has_betas: bool, rule: Recurrence, states: States
) -> Iterator[Tensor]:
    """Reads one prompt again and again, for timing."""
    queries, keys, values, steps, betas = _random_rows(_TIMED_TOKENS, keys, keys, values, steps, steps)
    starts, source, targets = (_indices(kernels, each) for each in ([0, len(keys)], [-1], [-1] * len(keys)))
    slots = StateSlots(starts, source, targets, max_query_len=len(keys))
    while True:
        yield kernels.recur(queries, keys, values, steps, betas if has_betas else None, rule, states, slots)


def _random_rows(count: int, *likes: Tensor) -> list[Tensor]:
    """For each tensor, `count` rows that are shaped like its own."""
    generator = torch.Generator(likes[0].device).manual_seed(count)
    return [
        torch.randn(count, *like.shape[1:], generator=generator, dtype=like.dtype, device=like.device) for like in likes
    ]


def _indices(kernels: Kernels, values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=kernels.device)


def _random_cache(like: KVCache, num_blocks: int) -> KVCache:
    keys, values = _random_rows(num_blocks, like.keys, like.values)
    is_latent = values.shape != keys.shape
    return KVCache(keys, keys[..., : values.shape[-1]] if is_latent else values)


def _slots(kernels: Kernels) -> Tensor:
    """Slots in two blocks, and a last row that stores nothing."""
    return _indices(kernels, [*range(_ROWS + 2, 3, -1), -1])


def _turned(kernels: Kernels, rotation: Rotation) -> Rotation:
    positions = [row * 97 % len(rotation.table) for row in range(_ROWS)]
    return dataclasses.replace(rotation, positions=_indices(kernels, positions))


def _state_slots(kernels: Kernels) -> StateSlots:
    targets = [_STATE_TARGETS.get(row, -1) for row in range(_STATE_STARTS[-1])]
    starts, sources, stored = (_indices(kernels, each) for each in (_STATE_STARTS, _STATE_SOURCES, targets))
    return StateSlots(starts, sources, stored, max_query_len=_STATE_STARTS[1])
