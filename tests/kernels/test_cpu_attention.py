"""The cpu back end's attention gives the same bits however a sequence is cut into steps."""

import pytest
import torch

from hotseat_kernels import BLOCK_SIZE
from hotseat_kernels.cpu.backend import CpuKernels
from hotseat_kernels.interface import Attention, Rotation, Sequences
from tests.support.cpu_kernels import (
    REFERENCE,
    assert_close,
    assert_replays,
    assert_same_bits_in_any_batch,
    ints,
    paths,
    rows,
)

TABLE = ints([2, 0, 4, 1, 3])
SLOTS = (TABLE[:, None] * BLOCK_SIZE + ints(range(BLOCK_SIZE))).flatten()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@paths
@pytest.mark.parametrize("group", [1, 3])
@pytest.mark.parametrize(
    "kind",
    [
        *[{}, {"window": 1}, {"window": 16}, {"window": 21, "cap": 2.0}, {"cap": 50.0}],
        *[{"window": 21, "chunked": True}, {"window": 21, "sinks": True}],
    ],
    ids=str,
)
def test_attention_is_the_same_in_any_chunks_and_reads_nothing_before_its_window(kind, group, portable):
    kind = Attention(0.2, **kind | {"sinks": torch.randn(2 * group) if "sinks" in kind else None})
    queries, keys, values = torch.randn(70, 2 * group + 4, 24).split([2 * group, 2, 2], 1)

    def compute(kernels):
        cache = kernels.new_cache(len(TABLE), 2, 24)

        def attend(some):
            behind = some.start % kind.window if kind.chunked else (kind.window or 99) - 1
            seen = slice(max(some.start - behind, 0), some.stop)
            blocks = TABLE.clone()
            if kernels is not REFERENCE:
                cache.keys.fill_(torch.nan)
                cache.values.fill_(torch.nan)
                blocks[: seen.start // BLOCK_SIZE] = 10**9
            kernels.write_kv(cache, queries[seen], keys[seen], values[seen], SLOTS[seen])
            count = some.stop - some.start
            sequences = Sequences(ints([0, count]), ints([some.stop]), ints([0]), blocks, count)
            return kernels.attention(queries[some], cache, sequences, kind)

        return attend

    actual = assert_same_bits_in_any_batch(compute, len(queries), portable)
    assert_close(actual, compute(REFERENCE)(slice(0, len(queries))), 2e-5)


@paths
def test_latent_attention_is_the_same_in_any_chunks_and_in_a_replay(portable):
    heads, latent_size, rotary_dim = 5, 36, 6
    queries, keys = torch.randn(70, heads, 10 + rotary_dim), rows(70, latent_size + rotary_dim)
    weights, angles, norm = torch.randn(heads, latent_size, 10), torch.randn(70, rotary_dim), torch.randn(latent_size)
    positions = ints(range(70))

    def compute(kernels):
        cache = kernels.new_latent_cache(len(TABLE), latent_size, latent_size + rotary_dim)
        cache.keys.fill_(torch.nan)
        absorbed, alive = kernels.pack_experts([*map(kernels.pack, weights)]), []

        def attend(some):
            count, rotation = some.stop - some.start, Rotation(positions[some], angles, interleaved=True)
            alive.append(Sequences(ints([0, count]), ints([some.stop]), ints([0]), TABLE, count))
            own, copied_keys = kernels.linear_by_head(queries[some], absorbed), kernels.combine(keys[some], 1)
            kernels.write_latent(cache, own, copied_keys, SLOTS[some], rotation, norm, 1e-5)
            return kernels.attention(own, cache, alive[-1], Attention(0.05))

        return attend

    assert_same_bits_in_any_batch(compute, len(queries), portable)
    kernels = CpuKernels(torch.bfloat16, 2, portable)
    attend = compute(kernels)
    assert_replays(kernels, lambda: attend(slice(0, 70)), [queries, keys])


def test_a_latent_cache_is_stored_once():
    cache = CpuKernels(torch.bfloat16, 1).new_latent_cache(3, 512, 576)
    assert cache.keys.untyped_storage().nbytes() == 3 * BLOCK_SIZE * 576 * 2
    assert cache.values.untyped_storage().data_ptr() == cache.keys.data_ptr()


def test_a_latent_write_that_would_corrupt_memory_is_refused():
    kernels = CpuKernels(torch.bfloat16, 1)
    cache, head = kernels.new_latent_cache(2, 8, 12), torch.ones(1, 1, 12)

    def write(slot=0, position=0, rotary_dim=4, norm_size=8):
        rotation = Rotation(ints([position]), torch.ones(3, rotary_dim))
        kernels.write_latent(cache, head, head[0], ints([slot]), rotation, torch.ones(norm_size), 1e-5)

    write()
    for wrong in ({"slot": 32}, {"slot": -2}, {"position": 3}):
        with pytest.raises(IndexError):
            write(**wrong)
    for wrong, reason in (({"rotary_dim": 6}, "cannot rotate 6"), ({"norm_size": 7}, "8 contiguous")):
        with pytest.raises(ValueError, match=reason):
            write(**wrong)
