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

from hotseat_kernels.interface import Attention, HeadNorms, Mixture, Rotation, Sequences
from hotseat_kernels.quantized import Quantized
from hotseat_kernels.triton.backend import TritonKernels

HEADS, KV_HEADS, HIDDEN, INTERMEDIATE = 32, 8, 4096, 14336
TENSOR_CORE_PRODUCT = re.compile(r"\b(?:mma\.sync|wgmma\.mma_async)\S*\.(b?f16|tf32)\.")


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def indices(*shape):
    return empty(*shape, dtype=torch.int32)


def projections(kernels, tokens, head_size):
    fused = empty(tokens, HEADS + 2 * KV_HEADS, head_size, dtype=kernels.dtype)
    return fused.split([HEADS, KV_HEADS, KV_HEADS], 1)


def weight(kind, outputs, inputs):
    if kind == "float":
        return empty(outputs, inputs, dtype=torch.float32)
    group = 64 if kind == "int8" else 128
    dtype = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}.get(kind, torch.uint8)
    zeros = empty(outputs, inputs // group, dtype=dtype) if dtype == torch.uint8 else None
    scales = empty(outputs, inputs // group, dtype=torch.float16)
    return Quantized(
        empty(outputs, inputs, dtype=dtype), scales, group, zeros, indices(inputs) if kind == "ordered" else None
    )


def attention(kernels, count, head_size, **kind):
    # Enough sequences to fill a GPU with decodes, and few enough that their contexts are split.
    for sequences, query_len in ((64 + count, 1), (count, 500)):
        queries, _, _ = projections(kernels, sequences * query_len, head_size)
        places = Sequences(
            indices(sequences + 1), indices(sequences), indices(sequences), indices(count + 31), query_len
        )
        kernels.attention(queries, kernels.new_cache(64, KV_HEADS, head_size), places, Attention(0.1, **kind))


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


def sample(kernels, count):
    kernels.sample(empty(count, 128_256, dtype=torch.float32), empty(count, 5, dtype=torch.float32))


def linear(kernels, count, kind):
    packed = kernels.pack(weight(kind, HIDDEN, INTERMEDIATE))
    for rows in (count, 64 + count, 512 + count):
        kernels.linear(empty(rows, INTERMEDIATE, dtype=kernels.dtype), packed)


def experts(kernels, count, kind):
    up, down = (
        kernels.pack_experts([kernels.pack(weight(kind, *shape))] * 8) for shape in ((2 * 768, 2048), (2048, 768))
    )
    for rows in (count, 128 + count, 4096 + count):
        x, scores = (empty(rows, width, dtype=kernels.dtype) for width in (2048, 8))
        kernels.mix_experts(x, scores, Mixture(up, down, "silu", 2, True))


def lora(kernels, count):
    # Other adapters and ranks must find the same binaries.
    update = kernels.pack_low_rank(0, weight("float", 8 * count, HIDDEN), weight("float", HIDDEN, 8 * count))
    adapters = kernels.pack_adapters([[update]] * count)
    for rows in (count, 4096 + count):
        x = empty(rows, HIDDEN, dtype=kernels.dtype)
        kernels.add_low_rank(x, x, adapters, kernels.route(indices(rows), count))


def case(work, dtype="bfloat16", **arguments):
    return functools.partial(work, **arguments), getattr(torch, dtype)


CASES = {
    "elementwise": case(elementwise),
    "sample": case(sample),
    "attention-64": case(attention, head_size=64, causal=False),
    "attention-128": case(attention, head_size=128),
    "attention-256": case(attention, head_size=256, window=4096, cap=50.0),
    "attention-float32": case(attention, "float32", head_size=64),
    **{f"linear-{kind}": case(linear, kind=kind) for kind in ("int8", "fp8", "int4")},
    "linear-int4-float16": case(linear, "float16", kind="int4"),
    **{f"experts-{kind}": case(experts, kind=kind) for kind in ("float", "fp8", "ordered")},
    "lora": case(lora),
}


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
    json.dump({name: compile_case(*CASES[name]) for name in sys.argv[3:] or CASES}, sys.stdout)
