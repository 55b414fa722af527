"""Compiles what the Triton back end launches for cards that need not be present, and prints the results as JSON.

Usage: python compile_triton.py '[{"capability": 80, "dtype": "bfloat16", "step": "decode", "head_size": 64}]'

The back end runs on meta tensors and each launch stops once `triton.compile` returns. So tiles, warps, stages and
alignment hints are those of a real launch, and reading a tensor's value on the host is an error.
"""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from hotseat_kernels.interface import Sequences
from hotseat_kernels.triton.backend import TritonKernels

HEADS, KV_HEADS, HIDDEN, INTERMEDIATE = 32, 8, 4096, 14336


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def indices(*shape):
    return empty(*shape, dtype=torch.int32)


def projections(kernels, tokens, head_size):
    fused = empty(tokens, HEADS + 2 * KV_HEADS, head_size, dtype=kernels.dtype)
    return fused.split([HEADS, KV_HEADS, KV_HEADS], 1)


def attend(kernels, head_size, count, query_len):
    queries, _, _ = projections(kernels, count * query_len, head_size)
    sequences = Sequences(indices(count + 1), indices(count), indices(count, count + 31), query_len)
    kernels.attention(queries, kernels.new_cache(64, KV_HEADS, head_size), sequences, head_size**-0.5)


def decode(kernels, head_size, count):
    attend(kernels, head_size, count, query_len=1)


def prefill(kernels, head_size, count):
    attend(kernels, head_size, count, query_len=500)


def elementwise(kernels, head_size, count):
    queries, keys, values = projections(kernels, count, head_size)
    kernels.rope(queries, indices(count), empty(512, head_size, dtype=torch.float32))
    kernels.write_kv(kernels.new_cache(64, KV_HEADS, head_size), keys, values, indices(count))
    rows, weight = empty(count, HIDDEN, dtype=kernels.dtype), empty(HIDDEN, dtype=kernels.dtype)
    kernels.add_norm(rows, rows, weight, None, 1e-5, centre=False)
    kernels.add_norm(rows, None, weight, weight, 1e-5, centre=True)
    for activation, gated in [("silu", True), ("gelu", False), ("gelu_tanh", False)]:
        kernels.activate(empty(count, 2 * INTERMEDIATE, dtype=kernels.dtype), activation, gated)


def compile_step(capability, dtype, step, head_size):
    """The distinct binaries that a step needs, over batch sizes that Triton tells apart unless asked not to."""
    card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Triton keeps one target for each device number.
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(card)
    binaries = {}
    run = triton.JITFunction.run

    def compile_only(function, *args, warmup, **kwargs):
        binary = run(function, *args, warmup=True, **kwargs)
        binaries[binary.hash] = binary

    kernels = TritonKernels(torch.device("meta"), getattr(torch, dtype))
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        for count in (1, 3, 16):
            {"decode": decode, "prefill": prefill, "elementwise": elementwise}[step](kernels, head_size, count)
    return list(binaries.values())


def describe(binary):
    return {"name": binary.name, "shared_bytes": binary.metadata.shared, "ptx": binary.asm["ptx"]}


if __name__ == "__main__":
    json.dump([[describe(binary) for binary in compile_step(**case)] for case in json.loads(sys.argv[1])], sys.stdout)
