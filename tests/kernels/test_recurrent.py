"""The convolution, the gated delta rule and Mamba-2 on every back end, against the reference.

Each back end lays out its states in its own way, so a stored state is checked by what a later step makes of it.
"""

import itertools

import pytest
import torch

from hotseat_kernels.interface import Recurrence, StateSlots
from tests.support.kernels import assert_close, draw, ints, rows

NUM_SLOTS = 8
PADDING_ROWS = 2
# For each step, its sequences: their rows, their source, and the slot for the state after some of their rows.
STEPS = [
    # Prompts, one shorter than the convolution. States are kept in mid-prompt, and at the edge of a chunk.
    [(70, -1, {0: 0, 37: 1, 63: 2, 69: 3}), (2, -1, {1: 4}), (5, -1, {})],
    # Two sequences share a source, and one keeps its state after each draft token.
    [(1, 3, {0: 3}), (3, 1, {0: 5, 1: 6, 2: 7}), (1, 1, {}), (19, 2, {18: 2}), (2, 4, {0: 4}), (1, 0, {0: 0})],
    # Decoding alone, which reads every slot.
    [*[(1, slot, {0: slot}) for slot in range(NUM_SLOTS)], (1, -1, {})],
    [(1, 7, {0: 1})],
    [(2, 1, {}), (1, 3, {})],
]


def padded_slots(kernels, sequences):
    """With a last sequence that has no rows, and last rows that have no sequence."""
    starts = [0, *itertools.accumulate(count for count, _, _ in sequences)]
    targets = [kept.get(row, -1) for count, _, kept in sequences for row in range(count)]
    return StateSlots(
        ints(kernels, [*starts, starts[-1]]),
        ints(kernels, [*(source for _, source, _ in sequences), -1]),
        ints(kernels, [*targets, *[-1] * PADDING_ROWS]),
        max(count for count, _, _ in sequences),
    )


def unwritten_states(kernels, *shape):
    states = kernels.new_states(NUM_SLOTS, *shape)
    states.inputs.fill_(torch.nan)
    states.matrices.fill_(torch.nan)
    return states


def padded_rows(kernels, slots, *shape, scale=1.0):
    x = rows(kernels, len(slots.targets), *shape, scale=scale)
    x[-PADDING_ROWS:] = torch.nan
    return x


@pytest.mark.parametrize(("channels", "width", "biased"), [(300, 4, False), (13, 4, True), (64, 2, True)])
def test_convolution_goes_on_from_stored_inputs(pair, channels, width, biased):
    kernels, _ = pair
    draw(channels)
    weight = torch.randn(width, channels, device=kernels.device) / 2
    bias = torch.randn(channels, device=kernels.device) if biased else None
    states = [unwritten_states(each, channels, width, 1, 16, 16) for each in pair]
    for sequences in STEPS:
        slots = padded_slots(kernels, sequences)
        x = padded_rows(kernels, slots, channels)
        actual, expected = (each.convolve(x, weight, bias, own, slots) for each, own in zip(pair, states, strict=True))
        assert_close(actual[:-PADDING_ROWS], expected[:-PADDING_ROWS])


@pytest.mark.parametrize(
    ("delta", "key_heads", "heads", "key_size", "value_size"),
    [(True, 1, 2, 128, 128), (True, 2, 2, 12, 21), (False, 1, 2, 128, 64), (False, 2, 4, 7, 40)],
)
def test_recurrence_goes_on_from_stored_states(pair, delta, key_heads, heads, key_size, value_size):
    kernels, _ = pair
    draw(key_size + value_size)
    # The first head forgets slowly, and the last at once.
    rates = -torch.logspace(-2, 1.5, heads, device=kernels.device)
    step_bias, skip = torch.randn(2, heads, device=kernels.device)
    rule = Recurrence(rates, step_bias) if delta else Recurrence(rates, step_bias, (0.05, 2.0), skip)
    states = [unwritten_states(each, 8, 4, heads, key_size, value_size) for each in pair]
    for sequences in STEPS:
        slots = padded_slots(kernels, sequences)
        queries, keys = (padded_rows(kernels, slots, key_heads, key_size, scale=key_size**-0.4) for _ in "qk")
        values, steps = padded_rows(kernels, slots, heads, value_size), padded_rows(kernels, slots, heads, scale=2)
        betas = padded_rows(kernels, slots, heads, scale=2) if delta else None
        # A naive softplus overflows at this step.
        steps[0, 0] = 100
        actual, expected = (
            each.recur(queries, keys, values, steps, betas, rule, own, slots)
            for each, own in zip(pair, states, strict=True)
        )
        assert actual.is_contiguous()
        assert_close(actual[:-PADDING_ROWS], expected[:-PADDING_ROWS], 1e-4)
