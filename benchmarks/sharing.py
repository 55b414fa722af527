"""Times two loaded models that share a CPU's threads, against each alone: `python -m benchmarks.sharing`.

A ratio of 1 means that working at once takes as long as working one after the other. The machine must be otherwise
idle.
"""

import argparse
import asyncio
import contextlib
import random
import statistics
import time
from collections.abc import Iterator

from benchmarks import loadgen, servers
from benchmarks.loadgen import Workload

SOURCES = {"small": "HuggingFaceTB/SmolLM2-135M-Instruct", "large": "HuggingFaceTB/SmolLM2-360M-Instruct"}
WORKLOADS = {
    "16 streams each": Workload(requests=16, concurrency=16, shared_tokens=0, own_tokens=32, output_tokens=48),
    "1 stream each": Workload(requests=1, concurrency=1, shared_tokens=0, own_tokens=32, output_tokens=96),
}
LIGHT = Workload(requests=3, concurrency=1, shared_tokens=0, own_tokens=32, output_tokens=16)
BUSY = Workload(requests=16, concurrency=16, shared_tokens=0, own_tokens=32, output_tokens=512)

Target = tuple[str, str]
"""A server's URL, and a model's name there."""


@contextlib.contextmanager
def serve(is_separate: bool) -> Iterator[list[Target]]:
    with contextlib.ExitStack() as stack:
        if is_separate:
            yield [(stack.enter_context(servers.hotseat(source)).url, servers.NAME) for source in SOURCES.values()]
        else:
            models = [{"name": name, "source": source, "pinned": True} for name, source in SOURCES.items()]
            running = stack.enter_context(servers.hotseat_with({"models": models}))
            yield [(running.url, name) for name in SOURCES]


async def seconds_for(workload: Workload, *targets: Target) -> float:
    """Until all these models have answered. The prompts are new, so none is cached."""
    began = time.perf_counter()
    await asyncio.gather(*(loadgen.run(*target, workload, random.Random()) for target in targets))
    return time.perf_counter() - began


async def compare(name: str, targets: list[Target], rounds: int) -> None:
    # A machine's speed drifts, so each time is compared with those that were measured next to it.
    groups = [*([target] for target in targets), targets]
    times = [[await seconds_for(WORKLOADS[name], *group) for group in groups] for _ in range(rounds)]
    ratios = [together / sum(alone) for *alone, together in times]
    medians = " | ".join(f"{statistics.median(column):.2f}" for column in zip(*times, strict=True))
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"| {name} | {medians} | {statistics.median(ratios):.2f} ({spread}) |", flush=True)


async def light_beside_busy(light: Target, busy: Target) -> None:
    alone = await loadgen.run(*light, LIGHT, random.Random())
    load = asyncio.create_task(seconds_for(BUSY, busy))
    # The first of these runs overlaps the busy model's prefill, and the second its decoding.
    beside = [await loadgen.run(*light, LIGHT, random.Random()) for _ in range(2)]
    if not load.cancel():
        raise SystemExit(f"The busy model finished too soon, in {load.result():.1f} s.")
    print("\n| The small model | First token, s | Request, s |\n|---|---|---|")
    for name, result in zip(("Alone", "As a load begins", "During that load"), (alone, *beside), strict=True):
        print(f"| {name} | {result['median_ttft_s']:.3f} | {result['seconds'] / LIGHT.requests:.3f} |")


async def measure(targets: list[Target], rounds: int) -> None:
    await seconds_for(loadgen.WARM_UP, *targets)
    print("| Load | Small alone, s | Large alone, s | Together, s | Together / sum |\n|---|---|---|---|---|")
    for name in WORKLOADS:
        await compare(name, targets, rounds)
    await light_beside_busy(*targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--separate", action="store_true", help="Give each model a server of its own.")
    arguments = parser.parse_args()
    with serve(arguments.separate) as targets:
        asyncio.run(measure(targets, arguments.rounds))


if __name__ == "__main__":
    main()
