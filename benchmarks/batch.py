"""The peak memory of `hotseat batch` by the length of its input, and its speed beside the HTTP server.

    python -m benchmarks.batch [memory] [throughput]

Memory is measured on a tiny random model, so that the batch's own share shows and 100,000 lines take minutes.
"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil

from benchmarks import servers
from tests.support.models import SMOL, real, write_tiny

_ROUTE = "/v1/completions"
# This many requests are what a batch job keeps in flight by default.
_CONCURRENCY = 512


def bodies(count: int, vocabulary: range, prompt_tokens: int, output_tokens: int) -> Iterator[dict[str, object]]:
    """Random prompts and forced lengths, so that each side does the same work and finds nothing cached."""
    rng = random.Random(0)
    for _ in range(count):
        prompt = rng.choices(vocabulary, k=prompt_tokens)
        yield {"prompt": prompt, "max_tokens": output_tokens, "ignore_eos": True, "temperature": 0}


def write_input(path: Path, requests: Iterator[dict[str, object]], as_array: bool = False) -> None:
    with path.open("w") as file:
        for number, body in enumerate(requests):
            line = json.dumps({"custom_id": f"request-{number}", "method": "POST", "url": _ROUTE, "body": body})
            file.write(f"{',' if number else '['}{line}" if as_array else f"{line}\n")
        file.write("]" if as_array else "")


def command(folder: Path, model: Path, *flags: str) -> list[str | Path]:
    places = ["-i", folder / "in", "-o", folder / "out"]
    return [sys.executable, "-m", "hotseat_server", "batch", *places, "--model", model, *flags]


def peak_memory(arguments: list[str | Path]) -> tuple[float, float]:
    """The resident MiB of the batch's own process, and of its largest worker."""
    own = worker = 0
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(arguments, stderr=log) as batch:
        process = psutil.Process(batch.pid)
        while batch.poll() is None:
            with suppress(psutil.Error):
                own = max(own, process.memory_info().rss)
                worker = max([worker, *(each.memory_info().rss for each in process.children(recursive=True))])
            time.sleep(0.1)
        if batch.returncode:
            log.seek(0)
            sys.exit(f"The batch ended with {batch.returncode}:\n{log.read()[-2000:]}")
    return own / 2**20, worker / 2**20


def memory(folder: Path, sizes: list[int]) -> None:
    model, output = write_tiny(folder / "tiny"), folder / "out"
    # A small KV cache fills up at either input size. A large one would add to the resident size as it is first used.
    arguments = command(folder, model, "--resume", "--kv-cache-memory-bytes", "16Mi")
    for size in sizes:
        output.unlink(missing_ok=True)
        write_input(folder / "in", bodies(size, range(256), 32, 2))
        own, worker = peak_memory(arguments)
        print(f"{size} lines: batch {own:.1f} MiB, largest worker {worker:.1f} MiB", flush=True)
        lines = output.read_bytes().splitlines(keepends=True)
        assert len(lines) == size
        output.write_bytes(b"".join(lines[: -min(size, 2000)]))
        write_input(folder / "in", bodies(size, range(256), 32, 2), as_array=True)
        print(f"{size} in one array, resumed near the end: batch {peak_memory(arguments)[0]:.1f} MiB", flush=True)


def time_batch(folder: Path, model: Path) -> float:
    """The seconds from when the model is loaded until the batch prints its summary."""
    began = ended = 0.0
    with subprocess.Popen(command(folder, model, "--overwrite"), stderr=subprocess.PIPE, text=True) as batch:
        for line in batch.stderr or ():
            began = time.perf_counter() if " INFO Serving " in line else began
            ended = time.perf_counter()
    if batch.returncode:
        sys.exit(f"The batch ended with {batch.returncode}: {line}")
    return ended - began


async def time_http(url: str, requests: list[dict[str, object]]) -> float:
    connector, timeout = aiohttp.TCPConnector(limit=_CONCURRENCY), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout, raise_for_status=True) as session:

        async def post(body: dict[str, object]) -> None:
            async with session.post(_ROUTE, json=body) as response:
                await response.read()

        began = time.perf_counter()
        await asyncio.gather(*map(post, requests))
        return time.perf_counter() - began


def throughput(folder: Path, model: Path, requests: list[dict[str, object]], rounds: int) -> None:
    """Each round has a new server, as it has a new batch, and they take turns to go first."""

    def time_server(_: Path, model: Path) -> float:
        with servers.hotseat(model, "--disable-log-requests") as server:
            return asyncio.run(time_http(server.url, requests))

    write_input(folder / "in", iter(requests))
    ratios = []
    for number in range(rounds):
        order = (time_server, time_batch) if number % 2 else (time_batch, time_server)
        rates = {measure: len(requests) / measure(folder, model) for measure in order}
        ratios.append(rates[time_batch] / rates[time_server])
        print(
            f"  batch {rates[time_batch]:.1f} requests/s, HTTP {rates[time_server]:.1f}: {ratios[-1]:.2f}x", flush=True
        )
    print(f"  Median {statistics.median(ratios):.2f}x, from {min(ratios):.2f} to {max(ratios):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["memory", "throughput"])
    parser.add_argument("--lines", type=int, nargs="+", default=[10_000, 100_000], help="the sizes for memory")
    parser.add_argument("--requests", type=int, default=600, help="for throughput; the tiny model gets 10 times that")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, count = Path(name), arguments.requests
        if "memory" in arguments.parts:
            memory(folder, arguments.lines)
        if "throughput" in arguments.parts:
            print(f"{SMOL}, {count} requests of 16 + 16 tokens:")
            throughput(folder, real(SMOL), list(bodies(count, range(1000, 30000), 16, 16)), arguments.rounds)
            print(f"A tiny model, where the time goes to handling requests, {10 * count} of 32 + 2 tokens:")
            requests = list(bodies(10 * count, range(256), 32, 2))
            throughput(folder, write_tiny(folder / "tiny"), requests, arguments.rounds)


if __name__ == "__main__":
    main()
