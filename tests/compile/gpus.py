"""Compiles what the Triton back end launches for a GPU that need not be present, and prints what came of it as JSON.

Usage: python -m tests.compile.gpus CAPABILITY SHARED_BYTES [CASE ...]

The back end runs on meta tensors and each launch stops once `triton.compile` returns. So tiles, warps, stages and
alignment hints are those of a real launch, and reading a tensor's value on the host is an error.
"""

import functools
import json
import re
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from hotseat_kernels.interface import Attention, HeadNorms, Mixture, Recurrence, Rotation, Sequences, StateSlots
from hotseat_kernels.quantized import Quantized
from hotseat_kernels.triton.backend import TritonKernels

HEADS, KV_HEADS, HIDDEN, INTERMEDIATE = 32, 8, 4096, 14336
TENSOR_CORE_PRODUCT = re.compile(r"\b(?:mma\.sync|wgmma\.mma_async)\S*\.(b?f16|tf32)\.")


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def indices(*shape):
    return empty(*shape, dtype=torch.int32)


def floats(*shape):
    return empty(*shape, dtype=torch.float32)


def projections(kernels, tokens, head_size, heads=HEADS, kv_heads=KV_HEADS):
    fused = empty(tokens, heads + 2 * kv_heads, head_size, dtype=kernels.dtype)
    return fused.split([heads, kv_heads, kv_heads], 1)


def weight(kind, outputs, inputs):
    if kind == "float":
        return empty(outputs, inputs, dtype=torch.float32)
    if kind in ("nvfp4", "mxfp4"):
        group, dtype = (16, torch.float8_e4m3fn) if kind == "nvfp4" else (32, torch.float8_e8m0fnu)
        values, scales = empty(outputs, inputs, dtype=torch.uint8), empty(outputs, inputs // group, dtype=dtype)
        return Quantized(values, scales, group, fp4=True, row_scales=floats(outputs) if kind == "nvfp4" else None)
    group = 64 if kind == "int8" else 128
    dtype = {"int8": torch.int8, "int8-zeros": torch.int8, "fp8": torch.float8_e4m3fn}.get(kind, torch.uint8)
    zeros = None
    if kind not in ("int8", "fp8"):
        zeros = empty(outputs, inputs // group, dtype=torch.int16 if kind == "int8-zeros" else torch.uint8)
    scales = empty(outputs, inputs // group, dtype=torch.float16)
    return Quantized(
        empty(outputs, inputs, dtype=dtype), scales, group, zeros, indices(inputs) if kind == "ordered" else None
    )


def steps(count):
    """Enough sequences to fill a GPU with decodes, and few enough that their contexts are split."""
    for sequences, query_len in ((256 + count, 1), (count, 500)):
        lists = (indices(sequences + 1), indices(sequences), indices(sequences), indices(count + 31))
        yield sequences * query_len, Sequences(*lists, query_len)


def attention(kernels, count, head_size, heads=HEADS, kv_heads=KV_HEADS, **kind):
    for tokens, sequences in steps(count):
        queries, _, _ = projections(kernels, tokens, head_size, heads, kv_heads)
        kernels.attention(queries, kernels.new_cache(64, kv_heads, head_size), sequences, Attention(0.1, **kind))


def latent(kernels, count, heads):
    cache = kernels.new_latent_cache(64, 512, 576)
    for tokens, sequences in steps(count):
        queries, keys = empty(tokens, heads, 576, dtype=kernels.dtype), empty(tokens, 576, dtype=kernels.dtype)
        rotation = Rotation(indices(tokens), floats(512, 64), interleaved=True)
        kernels.write_latent(cache, queries, keys, indices(tokens), rotation, floats(512), 1e-6)
        kernels.attention(queries, cache, sequences, Attention(0.1))


def recurrent(kernels, count, key_heads, heads, value_size, delta):
    sizes = [key_heads * 128, key_heads * 128, heads * value_size]
    states = kernels.new_states(8, sum(sizes), 4, heads, 128, value_size)
    rule = Recurrence(floats(heads), floats(heads), skip=None if delta else floats(heads))
    for tokens, sequences in steps(count):
        # A step's lists are slices of one array, so their alignment varies.
        starts, sources, targets = (
            indices(count + size)[count:] for size in (len(sequences.query_starts), len(sequences.context_lens), tokens)
        )
        slots = StateSlots(starts, sources, targets, sequences.max_query_len)
        x, inputs, betas = empty(tokens, sum(sizes) + 2 * heads, dtype=kernels.dtype).split(
            [sum(sizes), heads, heads], 1
        )
        x = kernels.convolve(x, floats(4, sum(sizes)), None if delta else floats(sum(sizes)), states, slots)
        parts = (
            part.unflatten(1, (-1, size)) for part, size in zip(x.split(sizes, 1), (128, 128, value_size), strict=True)
        )
        kernels.recur(*parts, inputs, betas if delta else None, rule, states, slots)


def elementwise(kernels, count):
    cache, norm = kernels.new_cache(64, KV_HEADS, 128), empty(128, dtype=torch.float32)
    for rotary_dim, norms in ((128, None), (96, HeadNorms(norm, norm, 1e-6))):
        rotation = Rotation(indices(count), empty(512, rotary_dim, dtype=torch.float32))
        kernels.write_kv(cache, *projections(kernels, count, 128), indices(count), rotation, norms)
    rows, factor = empty(count, HIDDEN, dtype=kernels.dtype), empty(HIDDEN, dtype=torch.float32)
    kernels.add_norm(rows, rows, factor, None, 1e-5, centre=False)
    kernels.add_norm(rows, None, factor, factor, 1e-5, centre=True)
    for activation, gated in [("silu", True), ("gelu", False), ("gelu_tanh", False)]:
        kernels.activate(empty(count, 2 * INTERMEDIATE, dtype=kernels.dtype), activation, gated)


def elementwise_options(kernels, count):
    cache, norm, rotation = kernels.new_cache(64, 4, 512), floats(512), Rotation(indices(count), floats(512, 128), True)
    queries, keys, values = projections(kernels, count, 512, kv_heads=4)
    kernels.write_kv(cache, queries, keys, values, indices(count), rotation, HeadNorms(norm, norm, 1e-6, values=True))
    kernels.write_kv(cache, queries, None, None, indices(count), rotation, HeadNorms(norm, None, 1e-6))
    rows = empty(count, 6144, dtype=kernels.dtype)
    kernels.gate(rows, rows, "sigmoid")
    kernels.gate(empty(count, 1, dtype=kernels.dtype), rows, "identity")
    kernels.combine(rows, count)
    kernels.combine(rows, 0.2, rows, count)
    for group in (128, 6144):
        kernels.group_norm(rows, floats(6144), group, 1e-5)


def sample(kernels, count):
    kernels.sample(empty(count, 128_256, dtype=torch.float32), empty(count, 5, dtype=torch.float32))


def linear(kernels, count, kind):
    packed = kernels.pack(weight(kind, HIDDEN, INTERMEDIATE))
    for rows in (count, 64 + count, 512 + count):
        kernels.linear(empty(rows, INTERMEDIATE, dtype=kernels.dtype), packed)


def experts(kernels, count, kind, experts=8, width=2048, inner=768, **options):
    options = {"activation": "silu", "top_k": 2, "renormalize": True} | options
    up, down = (
        kernels.pack_experts([kernels.pack(weight(kind, *shape))] * experts)
        for shape in (((1 + options.get("gated", True)) * inner, width), (width, inner))
    )
    # These give each expert a short, a medium and a tall tile of rows.
    for rows_each in (0, 32, 1024):
        rows = rows_each * experts // options["top_k"] + count
        x, scores = (empty(rows, size, dtype=kernels.dtype) for size in (width, experts))
        kernels.mix_experts(x, scores, Mixture(up, down, **options))


def lora(kernels, count):
    # Other adapters and ranks must find the same binaries.
    update = kernels.pack_low_rank(0, weight("float", 8 * count, HIDDEN), weight("float", HIDDEN, 8 * count))
    adapters = kernels.pack_adapters([[update]] * count)
    for rows in (count, 4096 + count):
        x = empty(rows, HIDDEN, dtype=kernels.dtype)
        kernels.add_low_rank(x, x, adapters, kernels.route(indices(rows), count))


def case(work, dtype="bfloat16", **arguments):
    return functools.partial(work, **arguments), getattr(torch, dtype)


GPT_OSS = {"experts": 128, "width": 2880, "inner": 2880, "top_k": 4, "activation": "clamped_swiglu", "limit": 7.0}
GPT_OSS |= {"up_bias": floats(128, 5760), "down_bias": floats(128, 2880)}
# No model has all these options. The sizes are those of Nemotron's experts, which are the most numerous.
ROUTING = {"experts": 512, "width": 1024, "inner": 2688, "top_k": 22, "activation": "relu2", "gated": False}
ROUTING |= {"sigmoid": True, "choice_bias": floats(512), "scales": floats(512), "groups": 8, "top_groups": 4}
ROUTING |= {"weights_inputs": True}
DELTA = {"key_heads": 16, "heads": 48, "value_size": 128, "delta": True}

CASES = {
    "elementwise": case(elementwise),
    "elementwise-options": case(elementwise_options),
    "sample": case(sample),
    "attention-64": case(attention, head_size=64, causal=False),
    "attention-both-ways": case(attention, head_size=64, causal=False, window=65),
    "attention-bias": case(attention, head_size=64, causal=False, position_bias=floats(HEADS, 257)),
    "attention-128": case(attention, head_size=128),
    "attention-256": case(attention, head_size=256, window=4096, cap=50.0),
    "attention-float32": case(attention, "float32", head_size=64),
    "attention-options": case(attention, head_size=64, heads=64, window=128, chunked=True, sinks=floats(64)),
    "attention-512": case(attention, head_size=512, kv_heads=4),
    "latent": case(latent, heads=128),
    "delta": case(recurrent, **DELTA),
    "mamba": case(recurrent, key_heads=8, heads=64, value_size=64, delta=False),
    **{f"linear-{kind}": case(linear, kind=kind) for kind in ("int8", "fp8", "int4", "nvfp4")},
    "linear-int4-float16": case(linear, "float16", kind="int4"),
    **{f"experts-{kind}": case(experts, kind=kind) for kind in ("float", "fp8", "ordered")},
    "lora": case(lora),
}
# Compiling is slow, so these are left out for a GPU unless they are named or it is the one below.
VARIANTS = {
    "delta-float32": case(recurrent, "float32", **DELTA),
    "experts-mxfp4": case(experts, kind="mxfp4", **GPT_OSS),
    "experts-int8-zeros": case(experts, kind="int8-zeros", **ROUTING),
}
# No GPU has less shared memory than this one.
VARIANTS_CAPABILITY = 89


def compile_case(work, dtype):
    """Each binary, and whether only a later batch size needed it. By default Triton specializes on 1 and on 16."""
    binaries, run = {}, triton.JITFunction.run

    def compile_only(function, *args, warmup, **kwargs):
        binary = run(function, *args, warmup=True, **kwargs)
        binaries.setdefault(binary.hash, describe(binary) | {"is_late": count > 1})

    kernels = TritonKernels(torch.device("meta"), dtype)
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        for count in (1, 3, 16):
            work(kernels, count)
    return list(binaries.values())


def describe(binary):
    products = sorted(set(TENSOR_CORE_PRODUCT.findall(binary.asm["ptx"])))
    return {"name": binary.name, "shared_bytes": binary.metadata.shared, "products": products}


def pretend(capability, shared_bytes):
    properties = {"multiprocessor_count": 132, "max_shared_mem": shared_bytes}
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    triton.runtime.driver.set_active(driver)


if __name__ == "__main__":
    pretend(int(sys.argv[1]), int(sys.argv[2]))
    cases = CASES | VARIANTS
    names = sys.argv[3:] or (cases if int(sys.argv[1]) == VARIANTS_CAPABILITY else CASES)
    json.dump({name: compile_case(*cases[name]) for name in names}, sys.stdout)
