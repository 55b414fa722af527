"""What only the cpu back end has or promises. The other test_cpu files have its attention, formats and states."""

import itertools
import random

import pytest
import torch

from hotseat_kernels import MAX_RANK
from hotseat_kernels.cpu.backend import CpuKernels
from hotseat_kernels.interface import Attention, Mixture, Rotation, Sequences
from hotseat_kernels.quantized import Quantized
from tests.support.cpu_kernels import (
    REFERENCE,
    assert_close,
    assert_replays,
    assert_same_bits_in_any_batch,
    ints,
    paths,
    rows,
)

FLOAT8 = torch.float8_e4m3fn
value_types = pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, FLOAT8], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def quantized(dtype, outputs, inputs, group, ordered=False):
    """A matrix that keeps rows at about their size."""
    grouped = (outputs, -(-inputs // group))
    zeros = torch.randint(17, grouped, dtype=torch.uint8) if dtype == torch.uint8 else None
    if dtype == FLOAT8:
        values, spread = (torch.randn(outputs, inputs) * 50).to(dtype), 50
    else:
        low, high, spread = (0, 16, 7) if dtype == torch.uint8 else (-128, 128, 74)
        values = torch.randint(low, high, (outputs, inputs), dtype=dtype)
    scales = torch.randn(grouped) / spread / inputs**0.5
    return Quantized(values, scales, group, zeros, torch.randperm(inputs).int() if ordered else None)


def experts(kernels, weights):
    return kernels.pack_experts([kernels.pack(weight) for weight in weights])


def adapters(kernels, weights):
    return kernels.pack_adapters([[kernels.pack_low_rank(*update) for update in adapter] for adapter in weights])


def low_rank(start, outputs, inputs, rank):
    return start, torch.randn(rank, inputs) / inputs**0.5, torch.randn(outputs, rank) / rank**0.5


@paths
@pytest.mark.parametrize("inputs", [1, 7, 64, 129, 301, 3000])
def test_int8_linear_and_embed(inputs, portable):
    kernels, rng = CpuKernels(torch.bfloat16, 2, portable), random.Random(inputs)
    outputs = rng.randint(2, 300)
    weight = torch.randn(inputs, outputs).T / inputs**0.5
    weight[0] = 0
    packed, plain = kernels.pack_int8(weight), REFERENCE.pack_int8(weight)
    assert (plain.data - weight).abs().max() <= weight.abs().max() / 250
    for count in [0, *range(1, 8), 16, rng.randint(17, 150)]:
        x, bias = rows(count, inputs), torch.randn(outputs) if count % 2 else None
        assert_close(kernels.linear(x, packed, bias), REFERENCE.linear(x, plain, bias), 3e-4)
    ids = ints([rng.randrange(outputs) for _ in range(40)])
    assert torch.equal(kernels.embed(ids, packed), REFERENCE.embed(ids, plain))


@pytest.mark.parametrize("form", ["float32", "float16", "bfloat16", "int8"])
@pytest.mark.parametrize(("outputs", "inputs"), [(64, 1), (117, 131), (66, 258), (150, 3000), (64, 33001)])
def test_avx512_gives_the_bits_of_avx2(form, outputs, inputs):
    """AVX-512 multiplies more than six rows by each run of 64 outputs, and leaves the rest to AVX2."""
    dtype = torch.bfloat16 if form == "int8" else getattr(torch, form)
    wide, narrow = CpuKernels(dtype, 2), CpuKernels(dtype, 2, avx512=False)
    packed = (wide.pack_int8 if form == "int8" else wide.pack)(torch.randn(outputs, inputs))
    x = rows(67, inputs)
    for bias in (None, torch.randn(outputs)):
        alone = torch.cat([narrow.linear(row, packed, bias) for row in x.split(1)])
        for kernels, count in itertools.product((wide, narrow), (7, 9, 11, 67)):
            assert torch.equal(kernels.linear(x[:count], packed, bias), alone[:count])


@pytest.mark.parametrize("inputs", [1, 7, 256, 301, 3000])
def test_bfloat16_is_multiplied_far_more_finely_than_it_rounds(inputs):
    kernels, weight = CpuKernels(torch.bfloat16, 2), torch.randn(70, inputs).bfloat16().float()
    weight[0] = 0
    x = rows(20, inputs) * 10.0 ** torch.arange(-10, 10).unsqueeze(1)
    x[::2, 0] *= 100
    packed, exact = kernels.pack(weight), x @ weight.T
    errors = [
        (y - exact).norm(dim=1) / exact.norm(dim=1)
        for y in (kernels.linear(x, packed), x.bfloat16().float() @ weight.T)
    ]
    assert errors[0].mean() < errors[1].mean() / 5
    assert errors[0].max() < 5e-4
    assert_close(kernels.embed(ints(range(70)), packed), weight, 3e-4)


@pytest.mark.parametrize("count", [1, 9])
def test_bfloat16_does_not_overflow_and_does_not_hide_nan_or_infinity(count):
    """Sums are largest when a row is a multiple of a column, and single values when the rest are zeros."""
    kernels, weight = CpuKernels(torch.bfloat16, 2), torch.randn(64, 1024).bfloat16().float()
    weight[0], weight[1], weight[2] = 1, -1, torch.eye(1024)[[0, 2]].sum(0)
    packed = kernels.pack(weight)
    for row in weight[:5]:
        x = row.repeat(count, 1)
        assert_close(kernels.linear(x, packed) / row.norm(), x @ weight.T / row.norm(), 1e-3)
    for bad in (torch.nan, torch.inf):
        x[:, 300] = bad
        assert not kernels.linear(x, packed).isfinite().any()
        assert not kernels.linear(weight[:count], kernels.pack(x)).isfinite().any()


@paths
def test_int8_does_not_overflow_and_does_not_hide_nan_or_infinity(portable):
    kernels, weight = CpuKernels(torch.bfloat16, 2, portable), torch.ones(3, 4096)
    weight[1, 5], weight[2, 5] = torch.nan, torch.inf
    x = torch.tensor([-1e30, 0, 1, 1]).unsqueeze(1).repeat(1, 4096)
    x[2, 9], x[3, 9] = torch.nan, torch.inf
    out = kernels.linear(x, kernels.pack_int8(weight))
    assert out[:2, 0].tolist() == pytest.approx([-4096e30, 0], rel=0.01)
    assert not out[2:].isfinite().any()
    assert not out[:, 1:].isfinite().any()


@paths
@value_types
@pytest.mark.parametrize(
    ("inputs", "group"), [(3, 3), (64, 32), (203, 64), (301, 301), (400, 96), (700, 160), (600, 256)]
)
def test_quantized_linear_is_right_and_the_same_in_any_batch(inputs, group, dtype, portable):
    weight = quantized(dtype, 85, inputs, group, ordered=inputs % 3)
    x, bias = rows(20, inputs), torch.randn(85)

    def compute(kernels):
        packed = kernels.pack(weight)
        return lambda some: kernels.linear(x[some], packed, bias)

    actual = assert_same_bits_in_any_batch(compute, len(x), portable)
    assert_close(actual, compute(REFERENCE)(slice(None)), 2e-5 if dtype == FLOAT8 else 1.5e-4)


@pytest.mark.parametrize(("dtype", "size"), [(torch.uint8, 0.54), (torch.int8, 1.04), (FLOAT8, 1.04)], ids=str)
def test_a_quantized_matrix_stays_small(dtype, size):
    assert CpuKernels(torch.bfloat16, 1).pack(quantized(dtype, 64, 512, 128)).data.nbytes <= size * 64 * 512


@paths
def test_every_float8_is_kept_exactly(portable):
    kernels, every = CpuKernels(torch.bfloat16, 1, portable), torch.arange(256).byte().view(FLOAT8).view(-1, 1)
    out = kernels.linear(torch.ones(1, 1), kernels.pack(Quantized(every, torch.ones(256, 1), 1)))
    torch.testing.assert_close(out.T, every.float(), atol=0, rtol=0, equal_nan=True)


@paths
@pytest.mark.parametrize(("dtype", "value", "zero"), [(torch.int8, -128, None), (torch.uint8, 0, 16)], ids=str)
def test_quantized_integers_neither_overflow_nor_lose_precision_to_an_outlier(dtype, value, zero, portable):
    kernels, zeros = CpuKernels(torch.bfloat16, 1, portable), zero and torch.full((1, 1), zero, dtype=torch.uint8)
    weight = Quantized(torch.full((1, 4096), value, dtype=dtype), torch.ones(1, 1), 4096, zeros)
    x = torch.ones(3, 4096)
    x[1, :2], x[1, 2:128], x[2, 9] = torch.tensor([1e6, -1e6]), 0, torch.nan
    expected = torch.tensor([[4096], [4096 - 128], [torch.nan]]) * (value - (zero or 0))
    torch.testing.assert_close(kernels.linear(x, kernels.pack(weight)), expected, equal_nan=True)


@paths
def test_gelu_is_exact_to_a_millionth(portable):
    x = torch.cat([torch.linspace(-9, 9, 20001), torch.tensor([-1e30, 1e30, torch.inf, torch.nan])]).view(1, -1)
    expected = (x.double() * torch.special.ndtr(x.double())).float()
    actual = CpuKernels(torch.float32, 1, portable).activate(x, "gelu", gated=False)
    torch.testing.assert_close(actual, expected, atol=3e-7, rtol=2e-7, equal_nan=True)


@paths
def test_every_float16_is_kept_exactly_and_rounded_as_torch_does(portable):
    kernels = CpuKernels(torch.float16, 1, portable)
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(-1, 64)
    unpacked = kernels.embed(ints(range(len(every))), kernels.pack(every))
    torch.testing.assert_close(unpacked, every.float(), atol=0, rtol=0, equal_nan=True)

    ordered = every[every.isfinite()].float().sort().values
    ties = (ordered[1:] + ordered[:-1]) / 2
    values = torch.cat([ties, ties * 1.0001, torch.tensor([65519.0, 65520, -1e9, torch.inf, torch.nan, 1e-10])])
    cache, head = kernels.new_cache(1, 1, len(values)), values.view(1, 1, -1)
    kernels.write_kv(cache, head, head, head, ints([0]))
    torch.testing.assert_close(cache.keys[0, 0, :, 0], values.half(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("pack", [CpuKernels.pack, CpuKernels.pack_int8])
def test_linear_is_the_same_in_any_batch(pack):
    weight, x = torch.randn(100, 700), rows(133, 700)

    def compute(kernels):
        packed = pack(kernels, weight)
        return lambda some: kernels.linear(x[some], packed)

    assert_same_bits_in_any_batch(compute, len(x), portable=False)


@paths
def test_low_rank_updates_are_right_and_the_same_in_any_batch(portable):
    weights = [
        [low_rank(0, 70, 50, 16), low_rank(70, 13, 50, 3), low_rank(90, 10, 50, 100)],
        [],
        [low_rank(3, 97, 50, MAX_RANK)],
    ]
    x, base, choices = rows(120, 50), rows(120, 100), torch.randint(-1, 3, (120,), dtype=torch.int32)

    def compute(kernels):
        packed = adapters(kernels, weights)

        def add(some):
            out = base[some].clone()
            kernels.add_low_rank(out, x[some], packed, kernels.route(choices[some], len(weights)))
            return out

        return add

    assert_close(assert_same_bits_in_any_batch(compute, len(x), portable), compute(REFERENCE)(slice(None)), 2e-5)


@paths
@pytest.mark.parametrize(("dtype", "renormalize"), [(None, False), (torch.uint8, True), (FLOAT8, True)], ids=str)
def test_experts_are_right_and_the_same_in_any_batch(dtype, renormalize, portable):
    def weight(outputs, inputs):
        return quantized(dtype, outputs, inputs, 32, ordered=True) if dtype else torch.randn(outputs, inputs) / 8

    up, down = [weight(2 * 20, 40) for _ in range(6)], [weight(40, 20) for _ in range(6)]
    # The scores have ties, an expert that no row picks, and one with more rows than a wave holds.
    x, scores = rows(540, 40), torch.randint(3, (540, 6)) + torch.tensor([0.0, 3, 0, -9, 0, 0])

    def compute(kernels):
        packed = experts(kernels, up), experts(kernels, down)
        return lambda some: kernels.mix_experts(x[some], scores[some], Mixture(*packed, "silu", 3, renormalize))

    actual = assert_same_bits_in_any_batch(compute, len(x), portable)
    rounds_inputs = dtype == torch.uint8 or (dtype is None and not portable)
    assert_close(actual, compute(REFERENCE)(slice(None)), 5e-4 if rounds_inputs else 2e-5)


@paths
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "clamped_swiglu", "limit": 0.7, "up_bias": (8, 40), "down_bias": (8, 40)},
        {"activation": "silu", "sigmoid": True, "choice_bias": (8,), "groups": 4, "top_groups": 2, "scales": (8,)},
        {"activation": "relu2", "gated": False, "sigmoid": True, "weights_inputs": True},
    ],
    ids=lambda options: options["activation"],
)
def test_the_options_of_experts_are_right_and_the_same_in_any_batch(options, portable):
    options = {key: torch.randn(value) / 4 if isinstance(value, tuple) else value for key, value in options.items()}
    up, down = torch.randn(8, 40, 40) / 8, torch.randn(8, 40, 20 if options.get("gated", True) else 40) / 8
    x, scores = rows(180, 40), rows(180, 8)

    def compute(kernels):
        mixture = Mixture(experts(kernels, up), experts(kernels, down), top_k=3, renormalize=True, **options)
        return lambda some: kernels.mix_experts(x[some], scores[some], mixture)

    actual = assert_same_bits_in_any_batch(compute, len(x), portable)
    assert_close(actual, compute(REFERENCE)(slice(None)), 2e-5 if portable else 1e-3)


@paths
def test_gates_sums_and_group_norms_are_the_same_in_any_batch_and_in_a_replay(portable):
    x, y, weight = rows(150, 60), rows(150, 60), torch.randn(60)

    def compute(kernels):
        def work(some):
            gated = kernels.gate(y[some, :1], kernels.gate(y[some], x[some], "silu"), "sigmoid")
            return kernels.group_norm(kernels.combine(gated, 0.3, y[some], 1.7), weight, 20, 1e-5)

        return work

    assert_same_bits_in_any_batch(compute, len(x), portable)
    kernels = CpuKernels(torch.bfloat16, 2, portable)
    assert_replays(kernels, lambda: compute(kernels)(slice(None)), [x, y])


def test_a_replay_computes_on_what_its_inputs_hold_by_then():
    kernels = CpuKernels(torch.float16, 2)
    weight, router = kernels.pack(torch.randn(40, 40)), kernels.pack(quantized(torch.uint8, 4, 40, 32, ordered=True))
    updates = adapters(kernels, [[low_rank(0, 40, 40, 4)] for _ in range(3)])
    up, down = experts(kernels, torch.randn(4, 16, 40)), experts(kernels, torch.randn(4, 40, 8))
    weight_row = torch.randn(40)

    def work(x, indices, choices):
        # This view outlives its base tensor, whose buffer must then not be reused.
        kept = kernels.linear(x, weight)[1:]
        others = kernels.mix_experts(
            kernels.linear(x, weight), kernels.linear(x, router), Mixture(up, down, "silu", 2, True)
        )
        kernels.add_low_rank(others, x, updates, kernels.route(choices, 3))
        return kernels.add_norm(
            kernels.take(kept, indices), kernels.take(others, indices), weight_row, None, 1e-5, False
        )

    inputs = [(torch.randn(count, 40), ints([0, 1]), ints([-1] * count)) for count in (4, 5)]
    recordings = [kernels.record(lambda each=each: work(*each)) for each in inputs]
    for (x, indices, choices), (result, replay) in [*zip(inputs, recordings, strict=True)] * 2:
        x.normal_()
        choices.random_(3)
        indices[0] = 2
        replay()
        assert torch.equal(result, work(x, indices, choices))
    indices[0] = 9
    with pytest.raises(IndexError):
        replay()


def test_an_index_that_would_corrupt_memory_is_refused():
    kernels = CpuKernels(torch.float16, 2)
    weight, cache, heads = kernels.pack(torch.ones(4, 8)), kernels.new_cache(2, 1, 8), torch.ones(1, 1, 8)
    updates = adapters(kernels, [[low_rank(0, 8, 8, 2)]])

    def attend(end=1, context=1, start=0, block=0):
        sequences = Sequences(ints([0, end]), ints([context]), ints([start]), ints([block]), 1)
        kernels.attention(heads, cache, sequences, Attention(1.0))

    attend()
    for call in (
        lambda: kernels.embed(ints([4]), weight),
        lambda: kernels.embed(ints([-1]), weight),
        lambda: kernels.write_kv(cache, heads, heads, heads, ints([32])),
        lambda: kernels.write_kv(cache, heads, heads, heads, ints([-2])),
        lambda: kernels.write_kv(cache, heads, heads, heads, ints([0]), Rotation(ints([3]), torch.ones(3, 8))),
        lambda: attend(end=2, context=2),
        lambda: attend(context=0),
        lambda: attend(context=17),
        lambda: attend(start=1),
        lambda: attend(start=-1),
        lambda: attend(block=2),
        lambda: kernels.add_low_rank(heads[0], heads[0], updates, kernels.route(ints([1]), 1)),
        lambda: kernels.add_low_rank(heads[0], heads[0], updates, kernels.route(ints([-2]), 1)),
        lambda: kernels.pack(Quantized(torch.ones(1, 2).char(), torch.ones(1, 1), 2, order=ints([0, 2]))),
    ):
        with pytest.raises(IndexError):
            call()


def test_a_shape_that_would_corrupt_memory_is_refused():
    kernels = CpuKernels(torch.float16, 2)
    weight, x, values = kernels.pack(torch.ones(4, 8)), torch.ones(1, 8), torch.ones(2, 64).char()
    up, down = experts(kernels, torch.ones(2, 6, 8)), experts(kernels, torch.ones(2, 8, 3))
    for wrong in (torch.ones(2, 7), torch.ones(2, 8).half(), torch.ones(8, 2).T):
        with pytest.raises(ValueError, match="expected 2 contiguous float32 rows of 8"):
            kernels.linear(wrong, weight)

    def update(*shape):
        kernels.add_low_rank(x, x, adapters(kernels, [[low_rank(*shape)]]), kernels.route(ints([0]), 1))

    def mix(**options):
        kernels.mix_experts(x, x[:, :2], Mixture(up, down, "silu", 1, True, **options))

    for call, reason in (
        (lambda: update(1, 8, 8, 2), "does not fit"),
        (lambda: update(0, 8, 9, 2), "does not fit"),
        (lambda: update(0, 8, 8, MAX_RANK + 1), "no low-rank update"),
        (lambda: kernels.mix_experts(x, x[:, :2], Mixture(up, up, "silu", 1, True)), "do not fit"),
        (lambda: kernels.mix_experts(x, x[:, :2], Mixture(up, down, "silu", 3, True)), "cannot choose"),
        (lambda: kernels.mix_experts(x, x, Mixture(up, down, "silu", 1, True)), "rows of 2"),
        (lambda: mix(gated=False), "do not fit"),
        (lambda: mix(up_bias=torch.ones(2, 8)), "12 contiguous"),
        (lambda: mix(down_bias=torch.ones(2, 6)), "16 contiguous"),
        (lambda: mix(scales=torch.ones(1)), "2 contiguous"),
        (lambda: mix(sigmoid=True, groups=2), "2 groups among 2 experts"),
        (lambda: mix(choice_bias=torch.ones(2)), "need sigmoid"),
        (lambda: kernels.linear_by_head(torch.ones(1, 2, 7), up), "heads of at least 8"),
        (lambda: kernels.linear_by_head(torch.ones(1, 3, 8), up), "2 contiguous heads"),
        (lambda: kernels.activate(x, "clamped_swiglu", gated=True), "only for gated experts"),
        (lambda: kernels.gate(x[:, :4], x, "silu"), "rows of 8"),
        (lambda: kernels.combine(x, 1, x[:, :4]), "rows of 8"),
        (lambda: kernels.group_norm(x, x[0], 3, 0.1), "groups of 3"),
        (lambda: kernels.pack(Quantized(values, torch.ones(2, 1), 32)), "expected scales"),
        (lambda: kernels.pack(Quantized(values, torch.ones(2, 4), 16)), "a group of 16"),
        (lambda: kernels.pack(Quantized(values.byte(), torch.ones(2, 1), 64)), "without zeros"),
        (lambda: kernels.embed(ints([0]), kernels.pack(Quantized(values, torch.ones(2, 1), 64))), "embedding"),
    ):
        with pytest.raises(ValueError, match=reason):
            call()
