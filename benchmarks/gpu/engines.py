"""Whole requests on our engine and on `transformers`, in wall-clock time."""

import asyncio
import random
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from hotseat_engine import LLM, SamplingParams
from hotseat_engine.process.launcher import Launcher
from hotseat_engine.process.messages import FetchOptions
from hotseat_engine.spec.prepared import Prepared, no_progress
from hotseat_spec.assignment import Revision
from hotseat_spec.manifest import parse_spec

ROUNDS = 3


def prompts(count: int, length: int) -> list[list[int]]:
    """Random prompts, so that the prefix cache has none of them."""
    return [random.choices(range(1000), k=length) for _ in range(count)]


def batch_seconds(llm: LLM, count: int, length: int, new_tokens: int, **sampling: Any) -> float:
    params = SamplingParams(**{"temperature": 0} | sampling, max_tokens=new_tokens, ignore_eos=True)
    times = []
    for _ in range(ROUNDS):
        asked, began = prompts(count, length), time.perf_counter()
        completions = llm.generate(asked, params)
        times.append(time.perf_counter() - began)
        assert all(len(each.tokens) == new_tokens and not each.cached_tokens for each in completions)
    return statistics.median(times)


def token_seconds(llm: LLM, length: int, new_tokens: int, **sampling: Any) -> float:
    """The mean time between the tokens of one stream."""
    params = SamplingParams(**{"temperature": 0} | sampling, max_tokens=new_tokens, ignore_eos=True)
    gaps = []
    for _ in range(ROUNDS):
        times = [time.perf_counter() for _ in llm.stream(prompts(1, length)[0], params)]
        gaps.append((times[-1] - times[0]) / (new_tokens - 1))
    return statistics.median(gaps)


def transformers_seconds(
    folder: Path, device: torch.device, counts: list[int], length: int, new_tokens: int
) -> list[float]:
    """Its `generate`, on prompts of one length, which need no padding. The second run of each counts."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map=device)

    def run(count: int) -> float:
        tokens, began = torch.tensor(prompts(count, length), device=device), time.perf_counter()
        out = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=new_tokens,
            do_sample=False,
            eos_token_id=None,
        )
        assert out.cpu().shape == (count, length + new_tokens)
        return time.perf_counter() - began

    return [[run(count), run(count)][1] for count in counts]


async def prepare(launcher: Launcher, folder: Path) -> Prepared:
    revision = Revision.of(parse_spec({"model": {"source": str(folder)}}))
    return await launcher.prepare(revision, FetchOptions(), no_progress)


def switch_seconds(folder: Path) -> float:
    """How long requests are held when one model replaces another: from ending the old engine to the new one's first
    token. The files are in the page cache and the kernels are compiled."""

    async def switch(launcher: Launcher) -> float:
        prepared = await prepare(launcher, folder)
        old = await launcher.load(prepared, no_progress)
        began = time.perf_counter()
        await old.stop("It is being replaced.")
        new = await launcher.load(prepared, no_progress)
        async for _, delta in new.generate([([1, 2, 3], SamplingParams(max_tokens=1))]):
            assert delta.sample is not None
        held = time.perf_counter() - began
        await new.stop("It is done.")
        return held

    launcher = Launcher()
    try:
        return asyncio.run(switch(launcher))
    finally:
        launcher.close()
