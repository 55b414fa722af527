"""Measures Hotseat alone on SmolLM2-135M: `python -m benchmarks.behaviour [speculation growth stall perplexity]`."""

import argparse
import asyncio
import itertools
import json
import math
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import httpx

from benchmarks import loadgen, models, servers
from hotseat_engine.loading.model_config import read_config
from hotseat_kernels import BLOCK_SIZE, INT8_GROUP

Figures = Iterator[dict[str, object]]

PASSAGE = (
    "The harbour master keeps three lists. The first names every boat that has left since dawn, with the hour and the "
    "number of people aboard. The second names those that have come home. The third, which he rewrites each evening, "
    "is the difference between the two, and he does not go to bed until it is empty. In forty years he has lost two "
    "nights of sleep to storms, and eleven to fishermen who came back by the north channel and forgot to tell him."
)
COPYING = [f"Copy this text exactly, word for word:\n\n{PASSAGE}"]
FREE = ["Write a story about a dragon.", "Explain why the sky is blue.", "Give me advice for a first job interview."]


def post(server: servers.Running, route: str, **fields: object) -> dict:
    return httpx.post(server.url + route, json=fields, timeout=600, trust_env=False).raise_for_status().json()


def speculation(model: Path) -> Figures:
    """The speedup from speculative decoding. Each pair runs back to back, since a machine's speed drifts."""

    def timed(server: servers.Running, prompt: str, temperature: float, seed: int) -> tuple[float, object]:
        began, chat = time.perf_counter(), [{"role": "user", "content": prompt}]
        asked = {"max_tokens": 90, "ignore_eos": True, "temperature": temperature, "seed": seed}
        choices = post(server, "/v1/chat/completions", messages=chat, **asked)["choices"]
        return time.perf_counter() - began, choices

    with servers.hotseat(model) as on, servers.hotseat(model, "--speculative-tokens", "0") as off:
        for name, prompts, temperature in (("copying", COPYING, 0), ("free", FREE, 0), ("free", FREE, 0.8)):
            ratios, same = [], True
            for seed, prompt in enumerate(prompts * 7):
                pair = {each: timed(each, prompt, temperature, seed) for each in ((on, off), (off, on))[seed % 2]}
                ratios.append(pair[off][0] / pair[on][0])
                same &= pair[on][1] == pair[off][1]
            quartiles = [round(ratio, 3) for ratio in statistics.quantiles(ratios)]
            yield {"task": name, "temperature": temperature, "quartiles": quartiles, "same_output": same}


def growth(model: Path) -> Figures:
    """Throughput and memory at more and more streams, and then the CPU time of an idle server."""
    for kind, bytes_each in (("none", 2), ("int8", 1 + 2 / INT8_GROUP)):
        yield from ({"quantization": kind} | figures for figures in _growth(model, kind, bytes_each))


def _growth(model: Path, quantization: str, bytes_each: float) -> Figures:
    config, blocks = read_config(model), 0
    block_bytes = sum(layer.mixer.state(tensor_size=1).block_bytes(item_bytes=2) for layer in config.layers)
    with servers.hotseat(model, "--quantization", quantization) as server:
        # The first round is a warm-up.
        for streams in (16, 16, 64, 160):
            load = loadgen.Workload(streams, streams, 0, 16, 48)
            rate = asyncio.run(loadgen.run(server.url, servers.NAME, load, random.Random()))["output_tokens_per_s"]
            # Full blocks stay in use, as the prefix cache.
            blocks += streams * ((load.own_tokens + load.output_tokens - 1) // BLOCK_SIZE)
            total = sum(process.memory_full_info().pss for process in server.processes())
            rest = total - int(bytes_each * config.num_parameters()) - blocks * block_bytes
            yield {"streams": streams, "tokens_per_s": rate, "pss_mb": total // 10**6, "overhead_mb": rest // 10**6}

        def busy_seconds() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in server.processes())

        before = busy_seconds()
        time.sleep(10)
        yield {"idle_percent_of_a_core": round(100 * (busy_seconds() - before) / 10, 2)}


def stall(model: Path) -> Figures:
    """The longest wait of a running stream while a prompt of four chunks is read."""
    with servers.hotseat(model) as server, ThreadPoolExecutor() as threads:
        body = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True, "logprobs": 0}
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=600, trust_env=False) as stream:
            lines, prompt = stream.iter_lines(), [random.randrange(1000, 30000) for _ in range(2040)]
            next(lines)
            times, long = (
                [time.perf_counter()],
                threads.submit(post, server, "/v1/completions", prompt=prompt, max_tokens=1),
            )
            while not long.done():
                next(lines)
                times.append(time.perf_counter())
        gaps = sorted(after - before for before, after in itertools.pairwise(times))
        yield {"prompt_seconds": round(times[-1] - times[0], 2), "longest_waits": [round(gap, 2) for gap in gaps[-4:]]}


def perplexity(model: Path) -> Figures:
    """On the first 2,000 characters of Python's longer help topics and of the Apache licence."""
    licence = (Path(__file__).parents[1] / "LICENSE").read_text()
    texts = [" ".join(text.split())[:2000] for text in (licence, *topics.values()) if len(text) > 6000][:16]
    for kind in ("none", "int8"):
        with servers.hotseat(model, "--quantization", kind) as server:
            choices = post(server, "/v1/completions", prompt=texts, echo=True, logprobs=0, max_tokens=0)["choices"]
        logprobs = [logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"][1:]]
        yield {
            "quantization": kind,
            "tokens": len(logprobs),
            "perplexity": round(math.exp(-statistics.mean(logprobs)), 3),
        }


def main() -> None:
    measures = {each.__name__: each for each in (speculation, growth, stall, perplexity)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(measures))
    for name in parser.parse_args().names:
        for figures in measures[name](models.checkpoint("135M")):
            print(name, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
