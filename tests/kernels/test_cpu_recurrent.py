"""The cpu back end's recurrent layers give the same bits in any step, and check their slots."""

import itertools

import pytest
import torch

from hotseat_kernels.cpu.backend import CpuKernels
from hotseat_kernels.interface import Recurrence, StateSlots
from tests.support.cpu_kernels import assert_replays, ints, paths, rows

# There are two tasks of the convolution, and each head has a whole tile and a narrow one.
KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE = 2, 14, 20, 37
WIDTHS = (KEY_HEADS * KEY_SIZE, KEY_HEADS * KEY_SIZE, HEADS * VALUE_SIZE)
CHANNELS, NUM_SLOTS = sum(WIDTHS), 3
rules = pytest.mark.parametrize("delta", [True, False], ids=["delta", "mamba"])


class Layer:
    """A convolution and a recurrence, whose weights are the same each time."""

    def __init__(self, delta, threads=2, portable=False, avx512=True):
        torch.manual_seed(0)
        self.kernels, self.delta = CpuKernels(torch.bfloat16, threads, portable, avx512), delta
        self.taps, self.bias = torch.randn(4, CHANNELS) / 2, torch.randn(CHANNELS)
        self.rule = Recurrence(-torch.rand(HEADS), torch.randn(HEADS), skip=None if delta else torch.randn(HEADS))
        self.states = self.kernels.new_states(NUM_SLOTS, CHANNELS, 4, HEADS, KEY_SIZE, VALUE_SIZE)
        self.states.inputs.fill_(torch.nan)
        self.states.matrices.fill_(torch.nan)

    def run(self, x, slots):
        channels, steps, betas = x.split([CHANNELS, HEADS, HEADS], 1)
        parts = self.kernels.convolve(channels, self.taps, self.bias, self.states, slots).split(WIDTHS, 1)
        heads = [
            part.unflatten(1, (count, -1)) for part, count in zip(parts, (KEY_HEADS, KEY_HEADS, HEADS), strict=True)
        ]
        return self.kernels.recur(*heads, steps, betas if self.delta else None, self.rule, self.states, slots)


def inputs(count):
    return rows(count, CHANNELS + 2 * HEADS)


def slots_of(counts, sources, targets):
    return StateSlots(ints([0, *itertools.accumulate(counts)]), ints(sources), ints(targets), max(counts))


@paths
@rules
def test_a_token_has_the_same_bits_in_any_step_and_after_any_slot(delta, portable):
    layer = Layer(delta, 1, portable)
    x, other = inputs(40), inputs(3)
    whole = layer.run(x, slots_of([40], [-1], [-1] * 40))
    assert whole.isfinite().all()
    for size, threads in ((1, 2), (2, 3), (13, 3)):
        layer, parts = Layer(delta, threads, portable), []
        for step, part in enumerate(x.split(size)):
            # Another sequence comes first, and padding last. The state moves to another slot at every other step.
            source, target = (step - 1) // 2 % 2, step // 2 % 2
            targets = [-1, -1, 2, *[-1] * (len(part) - 1), target, -1]
            slots = slots_of([3, len(part), 0], [-1, source if step else -1, -1], targets)
            out = layer.run(torch.cat([other, part, torch.full_like(part[:1], torch.nan)]), slots)
            assert not out[-1].any()
            parts.append(out[3:-1])
        assert torch.equal(torch.cat(parts), whole)


@rules
def test_avx512_gives_the_bits_of_avx2(delta):
    wide, narrow = Layer(delta), Layer(delta, avx512=False)
    x, slots = inputs(9), slots_of([9], [-1], [*[-1] * 8, 0])
    assert torch.equal(wide.run(x, slots), narrow.run(x, slots))
    assert torch.equal(wide.states.matrices[0], narrow.states.matrices[0])


@rules
def test_a_sequence_may_store_to_its_source_before_its_last_row(delta):
    layer = Layer(delta)
    x = inputs(9)
    whole = layer.run(x, slots_of([9], [-1], [-1, -1, -1, 0, *[-1] * 5]))
    assert torch.equal(layer.run(x[4:], slots_of([5], [0], [0, -1, -1, -1, -1])), whole[4:])
    assert torch.equal(layer.run(x[5:], slots_of([4], [0], [-1] * 4)), whole[5:])


@rules
def test_a_replay_reads_its_slots_anew_and_checks_them(delta):
    layer = Layer(delta)
    x, slots = inputs(4), slots_of([3, 1], [-1, -1], [-1, 0, -1, 1])
    assert_replays(layer.kernels, lambda: layer.run(x, slots), [x])
    result, replay = layer.kernels.record(lambda: layer.run(x, slots))
    slots.query_starts[1], slots.sources[:], slots.targets[:] = 1, ints([1, 0]), -1
    replay()
    assert torch.equal(result, layer.run(x, slots))
    slots.sources[0] = NUM_SLOTS
    with pytest.raises(IndexError):
        replay()


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability()[:3] != "AVX", reason="only x86 is slow at subnormals")
@paths
def test_a_decaying_state_skips_the_subnormal_numbers(portable):
    kernels = CpuKernels(torch.bfloat16, 1, portable)
    states, ones = kernels.new_states(100, 1, 2, 1, 1, 1), torch.ones(100, 1, 1)
    values, rule = torch.zeros_like(ones), Recurrence(-torch.ones(1), torch.zeros(1), step_range=(1.0, 1.0))
    values[0] = 1
    kernels.recur(ones, ones, values, ones[:, 0], None, rule, states, slots_of([100], [-1], range(100)))
    # e^-87 is the last normal number. The caller's thread must compute on subnormals again afterwards.
    decayed = states.matrices.flatten()
    torch.testing.assert_close(decayed[:88], torch.arange(0.0, -88, -1).exp(), atol=0, rtol=1e-5)
    assert not decayed[88:].any()
    assert decayed[87] / 100 > 0


@pytest.mark.parametrize(
    ("starts", "sources", "targets"),
    [
        ([0, 3], [-1], [-1, -1]),
        ([-1, 2], [-1], [-1, -1]),
        ([0, 2, 1], [-1, -1], [-1, -1]),
        ([0, 2], [NUM_SLOTS], [-1, -1]),
        ([0, 2], [-2], [-1, -1]),
        ([0, 2], [-1], [-1, NUM_SLOTS]),
        ([0, 2], [-1], [-2, -1]),
    ],
    ids=str,
)
def test_an_index_that_would_corrupt_memory_is_refused(starts, sources, targets):
    layer, slots = Layer(delta=False), StateSlots(ints(starts), ints(sources), ints(targets), 2)
    keys, values, steps = torch.ones(2, 1, KEY_SIZE), torch.ones(2, HEADS, VALUE_SIZE), torch.ones(2, HEADS)
    with pytest.raises(IndexError):
        layer.kernels.convolve(torch.ones(2, CHANNELS), layer.taps, None, layer.states, slots)
    with pytest.raises(IndexError):
        layer.kernels.recur(keys, keys, values, steps, None, layer.rule, layer.states, slots)


def test_a_shape_that_would_corrupt_memory_is_refused():
    layer, slots = Layer(delta=False), slots_of([2], [-1], [-1, -1])
    x, steps = torch.ones(2, CHANNELS), torch.ones(2, HEADS)

    def recur(key_heads=1, key_size=KEY_SIZE, value_size=VALUE_SIZE):
        keys, values = torch.ones(2, key_heads, key_size), torch.ones(2, HEADS, value_size)
        layer.kernels.recur(keys, keys, values, steps, None, layer.rule, layer.states, slots)

    recur()
    for call, reason in (
        (lambda: layer.kernels.convolve(x, layer.taps.T.contiguous(), None, layer.states, slots), "4 taps"),
        (lambda: layer.kernels.convolve(x[:1], layer.taps, None, layer.states, slots), "1 contiguous int32"),
        (lambda: recur(key_heads=3), "cannot share 3"),
        (lambda: recur(key_size=8), f"heads of {KEY_SIZE}"),
        (lambda: recur(value_size=8), f"heads of {VALUE_SIZE}"),
    ):
        with pytest.raises(ValueError, match=reason):
            call()
