"""Offsets past 2^31 elements, which a cache of 4 GiB has. With no GPU, memory that is never touched costs nothing."""

import pytest
import torch

from hotseat_kernels import BLOCK_SIZE
from hotseat_kernels.interface import Attention, HeadNorms, Matrix, Rotation, Sequences
from tests.support.kernels import assert_close, draw, ints, random_weight, rows, triton_pair

pytestmark = pytest.mark.slow

FAR = 2**31


@pytest.fixture(scope="module")
def pair():
    return triton_pair(torch.float16)


def spread(x):
    """The same three rows, of which the last is past 2^31, though the stride is not."""
    stride = FAR // 2 + 1024
    return x.new_empty(2 * stride + x[0].numel()).as_strided(x.shape, (stride, *x.stride()[1:])).copy_(x)


def test_the_last_blocks_of_a_large_cache(pair):
    kernels, _ = pair
    draw(0)
    heads, norm = rows(kernels, 20, 4, 64), torch.ones(64, device=kernels.device)
    found = []
    for each, first in zip(pair, (FAR // (BLOCK_SIZE * 64) + 1, 0), strict=True):
        cache, (queries, keys, values) = each.new_cache(first + 2, 1, 64), heads.clone().split([2, 1, 1], 1)
        slots = ints(kernels, range(first * BLOCK_SIZE, first * BLOCK_SIZE + 20))
        each.write_kv(cache, queries, keys, values, slots, None, HeadNorms(norm, norm, 1e-5))
        places = ([0, 19, 20], [19, 20], [0, 0], [first, first + 1])
        found.append(
            each.attention(queries, cache, Sequences(*(ints(kernels, one) for one in places), 19), Attention(0.1))
        )
    assert_close(*found, 1e-2)


def test_rows_that_lie_far_apart(pair):
    kernels, _ = pair
    draw(0)
    x, factor, three = rows(kernels, 3, 96), torch.ones(96, device=kernels.device), ints(kernels, [0, 1, 2])
    weight, update = random_weight("int4", 96, 96, 32), [random_weight("float", *shape) for shape in ((4, 96), (96, 4))]
    table, settings = (
        torch.randn(3, 32, device=kernels.device),
        torch.tensor([[0.0, 0, 1, 0, 0]] * 3, device=kernels.device),
    )

    def results(each, x):
        yield each.activate(x, "silu", True)
        yield each.add_norm(x, None, factor, None, 1e-5, False)
        yield each.linear(x, each.pack(weight))
        yield each.sample(x, settings).float()
        out = spread(x)
        each.add_low_rank(out, x, each.pack_adapters([[each.pack_low_rank(0, *update)]]), each.route(three * 0, 1))
        yield out.contiguous()
        cache, (queries, keys, values) = each.new_cache(1, 1, 32), x.unflatten(1, (3, 32)).split(1, 1)
        each.write_kv(cache, queries, keys, values, three, Rotation(three, table))
        yield each.attention(
            queries, cache, Sequences(ints(kernels, [0, 3]), three[2:] + 1, three[:1], three, 3), Attention(0.1)
        )

    for actual, expected in zip(results(pair[0], spread(x)), results(pair[1], x), strict=True):
        assert_close(actual, expected, 1e-2)


def test_the_last_of_many_large_experts(pair):
    from hotseat_kernels.triton.groups import find_groups
    from hotseat_kernels.triton.matmul import MAX_SPLIT_TILES, matmul

    kernels, _ = pair
    draw(0)
    count, x = FAR // (256 * 4096) + 2, rows(kernels, 1, 4096)
    stacked = x.new_empty(count, 256, 4096)
    stacked[-1] = random_weight("float", 256, 4096)
    groups = find_groups(ints(kernels, [0]), 1)
    groups = groups._replace(members=groups.members.repeat(count, 1), sizes=ints(kernels, [0] * (count - 1) + [1]))
    found = matmul(x, Matrix(stacked, 256, 4096), None, x.dtype, ints(kernels, [0] * MAX_SPLIT_TILES), groups)
    assert_close(found, (x.float() @ stacked[-1].float().T).half())
