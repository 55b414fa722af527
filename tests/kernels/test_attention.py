"""Sinks, chunked windows, wide heads, shared caches and latent attention on every back end, against the reference."""

import pytest
import torch

from hotseat_kernels import BLOCK_SIZE, reference
from hotseat_kernels.interface import Attention, HeadNorms, Rotation, Sequences
from tests.support.kernels import (
    assert_close,
    attend,
    context_slots,
    draw,
    ints,
    matmul_tolerance,
    random_tables,
    random_weight,
    rows,
    sequences_of,
    unwritten,
)

# Each sequence's query and context length. A lone sequence's context is split among a GPU's programs.
STEPS = ([(1, 90), (19, 85), (21, 21), (1, 1), (2, 49), (0, 0)], [(1, 170)])


def test_the_reference_takes_a_long_prompt_a_few_queries_at_a_time(monkeypatch):
    kernels, count = reference.ReferenceKernels(torch.device("cpu"), torch.float32), 2 * BLOCK_SIZE
    cache, queries = kernels.new_cache(2, 2, 8), torch.randn(count, 4, 8)
    cache.keys.normal_(), cache.values.normal_()
    sequences = Sequences(*(ints(kernels, each) for each in ([0, count], [count], [0], [1, 0])), max_query_len=count)
    kind = Attention(scale=0.3, window=9, sinks=torch.randn(4))
    whole = kernels.attention(queries, cache, sequences, kind)
    monkeypatch.setattr(reference, "_MAX_SCORES", 4 * count * 5)
    assert_close(kernels.attention(queries, cache, sequences, kind), whole)


def tolerance(kernels):
    """A cache of 16 bits rounds keys that differ in their last bits either way, and Triton multiplies in its type."""
    return 2e-5 if kernels.dtype == torch.float32 else 1e-2


def random_rotation(kernels, rng, count, size, interleaved):
    table = torch.randn(50, size, device=kernels.device) / 2
    return Rotation(ints(kernels, rng.choices(range(50), k=count)), table, interleaved)


@pytest.mark.parametrize(
    ("group", "head_size", "kind"),
    [
        (8, 64, {"sinks": True}),
        (3, 20, {"sinks": True, "window": 21}),
        (5, 32, {"window": 24, "chunked": True}),
        (1, 64, {"window": 80, "chunked": True}),
        (2, 512, {}),
        (1, 32, {"causal": False, "window": 9}),
        (2, 32, {"causal": False, "position_bias": 12}),
        (3, 20, {"window": 40, "position_bias": 30, "cap": 5.0}),
    ],
    ids=str,
)
def test_attention(pair, group, head_size, kind):
    kernels, reference = pair
    rng = draw(group + head_size)
    if "sinks" in kind:
        kind = kind | {"sinks": torch.randn(2 * group, device=kernels.device) * 3 + 2}
        kind["sinks"][:2] = torch.tensor([200, -200])
    if reach := kind.get("position_bias"):
        kind = kind | {"position_bias": torch.randn(2 * group, 2 * reach + 1, device=kernels.device) * 2}
    attention = Attention(head_size**-0.5, **kind)
    for lengths in STEPS:
        tables = random_tables(rng, lengths)
        queries = rows(kernels, sum(query for query, _ in lengths) + 2, 2 * group, head_size, scale=2)
        keys, values = (rows(kernels, sum(context for _, context in lengths), 2, head_size) for _ in "kv")
        actual, expected = (attend(each, lengths, queries, keys, values, tables, attention) for each in pair)
        assert_close(actual, expected, tolerance(reference) if kernels.name == "triton" else 2e-5)


@pytest.mark.parametrize(
    ("head_size", "rotary_dim", "interleaved", "normed"),
    [(64, 64, True, False), (100, 36, True, True), (512, 128, False, True), (20, 0, False, True)],
)
def test_write_kv_with_normed_values_and_then_with_no_keys(pair, head_size, rotary_dim, interleaved, normed):
    kernels, _ = pair
    rng = draw(head_size)
    count, kind = rng.randint(2, BLOCK_SIZE), Attention(head_size**-0.5)
    heads = rows(kernels, count, 12, head_size, scale=2)
    rotation = random_rotation(kernels, rng, count, rotary_dim, interleaved) if rotary_dim else None
    query_norm, key_norm = torch.randn(2, head_size, device=kernels.device)
    norms = [HeadNorms(query_norm, key_norm, 0.1, values=True), HeadNorms(key_norm, None, 0.1)]
    first_norms, later_norms = norms if normed else (None, None)
    slots, sequences = (
        context_slots(kernels, [(count, count)], [[1]]),
        sequences_of(kernels, [(count,) * 2], [[1]], kind),
    )
    found = []
    for each in pair:
        cache = unwritten(each.new_cache(2, 2, head_size))
        queries, later, keys, values = heads.clone().split([4, 4, 2, 2], 1)
        each.write_kv(cache, queries, keys, values, slots, rotation, first_norms)
        each.write_kv(cache, later, None, None, slots, rotation, later_norms)
        found.append((queries, later, each.attention(later, cache, sequences, kind)))
    for actual, expected, allowed in zip(*found, (2e-5, 2e-5, tolerance(kernels)), strict=True):
        assert_close(actual, expected, allowed)


@pytest.mark.parametrize(
    ("heads", "latent_size", "rotary_dim", "interleaved"),
    [(3, 512, 64, True), (40, 24, 10, False), (128, 32, 16, True)],
)
def test_latent_attention(pair, heads, latent_size, rotary_dim, interleaved):
    kernels, _ = pair
    rng = draw(heads)
    head_size, norm = latent_size + rotary_dim, torch.randn(latent_size, device=kernels.device)
    kind = Attention(head_size**-0.5)
    for lengths in STEPS if heads < 20 else ([(1, 40), (3, 20), (0, 0)], STEPS[1]):
        tables, stored = random_tables(rng, lengths), sum(context for _, context in lengths)
        count = sum(query for query, _ in lengths)
        # The last row is padding.
        slots = torch.cat([context_slots(kernels, lengths, tables), ints(kernels, [-1])])
        both = rows(kernels, stored + 1, heads + 1, head_size, scale=2)
        rotation, found = random_rotation(kernels, rng, stored + 1, rotary_dim, interleaved), []
        for each in pair:
            cache = unwritten(each.new_latent_cache(sum(map(len, tables)) + 3, latent_size, head_size))
            own = both.clone()
            each.write_latent(cache, own[:, :-1], own[:, -1], slots, rotation, norm, 0.1)
            out = each.attention(own[: count + 1, :-1], cache, sequences_of(kernels, lengths, tables, kind), kind)
            assert out.is_contiguous()
            found.append((own[:-1, :-1], out[:count]))
        assert_close(found[0][0], found[1][0])
        assert_close(found[0][1], found[1][1], tolerance(kernels))


@pytest.mark.parametrize(("heads", "outputs", "inputs", "rest"), [(3, 512, 128, 64), (2, 100, 300, 0), (5, 7, 12, 3)])
def test_linear_by_head(pair, heads, outputs, inputs, rest):
    kernels, _ = pair
    draw(outputs)
    weights = [random_weight("float", outputs, inputs) for _ in range(heads)]
    for count in (0, 1, 70):
        x = rows(kernels, count, heads, inputs + rest + 8)[..., : inputs + rest]
        actual, expected = (each.linear_by_head(x, each.pack_experts([*map(each.pack, weights)])) for each in pair)
        assert actual.is_contiguous()
        assert_close(actual, expected, matmul_tolerance(kernels))
