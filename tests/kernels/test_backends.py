"""Every back end against the reference, on seeded random shapes. With no GPU, Triton's kernels are interpreted."""

import pytest
import torch

from hotseat_kernels import BLOCK_SIZE
from hotseat_kernels.interface import Attention, HeadNorms, Mixture, Rotation, Sequences
from hotseat_kernels.sampling import NO_TOKEN
from tests.support.kernels import (
    CPU,
    TRITON_DEVICE,
    assert_close,
    attend,
    draw,
    ints,
    matmul_tolerance,
    random_weight,
    rows,
    triton_pair,
)

seeds = pytest.mark.parametrize("seed", range(6))


@seeds
def test_linear_and_embed(pair, seed):
    kernels, reference = pair
    rng = draw(seed)
    outputs, inputs = rng.randint(1, 200), rng.choice([1, 7, 64, 301, 3000])
    weight = random_weight("float", outputs, inputs)
    packed, plain, tolerance = kernels.pack(weight), reference.pack(weight), matmul_tolerance(kernels)
    for count in [0, *range(1, 8), 16, rng.randint(17, 150)]:
        x, bias = rows(kernels, count, inputs), rows(kernels, 1, outputs)[0] if count % 2 else None
        assert_close(kernels.linear(x, packed, bias), reference.linear(x, plain, bias), tolerance)
    assert_close(kernels.logits(x, packed), x.float() @ plain.data.float().T, tolerance + torch.finfo(x.dtype).eps)
    ids = ints(kernels, [rng.randrange(outputs) for _ in range(40)])
    assert tolerance > 2e-5 or torch.equal(kernels.embed(ids, packed), reference.embed(ids, plain))
    assert_close(kernels.embed(ids, packed, 3.3), reference.embed(ids, plain, 3.3), tolerance)


@pytest.mark.parametrize(
    ("kind", "inputs", "group"),
    [
        ("int8", 301, 64),
        ("fp8", 700, 128),
        ("fp8", 77, None),
        ("int4", 1152, 128),
        ("int4", 200, 96),
        ("ordered", 128, 64),
    ],
)
def test_quantized_linear(pair, kind, inputs, group):
    kernels, reference = pair
    rng = draw(inputs)
    outputs = rng.randint(65, 140)
    weight = random_weight(kind, outputs, inputs, group)
    packed, plain = kernels.pack(weight), reference.pack(weight)
    for count in (0, 1, rng.randint(17, 64), 131):
        x, bias = rows(kernels, count, inputs), rows(kernels, 1, outputs)[0] if count % 2 else None
        assert_close(kernels.linear(x, packed, bias), reference.linear(x, plain, bias), 3e-4)


def test_int8_embedding(pair):
    kernels, reference = pair
    weight, ids = random_weight("float", 50, 150), ints(kernels, draw(0).choices(range(50), k=40))
    assert_close(kernels.embed(ids, kernels.pack_int8(weight), 2), reference.embed(ids, reference.pack_int8(weight), 2))


@pytest.mark.parametrize(
    ("kind", "experts", "top_k", "tokens"),
    [
        ("float", 5, 2, 1),
        ("float", 3, 2, 40),
        ("float", 2, 2, 70),
        ("float", 33, 3, 2),
        ("fp8", 4, 1, 9),
        ("ordered", 3, 2, 5),
    ],
)
def test_mixture_of_experts(pair, kind, experts, top_k, tokens):
    kernels, _ = pair
    draw(tokens)
    weights = [[random_weight(kind, *shape, 32) for _ in range(experts)] for shape in ((64, 96), (96, 32))]
    # Rounded, so that some tie.
    x, scores = rows(kernels, tokens + 1, 96), rows(kernels, tokens + 1, experts).mul_(2).round_()
    x[-1] = scores[-1] = torch.nan

    def mix(each):
        up, down = (each.pack_experts([*map(each.pack, half)]) for half in weights)
        return each.mix_experts(x, scores, Mixture(up, down, "silu", top_k, tokens % 2 == 0))

    actual, expected = map(mix, pair)
    assert_close(actual[:-1], expected[:-1], max(matmul_tolerance(kernels), 3e-4))


@pytest.mark.parametrize("count", [1, 23, 530])
def test_low_rank_updates_of_several_adapters(pair, count):
    kernels, _ = pair
    rng = draw(count)
    inputs = rng.choice([72, 300])
    # Each update's first output, its outputs and its rank.
    adapters = [[(0, 150, 16)], [], [(0, 37, 5), (40, 20, 40), (110, 40, 1)], [(64, 16, 8)]]
    updates = [
        [
            (start, random_weight("float", rank, inputs), random_weight("float", width, rank))
            for start, width, rank in own
        ]
        for own in adapters
    ]
    x, choices = rows(kernels, count, inputs), ints(kernels, [2, *rng.choices(range(-1, 4), k=count - 1)])
    base = rows(kernels, count, 150).contiguous()
    actual, expected = base.clone(), base.clone()
    for each, out in zip(pair, (actual, expected), strict=True):
        table = each.pack_adapters([[each.pack_low_rank(*update) for update in own] for own in updates])
        each.add_low_rank(out, x, table, each.route(choices, 4))
    assert_close(actual, expected)
    assert torch.equal(actual[choices < 0], base[choices < 0])
    assert not torch.equal(actual[0], base[0])


@seeds
@pytest.mark.parametrize("centre", [False, True])
def test_add_norm(pair, seed, centre):
    kernels, reference = pair
    rng = draw(seed)
    count, width = rng.randint(1, 20), rng.choice([3, 8, 100, 576, 1031])
    residual = rows(kernels, count, width).add_(2)
    expected_residual = residual.clone()
    x = rows(kernels, count, width) if seed % 3 else None
    weight, bias = rows(kernels, 1, width)[0].float(), rows(kernels, 1, width)[0].float() if seed % 2 else None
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
def test_head_norms_and_rope_reach_the_queries_and_the_cache(pair, seed):
    kernels, _ = pair
    rng = draw(seed)
    count, head_size, rotary_dim = rng.randint(2, 16), [8, 20, 64, 100, 128, 64][seed], [8, 12, 64, 100, 96, 0][seed]
    heads = rows(kernels, count, 10, head_size)
    table = torch.randn(50, rotary_dim, device=kernels.device) / 2
    rotation = Rotation(ints(kernels, rng.choices(range(50), k=count)), table) if rotary_dim else None
    norms = HeadNorms(*torch.randn(2, head_size, device=kernels.device), 0.1) if seed % 3 else None
    # The last row is padding.
    slots = ints(kernels, [*range(BLOCK_SIZE, BLOCK_SIZE + count - 1), -1])
    sequences = Sequences(*(ints(kernels, each) for each in ([0, count - 1], [count - 1], [0], [1])), count)
    found = []
    for each in pair:
        cache, (queries, keys, values) = each.new_cache(2, 2, head_size), heads.clone().split([6, 2, 2], 1)
        each.write_kv(cache, queries, keys, values, slots, rotation, norms)
        found.append((queries[:-1], each.attention(queries, cache, sequences, Attention(0.1))[:-1]))
    assert_close(found[0][0], found[1][0])
    assert_close(found[0][1], found[1][1], 2e-5 if kernels.dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize(
    ("group", "head_size", "kind"),
    [
        *[(1, 64, {}), (4, 128, {}), (7, 100, {}), (20, 8, {})],
        *[
            (3, 64, {"window": 21}),
            (2, 256, {"window": 70, "cap": 3.0}),
            (8, 80, {"cap": 50.0}),
            (1, 32, {"causal": False}),
        ],
    ],
    ids=str,
)
def test_paged_attention_over_a_mixed_and_padded_batch(pair, group, head_size, kind):
    kernels, reference = pair
    rng = draw(group + head_size)
    kv_heads, chunk, prompt = rng.randint(1, 2), rng.randint(2, 20), rng.randint(17, 35)
    mixed = [
        (1, rng.randint(60, 150)),
        (chunk, chunk + rng.randint(64, 130)),
        (prompt, prompt),
        (1, BLOCK_SIZE),
        (2, 65),
    ]
    rng.shuffle(mixed)
    # A lone sequence's context is split among programs.
    for lengths in ([*mixed, (0, 0)], [(1, rng.randint(130, 300))]):
        free = rng.sample(range(40), 40)
        tables = [[free.pop() for _ in range(0, context, BLOCK_SIZE)] for _, context in lengths]
        queries = rows(kernels, sum(query for query, _ in lengths) + 2, kv_heads * group, head_size, scale=2)
        keys, values = (rows(kernels, sum(context for _, context in lengths), kv_heads, head_size) for _ in "kv")
        attention = Attention(head_size**-0.5, **kind)
        actual, expected = (attend(each, lengths, queries, keys, values, tables, attention) for each in pair)
        # Triton multiplies in the cache's type.
        assert_close(actual, expected, 1e-2 if kernels.name == "triton" and reference.dtype != torch.float32 else 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("vocab_size", [3, 259, 5000, *[128_256] * (TRITON_DEVICE != CPU)])
def test_triton_samples_the_references_tokens(vocab_size):
    kernels, reference = triton_pair(torch.float32)
    rng, count = draw(vocab_size), 14 if TRITON_DEVICE == CPU else 300
    logits = torch.randn(count, vocab_size) * 3
    logits[::3] = logits[::3].round()  # ties
    logits[1::4, ::2] = -torch.inf
    logits[-1, 1], logits[-2], logits[-3, 2] = torch.nan, -torch.inf, torch.inf
    choices = ([0, 1e-5, 0.7, 1, 1, 5], [0, 0, 1, 7, 200, 10**9], [1, 1, 0, 0.3, 0.9], [0, 0, 0.05, 1])
    settings = torch.tensor([[*map(rng.choice, choices), rng.random()] for _ in range(count)])
    settings[0, 4], settings[1, 4] = 0, 1 - 2**-24
    logits, settings = logits.to(kernels.device), settings.to(kernels.device)
    tokens = kernels.sample(logits, settings)
    assert tokens[-3:].tolist() == [NO_TOKEN] * 3
    # Sums in float32 may put a draw on the other side of a boundary that is this near.
    low, high = (
        reference.sample(logits, torch.cat([settings[:, :4], (settings[:, 4:] + nudge).clamp(0, 1 - 2**-24)], 1))
        for nudge in (-1e-4, 1e-4)
    )
    assert ((low <= tokens) & (tokens <= high)).all()
    assert (tokens == reference.sample(logits, settings)).float().mean() > 0.9


@pytest.mark.skipif(TRITON_DEVICE != CPU, reason="needs Triton's interpreter")
def test_interpreter_refuses_bfloat16():
    kernels, _ = triton_pair(torch.bfloat16)
    with pytest.raises(ValueError, match="bfloat16"):
        kernels.add_norm(rows(kernels, 1, 8), None, torch.ones(8), None, 1e-5, centre=False)
