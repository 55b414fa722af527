"""Every back end against the reference, on seeded random shapes."""

import importlib.util
import logging
import random
import sys

import pytest
import torch

from hotseat_kernels import BLOCK_SIZE
from hotseat_kernels.cpu.backend import CpuKernels
from hotseat_kernels.interface import Sequences
from hotseat_kernels.reference import ReferenceKernels
from hotseat_kernels.select import select_kernels

CPU = torch.device("cpu")
TRITON_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
seeds = pytest.mark.parametrize("seed", range(6))


@pytest.fixture(
    scope="module",
    params=[
        f"{name}-{dtype}" for name in ("cpu", "portable", "triton") for dtype in ("bfloat16", "float16", "float32")
    ],
)
def pair(request):
    """A back end, and the reference with the same types."""
    name, dtype = request.param.split("-")
    dtype = getattr(torch, dtype)
    if name != "triton":
        return CpuKernels(dtype, threads=3, portable=name == "portable"), ReferenceKernels(CPU, dtype)
    if sys.platform != "linux" and not importlib.util.find_spec("triton"):
        pytest.skip("Triton is for Linux only")
    pair = select_kernels("triton", TRITON_DEVICE, dtype, 1), ReferenceKernels(TRITON_DEVICE, dtype)
    if dtype == torch.float16:
        for kernels in pair:
            kernels.activation_dtype = dtype  # as on a GPU
    return pair


def draw(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def rows(kernels, count, *shape, scale=1.0):
    """Random rows that are a slice of wider ones."""
    width = torch.Size(shape).numel()
    wide = (torch.randn(count, width + 24) * scale).to(kernels.device, kernels.activation_dtype)
    return wide[:, 8 : 8 + width].unflatten(1, shape)


def ints(kernels, values):
    return torch.tensor(values, dtype=torch.int32, device=kernels.device)


def assert_close(actual, expected, tolerance=2e-5):
    tolerance = max(tolerance, 8 * torch.finfo(expected.dtype).eps)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@seeds
def test_linear_and_embed(pair, seed):
    kernels, reference = pair
    rng = draw(seed)
    outputs, inputs = rng.randint(1, 200), rng.choice([1, 7, 64, 301, 3000])
    weight = torch.randn(outputs, inputs) / inputs**0.5
    packed, plain = kernels.pack(weight), reference.pack(weight)
    for count in [0, *range(1, 8), 16, rng.randint(17, 150)]:
        x, bias = rows(kernels, count, inputs), rows(kernels, 1, outputs)[0] if count % 2 else None
        assert_close(kernels.linear(x, packed, bias), reference.linear(x, plain, bias))
    ids = ints(kernels, [rng.randrange(outputs) for _ in range(40)])
    assert torch.equal(kernels.embed(ids, packed), reference.embed(ids, plain))


@seeds
@pytest.mark.parametrize("portable", [False, True])
def test_int8_linear_and_embed(seed, portable):
    kernels, reference = CpuKernels(torch.bfloat16, 3, portable), ReferenceKernels(CPU, torch.bfloat16)
    rng = draw(seed)
    outputs, inputs = rng.randint(2, 300), [1, 7, 64, 129, 301, 3000][seed]
    weight = torch.randn(inputs, outputs).T / inputs**0.5
    weight[0] = 0
    packed, plain = kernels.pack_int8(weight), reference.pack_int8(weight)
    assert (plain.data - weight).abs().max() <= weight.abs().max() / 250
    for count in [0, *range(1, 8), 16, rng.randint(17, 150)]:
        x, bias = rows(kernels, count, inputs), rows(kernels, 1, outputs)[0] if count % 2 else None
        assert_close(kernels.linear(x, packed, bias), reference.linear(x, plain, bias), 3e-4)
    ids = ints(kernels, [rng.randrange(outputs) for _ in range(40)])
    assert torch.equal(kernels.embed(ids, packed), reference.embed(ids, plain))


@pytest.mark.parametrize("portable", [False, True])
def test_int8_does_not_overflow_and_does_not_hide_what_is_no_number(portable):
    kernels, weight = CpuKernels(torch.bfloat16, 2, portable), torch.ones(3, 4096)
    weight[1, 5], weight[2, 5] = torch.nan, torch.inf
    x = torch.tensor([-1e30, 0, 1, 1]).unsqueeze(1).repeat(1, 4096)
    x[2, 9], x[3, 9] = torch.nan, torch.inf
    out = kernels.linear(x, kernels.pack_int8(weight))
    assert out[:2, 0].tolist() == pytest.approx([-4096e30, 0], rel=0.01)
    assert not out[2:].isfinite().any()
    assert not out[:, 1:].isfinite().any()


def test_a_replay_computes_on_what_its_inputs_hold_by_then():
    draw(0)
    kernels = CpuKernels(torch.float16, 2)
    weight = kernels.pack(torch.randn(40, 40))

    def work(x, chosen):
        # A view outlives the tensor that it is of, whose memory must then not be given to another.
        kept = kernels.linear(x, weight)[1:]
        others = kernels.linear(kernels.linear(x, weight), weight)
        return kernels.add_norm(kernels.take(kept, chosen), kernels.take(others, chosen), weight_row, None, 1e-5, False)

    weight_row = torch.randn(40)
    inputs = [(torch.randn(count, 40), ints(kernels, [0, 1])) for count in (4, 5)]
    recordings = [kernels.record(lambda each=each: work(*each)) for each in inputs]
    for (x, chosen), (result, replay) in [*zip(inputs, recordings, strict=True)] * 2:
        x.normal_()
        chosen[0] = 2
        replay()
        assert torch.equal(result, work(x, chosen))
    chosen[0] = 9
    with pytest.raises(IndexError):
        replay()


@seeds
@pytest.mark.parametrize("centre", [False, True])
def test_add_norm(pair, seed, centre):
    kernels, reference = pair
    rng = draw(seed)
    count, width = rng.randint(1, 20), rng.choice([3, 8, 100, 576, 1031])
    residual = rows(kernels, count, width).add_(2)
    expected_residual = residual.clone()
    x = rows(kernels, count, width) if seed % 3 else None
    weight, bias = rows(kernels, 1, width)[0], rows(kernels, 1, width)[0] if seed % 2 else None
    actual = kernels.add_norm(residual, x, weight, bias, 1e-2, centre)
    assert_close(actual, reference.add_norm(expected_residual, x, weight, bias, 1e-2, centre))
    assert_close(residual, expected_residual)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_activate(pair, activation, gated):
    kernels, reference = pair
    rng = draw(len(activation) + gated)
    for scale in (2, 50):
        x = rows(kernels, rng.randint(1, 9), 2 * rng.randint(1, 900), scale=scale)
        assert_close(kernels.activate(x, activation, gated), reference.activate(x, activation, gated), 2e-5 * scale)


@seeds
def test_rope(pair, seed):
    kernels, reference = pair
    rng = draw(seed)
    count, head_size = rng.randint(1, 40), rng.choice([8, 20, 64, 100, 128])
    x = rows(kernels, count, rng.randint(1, 12), head_size)
    expected, table = x.clone(), torch.randn(50, head_size, device=kernels.device)
    positions = ints(kernels, [rng.randrange(50) for _ in range(count)])
    kernels.rope(x, positions, table)
    reference.rope(expected, positions, table)
    assert_close(x, expected)


def attend(kernels, lengths, queries, keys, values, tables):
    """`lengths` has each sequence's query and context length. Slots that it does not write hold NaN."""
    cache = kernels.new_cache(max(map(max, tables)) + 1, *keys.shape[1:])
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    slots = [
        table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
        for table, (_, context) in zip(tables, lengths, strict=True)
        for position in range(context)
    ]
    kernels.write_kv(cache, keys, values, ints(kernels, slots))
    starts = [sum(query for query, _ in lengths[:end]) for end in range(len(lengths) + 1)]
    padded = [table + [10**9] * (max(map(len, tables)) - len(table)) for table in tables]
    contexts, longest = [context for _, context in lengths], max(query for query, _ in lengths)
    sequences = Sequences(ints(kernels, starts), ints(kernels, contexts), ints(kernels, padded), longest)
    return kernels.attention(queries, cache, sequences, queries.shape[-1] ** -0.5)


@seeds
def test_paged_attention_over_a_mixed_batch(pair, seed):
    kernels, reference = pair
    rng = draw(seed)
    kv_heads, group, head_size = rng.randint(1, 2), [1, 2, 3, 4, 7, 8][seed], [64, 128, 64, 8, 100, 80][seed]
    chunk, whole = rng.randint(2, 20), rng.randint(1, 35)
    lengths = [(1, rng.randint(60, 150)), (chunk, chunk + rng.randint(1, 50)), (whole, whole), (1, BLOCK_SIZE)]
    rng.shuffle(lengths)
    free = rng.sample(range(40), 40)
    tables = [[free.pop() for _ in range(0, context, BLOCK_SIZE)] for _, context in lengths]
    queries = rows(kernels, sum(query for query, _ in lengths), kv_heads * group, head_size, scale=2)
    keys, values = (rows(kernels, sum(context for _, context in lengths), kv_heads, head_size) for _ in "kv")
    actual, expected = (attend(each, lengths, queries, keys, values, tables) for each in pair)
    # Triton multiplies in the cache's type.
    assert_close(actual, expected, 1e-2 if kernels.name == "triton" and reference.dtype != torch.float32 else 2e-5)


@pytest.mark.parametrize("portable", [False, True])
def test_cpu_keeps_every_float16_exactly_and_rounds_as_torch_does(portable):
    kernels = CpuKernels(torch.float16, 1, portable)
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(-1, 64)
    unpacked = kernels.embed(ints(kernels, range(len(every))), kernels.pack(every))
    torch.testing.assert_close(unpacked, every.float(), atol=0, rtol=0, equal_nan=True)

    ordered = every[every.isfinite()].float().sort().values
    ties = (ordered[1:] + ordered[:-1]) / 2
    values = torch.cat([ties, ties * 1.0001, torch.tensor([65519.0, 65520, -1e9, torch.inf, torch.nan, 1e-10])])
    cache = kernels.new_cache(1, 1, len(values))
    kernels.write_kv(cache, values.view(1, 1, -1), values.view(1, 1, -1), ints(kernels, [0]))
    torch.testing.assert_close(cache.keys[0, 0, :, 0], values.half(), atol=0, rtol=0, equal_nan=True)


def test_cpu_result_does_not_depend_on_the_batch_or_the_threads():
    draw(0)
    one, many = CpuKernels(torch.bfloat16, 1), CpuKernels(torch.bfloat16, 5)
    weight, x = torch.randn(100, 700), rows(one, 133, 700)
    together, packed = many.linear(x, many.pack(weight)), one.pack(weight)
    for size in (1, 2, 5):
        assert torch.equal(torch.cat([one.linear(part, packed) for part in x.split(size)]), together)

    queries, keys, values, tables = rows(one, 40, 6, 64), rows(one, 40, 2, 64), rows(one, 40, 2, 64), [[2, 0, 1]]
    together = attend(many, [(40, 40)], queries, keys, values, tables)
    for end in range(1, 41):
        alone = attend(one, [(1, end)], queries[end - 1 : end], keys[:end], values[:end], tables)
        assert torch.equal(alone[0], together[end - 1])


def test_cpu_refuses_what_would_corrupt_memory():
    kernels = CpuKernels(torch.float16, 2)
    weight, cache, heads = kernels.pack(torch.ones(4, 8)), kernels.new_cache(2, 1, 8), torch.ones(1, 1, 8)

    def sequences(context, block):
        return Sequences(ints(kernels, [0, 1]), ints(kernels, [context]), ints(kernels, [[block]]), 1)

    for call in (
        lambda: kernels.embed(ints(kernels, [4]), weight),
        lambda: kernels.embed(ints(kernels, [-1]), weight),
        lambda: kernels.write_kv(cache, heads, heads, ints(kernels, [32])),
        lambda: kernels.rope(heads, ints(kernels, [3]), torch.ones(3, 8)),
        lambda: kernels.attention(heads, cache, sequences(1, 2), 1.0),
        lambda: kernels.attention(heads, cache, sequences(17, 0), 1.0),
    ):
        with pytest.raises(IndexError):
            call()
    for x in (torch.ones(2, 7), torch.ones(2, 8).half(), torch.ones(8, 2).T):
        with pytest.raises(ValueError, match="expected 2 contiguous float32 rows of 8"):
            kernels.linear(x, weight)


def test_falling_back_to_the_reference_is_a_warning_and_only_for_auto(monkeypatch, caplog):
    assert select_kernels("auto", CPU, torch.float16, 1).name == "cpu"
    monkeypatch.setitem(sys.modules, "hotseat_kernels.cpu.backend", None)
    assert select_kernels("auto", CPU, torch.float16, 1).name == "reference"
    assert [(r.levelno, "Falling back" in r.message) for r in caplog.records] == [(logging.WARNING, True)]
    with pytest.raises(ValueError, match="the cpu back end cannot be loaded"):
        select_kernels("cpu", CPU, torch.float16, 1)
