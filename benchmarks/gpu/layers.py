"""The kernels that a Llama does not use, at the sizes of Qwen3.5-27B, Nemotron Nano, DeepSeek-V3 and gpt-oss-20b."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.gpu.kernels import seconds
from hotseat_kernels import BLOCK_SIZE
from hotseat_kernels.interface import Attention, Kernels, Mixture, Recurrence, Rotation, Sequences, StateSlots
from hotseat_kernels.quantized import Quantized


def report(kernels: Kernels, bandwidth: float, tiny: bool) -> Iterator[str]:
    """A line for each measure. A decode step is bound by the bytes that it must move, so it is set against those."""
    batch, length, experts, width = (2, 32, 4, 64) if tiny else (64, 2048, 32, 2880)

    def decoding(name: str, took: float, moved: float) -> str:
        return f"{name}: {took * 1e6:,.0f} us, {moved / took / bandwidth:.0%} of the bandwidth"

    for name, key_heads, heads, value_size in (("Gated delta rule", 16, 48, 128), ("Mamba-2", 8, 64, 64)):
        timed = functools.partial(_recurrence_seconds, kernels, key_heads, heads, value_size, name != "Mamba-2")
        yield f"{name}, a prompt of {length}: {timed(1, length) * 1e6:,.0f} us"
        yield decoding(f"{name}, {batch} decodes", timed(batch, 1), 2 * 4 * batch * heads * 128 * value_size)
    took = _latent_seconds(kernels, batch, length)
    yield decoding(f"Latent attention, {batch} decodes on {length} keys", took, 2 * batch * length * 576)
    for name, group in (("MXFP4", 32), ("NVFP4", 16)):
        took = _experts_seconds(kernels, experts, width, group)
        yield decoding(f"{name} experts, 1 decode", took, 4 * 3 * width**2 * (1 / 2 + 1 / group))


def _random(kernels: Kernels, *shape: int) -> Tensor:
    return torch.randn(shape, device=kernels.device, dtype=kernels.activation_dtype)


def _numbers(kernels: Kernels, count: int) -> Tensor:
    return torch.arange(count, device=kernels.device, dtype=torch.int32)


def _recurrence_seconds(
    kernels: Kernels, key_heads: int, heads: int, value_size: int, delta: bool, count: int, length: int
) -> float:
    tokens, numbers = count * length, _numbers(kernels, count + 1)
    states = kernels.new_states(count, 16, 4, heads, 128, value_size)
    states.matrices.zero_()
    targets = numbers.new_full((tokens,), -1)
    targets[length - 1 :: length] = numbers[:-1]
    slots = StateSlots(numbers * length, numbers[:-1], targets, length)
    (queries, keys), (steps, betas) = _random(kernels, 2, tokens, key_heads, 128), _random(kernels, 2, tokens, heads)
    values, ones = _random(kernels, tokens, heads, value_size), torch.ones(heads, device=kernels.device)
    rule = Recurrence(rates=-ones / 10, step_bias=ones, skip=None if delta else ones)
    inputs = (queries, keys, values, steps, betas if delta else None)
    return seconds(lambda: kernels.recur(*inputs, rule, states, slots), kernels.device)


def _latent_seconds(kernels: Kernels, count: int, context: int) -> float:
    """With 16 heads, which is one rank's share of eight."""
    tokens, each, numbers = count * context, context // BLOCK_SIZE, _numbers(kernels, count + 1)
    cache, slots = kernels.new_latent_cache(count * each, 512, 576), _numbers(kernels, tokens)
    rotation = Rotation(slots * 0, torch.ones(1, 64, device=kernels.device))
    queries, keys, norm = _random(kernels, tokens, 1, 576), _random(kernels, tokens, 576), rotation.table.new_ones(512)
    kernels.write_latent(cache, queries, keys, slots, rotation, norm, 1e-6)
    sequences = Sequences(numbers, numbers[1:] * 0 + context, numbers[:-1] * each, _numbers(kernels, count * each), 1)
    queries = _random(kernels, count, 16, 576)
    return seconds(lambda: kernels.attention(queries, cache, sequences, Attention(576**-0.5)), kernels.device)


def _experts_seconds(kernels: Kernels, experts: int, width: int, group: int) -> float:
    """Of one row that chooses four experts."""

    def matrix(outputs: int) -> Quantized:
        values = torch.randint(16, (outputs, width), dtype=torch.uint8)
        scales = torch.full((outputs, width // group), 2.0**-7)
        if group == 32:
            return Quantized(values, scales.to(torch.float8_e8m0fnu), group, fp4=True)
        return Quantized(values, scales.to(torch.float8_e4m3fn), group, fp4=True, row_scales=torch.ones(outputs))

    up, down = (kernels.pack_experts([*map(kernels.pack, [matrix(size)] * experts)]) for size in (2 * width, width))
    mixture = Mixture(up, down, "clamped_swiglu", top_k=4, renormalize=True, limit=7.0)
    x, scores = _random(kernels, 1, width), _random(kernels, 1, experts)
    return seconds(lambda: kernels.mix_experts(x, scores, mixture), kernels.device)
