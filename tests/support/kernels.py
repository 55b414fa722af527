"""Seeded inputs for the tests of kernels."""

import math
import random
import sys

import pytest
import torch

from hotseat_kernels import BLOCK_SIZE
from hotseat_kernels.interface import Attention, Sequences
from hotseat_kernels.quantized import Quantized
from hotseat_kernels.reference import ReferenceKernels

CPU = torch.device("cpu")
TRITON_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def triton_pair(dtype):
    """The kernels themselves, with no fallback that could hide a wrong one."""
    if sys.platform != "linux":
        pytest.skip("Triton is for Linux only")
    from hotseat_kernels.triton.backend import TritonKernels

    pair = TritonKernels(TRITON_DEVICE, dtype), ReferenceKernels(TRITON_DEVICE, dtype)
    for kernels in pair:
        kernels.activation_dtype = dtype  # as on a GPU
    return pair


def draw(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def rows(kernels, count, *shape, scale=1.0):
    """Random rows that are a slice of wider ones."""
    width = torch.Size(shape).numel()
    wide = (torch.randn(count, width + 32) * scale).to(kernels.device, kernels.activation_dtype)
    return wide[:, 16 : 16 + width].unflatten(1, shape)


def ints(kernels, values):
    return torch.tensor(values, dtype=torch.int32, device=kernels.device)


def matmul_tolerance(kernels):
    """The cpu back end multiplies bfloat16 weights as 16-bit integers."""
    return 1e-3 if (kernels.name, kernels.dtype) == ("cpu", torch.bfloat16) else 2e-5


def assert_close(actual, expected, tolerance=2e-5):
    tolerance = max(tolerance, 8 * torch.finfo(expected.dtype).eps)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def random_weight(kind, outputs, inputs, group=None):
    """A matrix that keeps its inputs' size, as floats or quantized."""
    if kind == "float":
        return torch.randn(outputs, inputs) / inputs**0.5
    if kind in ("nvfp4", "mxfp4"):
        return _random_fp4(kind, outputs, inputs)
    group = group or inputs
    scales = (torch.rand(outputs, -(-inputs // group)) + 0.5) / inputs**0.5
    if kind == "int8":
        return Quantized(torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8), scales / 70, group)
    if kind == "int8-zeros":
        values, zeros = torch.randint(-128, 128, (outputs, inputs)), torch.randint(-128, 129, scales.shape)
        # The two largest differences.
        values[:2, 0], zeros[:2, 0] = torch.tensor([-128, 127]), torch.tensor([128, -128])
        return Quantized(values.to(torch.int8), (scales / 100).half(), group, zeros.short())
    if kind == "fp8":
        # Every number that there is, the subnormal ones too.
        bits = torch.randint(0, 127, (outputs, inputs)) + 128 * torch.randint(0, 2, (outputs, inputs))
        return Quantized(bits.byte().view(torch.float8_e4m3fn), scales / 100, group)
    values, zeros = torch.randint(0, 16, (outputs, inputs)).byte(), torch.randint(0, 17, scales.shape).byte()
    return Quantized(
        values, (scales / 7).half(), group, zeros, torch.randperm(inputs).int() if kind == "ordered" else None
    )


def _random_fp4(kind, outputs, inputs):
    group = 16 if kind == "nvfp4" else 32
    values, shape = torch.randint(0, 16, (outputs, inputs)).byte(), (outputs, -(-inputs // group))
    if kind == "mxfp4":
        exponents = torch.randint(-3, 1, shape) + 127 - round(math.log2(2 * inputs**0.5))
        return Quantized(values, exponents.byte().view(torch.float8_e8m0fnu), group, fp4=True)
    # Every scale that there is, zero and the subnormal ones too.
    scales = torch.randint(0, 127, shape).byte().view(torch.float8_e4m3fn)
    return Quantized(values, scales, group, fp4=True, row_scales=(torch.rand(outputs) + 0.5) / 300 / inputs**0.5)


def random_tables(rng, lengths):
    """A block table for each sequence, of blocks that lie anywhere in the cache."""
    counts = [-(-context // BLOCK_SIZE) for _, context in lengths]
    free = rng.sample(range(sum(counts) + 3), sum(counts))
    return [[free.pop() for _ in range(count)] for count in counts]


def unwritten(cache):
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    return cache


def context_slots(kernels, lengths, tables):
    """The slot of every token in each sequence's context."""
    slots = [
        table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
        for table, (_, context) in zip(tables, lengths, strict=True)
        for position in range(context)
    ]
    return ints(kernels, slots)


def sequences_of(kernels, lengths, tables, kind):
    """Blocks that do not exist stand behind each sequence's window, and after its context."""
    starts = [sum(query for query, _ in lengths[:end]) for end in range(len(lengths) + 1)]
    window, blocks = kind.window, []
    for table, (query, context) in zip(tables, lengths, strict=True):
        first = context - query
        first_key = 0 if not window else first - first % window if kind.chunked else max(first + 1 - window, 0)
        freed = first_key // BLOCK_SIZE
        blocks += [*[10**9] * freed, *table[freed:], 10**9]
    block_starts = [sum(len(table) + 1 for table in tables[:end]) for end in range(len(tables))]
    lists = (starts, [context for _, context in lengths], block_starts, blocks)
    return Sequences(*(ints(kernels, each) for each in lists), max(query for query, _ in lengths))


def attend(kernels, lengths, queries, keys, values, tables, kind=None):
    """`lengths` has each sequence's query and context length. Slots that it does not write hold NaN."""
    kind = kind or Attention(queries.shape[-1] ** -0.5)
    cache = unwritten(kernels.new_cache(max(block for table in tables for block in table) + 1, *keys.shape[1:]))
    kernels.write_kv(cache, keys, keys, values, context_slots(kernels, lengths, tables))
    out = kernels.attention(queries, cache, sequences_of(kernels, lengths, tables, kind), kind)
    return out[: sum(query for query, _ in lengths)]
