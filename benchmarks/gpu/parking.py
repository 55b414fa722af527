"""Parks and wakes an engine as the server does, and checks its output, its prefix cache and the memory freed."""

import asyncio
import statistics
import time
from contextlib import closing
from pathlib import Path

import psutil
import torch

from benchmarks.gpu.engines import ROUNDS, prepare, prompts
from hotseat_engine import SamplingParams
from hotseat_engine.api.errors import size_text
from hotseat_engine.api.request import Delta
from hotseat_engine.process.client import EngineClient
from hotseat_engine.process.launcher import Launcher
from hotseat_engine.spec.prepared import no_progress
from hotseat_kernels import BLOCK_SIZE

_PARAMS = SamplingParams(temperature=0, max_tokens=32, logprobs=5, ignore_eos=True)


def report(folder: Path, length: int) -> list[str]:
    with closing(Launcher()) as launcher:
        return asyncio.run(_measure(launcher, folder, prompts(1, length)[0]))


async def _measure(launcher: Launcher, folder: Path, prompt: list[int]) -> list[str]:
    engine = await launcher.load(await prepare(launcher, folder), no_progress)
    plan, parks, wakes, first_tokens, freed = engine.prepared.plan, [], [], [], []
    try:
        # A GPU's last bits depend on a step's shape, so the answer to compare with comes from a prefix hit too.
        await _answer(engine, prompt)
        _, expected = await _answer(engine, prompt)
        for _ in range(1 + ROUNDS):
            before, began = _used_bytes(plan.device), time.perf_counter()
            await engine.park()
            parks.append(time.perf_counter() - began)
            freed.append(before - _used_bytes(plan.device))
            copied, began = engine.parked_bytes, time.perf_counter()
            await engine.wake()
            wakes.append(time.perf_counter() - began)
            first_token_at, found = await _answer(engine, prompt)
            first_tokens.append(first_token_at - began)
            assert [each.sample for each in found] == [each.sample for each in expected], "Waking changed the output."
            assert found[-1].cached_tokens >= len(prompt) - BLOCK_SIZE, "Waking lost the prefix cache."
            # Meanwhile the engine records its graphs, or on a CPU moves its weights back to anonymous memory.
            await asyncio.sleep(3 if plan.device == "cuda" else 0.5)
    finally:
        await engine.stop("It is done.")
    # A CPU's cache takes memory only as it is used.
    least = plan.weight_bytes + (plan.cache_bytes if plan.device == "cuda" else 0)
    assert min(freed) > 0.9 * least, f"Parking freed {size_text(min(freed))}, and not {size_text(least)}."
    return [
        f"Park: frees {size_text(min(freed))} and keeps {size_text(copied)} on the host, in {parks[0]:.3f} s at first "
        f"and {statistics.median(parks[1:]):.3f} s later",
        f"Wake: {statistics.median(wakes):.3f} s, and {statistics.median(first_tokens):.3f} s to the first token "
        f"(target 1 s), with the same output and {found[-1].cached_tokens} cached tokens",
    ]


async def _answer(engine: EngineClient, prompt: list[int]) -> tuple[float, list[Delta]]:
    """When the first token came, and all of them."""
    timed = [(time.perf_counter(), delta) async for _, delta in engine.generate([(prompt, _PARAMS)])]
    assert all(delta.sample is not None for _, delta in timed)
    return timed[0][0], [delta for _, delta in timed]


def _used_bytes(device: str) -> int:
    """Of the whole GPU, or else the memory of this process's descendants that no file backs."""
    if device == "cuda":
        free, total = torch.cuda.mem_get_info()
        return total - free
    used = [each.memory_info() for each in psutil.Process().children(recursive=True)]
    return sum(each.rss - getattr(each, "shared", 0) for each in used)
