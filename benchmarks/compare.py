#!/usr/bin/env python3
"""Run loadgen's workloads on Hotseat and a peer in turn, and print the medians and their ratio.

    compare.py HOTSEAT_URL PEER_URL MODEL [--rounds N]

Both servers must be running, and the machine otherwise idle.
"""

import argparse
import asyncio
import random
import statistics

import loadgen


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("urls", nargs=2, metavar="URL")
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for url in args.urls:
        await loadgen.run(url, args.model, loadgen.WARM_UP, random.Random())
    print("| Workload | Unit | Hotseat | Peer | Ratio |\n|---|---|---|---|---|")
    for name, workload in loadgen.WORKLOADS.items():
        kind = "prompt" if workload.output_tokens == 1 else "output"
        rates: dict[str, list[float]] = {url: [] for url in args.urls}
        for _ in range(args.rounds):
            # The same prompts for both servers, and new ones each time, so that none is already cached.
            seed = random.getrandbits(64)
            for url in args.urls:
                result = await loadgen.run(url, args.model, workload, random.Random(seed))
                rates[url].append(result[f"{kind}_tokens_per_s"])
        ours, theirs = (statistics.median(rates[url]) for url in args.urls)
        print(f"| {name} | {kind} tokens/s | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
