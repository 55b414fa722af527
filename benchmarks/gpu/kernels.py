"""What the device can do at best, and our attention beside torch's."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from hotseat_kernels import BLOCK_SIZE
from hotseat_kernels.interface import Attention, Kernels, Sequences

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """The median time of a call. On a GPU it is the device time of a CUDA graph, with the L2 cache flushed first."""
    work()
    if device.type == "cuda":
        from triton.testing import do_bench

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return do_bench(graph.replay, warmup=10, rep=50, return_mode="median") / 1000
    times = []
    for _ in range(3):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def ceilings(kernels: Kernels, tiny: bool) -> tuple[float, float]:
    """Bytes a second, by the better of a copy and a sum, and operations a second in a large matmul."""
    device, side = kernels.device, 512 if tiny else 8192
    source = torch.randn(16 * side * side, device=device)
    target = torch.empty_like(source)
    bandwidth = source.nbytes / min(seconds(lambda: target.copy_(source), device) / 2, seconds(source.sum, device))
    first, second = torch.randn(2, side, side, device=device, dtype=kernels.activation_dtype)
    return bandwidth, 2 * side**3 / seconds(lambda: first @ second.T, device)


def attention_times(kernels: Kernels, count: int, query_len: int, context: int) -> tuple[float, float]:
    """The seconds of our paged attention over blocks in random order, and of torch's over contiguous keys."""
    device, each = kernels.device, context // BLOCK_SIZE
    queries, keys, values = (
        torch.randn(count, length, heads, HEAD_SIZE, device=device, dtype=kernels.activation_dtype)
        for length, heads in ((query_len, HEADS), (context, KV_HEADS), (context, KV_HEADS))
    )
    blocks, numbers = torch.randperm(count * each, device=device).int(), torch.arange(count + 1, device=device).int()
    slots = (blocks[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device=device)).flatten().int()
    cache = kernels.new_cache(count * each, KV_HEADS, HEAD_SIZE)
    kernels.write_kv(cache, keys.flatten(0, 1), keys.flatten(0, 1), values.flatten(0, 1), slots)
    sequences = Sequences(numbers * query_len, numbers[1:] * 0 + context, numbers[:-1] * each, blocks, query_len)
    dense = [tensor.transpose(1, 2).contiguous() for tensor in (queries, keys, values)]

    def ours() -> torch.Tensor:
        return kernels.attention(queries.flatten(0, 1), cache, sequences, Attention(HEAD_SIZE**-0.5))

    def torchs() -> torch.Tensor:
        return F.scaled_dot_product_attention(*dense, is_causal=query_len > 1, enable_gqa=True)

    torch.testing.assert_close(ours(), torchs().transpose(1, 2).flatten(0, 1), atol=0.03, rtol=0.03)
    return seconds(ours, device), seconds(torchs, device)
