"""Runs loadgen's workloads on Hotseat and on a peer in turn, and prints their rates, their ratio and the ceiling.

    make bench LLAMA_SERVER=path/to/llama-server
    make bench BASELINE=path/to/another/checkout/.venv/bin/python

The second compares this code with another version of Hotseat. The machine must be otherwise idle.
"""

import argparse
import asyncio
import random
import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from benchmarks import loadgen, models, servers
from benchmarks.ceiling import Ceiling

WEIGHTS = {"none": "16-bit", "int8": "int8"}
GGUF_FORMATS = {"none": "F16", "int8": "Q8_0"}
_ACCEPTED_TOKENS = "vllm:spec_decode_num_accepted_tokens_total"


@dataclass(frozen=True)
class Peer:
    name: str
    formats: dict[str, str]
    """The peer's name for the weights that stand against each of our quantizations."""
    start: Callable[[str], AbstractContextManager[servers.Running]]


@dataclass(frozen=True, kw_only=True)
class Result:
    quantization: str
    workload: str
    rounds: list[tuple[float, float]]
    """Our rate and the peer's."""
    ceiling: float
    accepted: float
    """The share of our tokens that were accepted draft tokens. The ceiling does not allow for those."""

    @property
    def ours(self) -> float:
        return statistics.median(ours for ours, _ in self.rounds)

    @property
    def theirs(self) -> float:
        return statistics.median(theirs for _, theirs in self.rounds)

    @property
    def ratios(self) -> list[float]:
        """A machine's speed drifts, so each rate is compared with the one that was measured next to it."""
        return [ours / theirs for ours, theirs in self.rounds]

    def row(self, peer: Peer) -> str:
        cells = [
            f"{WEIGHTS[self.quantization]} / {peer.formats[self.quantization]}",
            self.workload,
            f"{self.ours:.1f}",
            f"{self.theirs:.1f}",
            f"{statistics.median(self.ratios):.2f} ({min(self.ratios):.2f} to {max(self.ratios):.2f})",
            f"{self.ours / self.ceiling:.0%}",
            f"{self.accepted:.0%}",
        ]
        return f"| {' | '.join(cells)} |"


async def take_turns(ours: str, theirs: str, workload: loadgen.Workload, rounds: int) -> list[tuple[float, float]]:
    """For each round, the rates of the servers at these two URLs."""
    kind, rates = "prompt" if workload.output_tokens == 1 else "output", []
    for number in range(rounds):
        # The same prompts for both servers, and new ones each time, so that none is already cached.
        seed, rate = random.getrandbits(64), {}
        for url in (theirs, ours) if number % 2 else (ours, theirs):
            result = await loadgen.run(url, servers.NAME, workload, random.Random(seed))
            rate[url] = result[f"{kind}_tokens_per_s"]
        rates.append((rate[ours], rate[theirs]))
    return rates


def draw(results: list[Result], peer: Peer, title: str, path: Path) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    kinds = list(dict.fromkeys(result.quantization for result in results))
    figure = Figure(figsize=(4.5 * len(kinds), 3), layout="constrained")
    figure.suptitle(title)
    for axes, kind in zip(figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0], kinds, strict=True):
        shown = [result for result in results if result.quantization == kind]
        places = range(len(shown))
        name = f"Hotseat {WEIGHTS[kind]}"
        ours = axes.bar([at - 0.2 for at in places], [each.ours for each in shown], 0.4, label=name, color="#d9480f")
        name = f"{peer.name} {peer.formats[kind]}"
        axes.bar([at + 0.2 for at in places], [each.theirs for each in shown], 0.4, label=name, color="#868e96")
        axes.bar_label(ours, [f"{statistics.median(each.ratios):.1f}x" for each in shown])
        axes.set_xticks(places, [each.workload for each in shown])
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.axes[0].set_ylabel("tokens/s")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "hotseat"}):
        figure.savefig(path, metadata={"Date": None})


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    peers = parser.add_mutually_exclusive_group(required=True)
    peers.add_argument("llama_server", type=Path, nargs="?", help="a native build, with llama-quantize beside it")
    peers.add_argument("--baseline", type=Path, help="a Python that has another version of Hotseat installed")
    parser.add_argument("--model", choices=models.SOURCES, default="135M")
    parser.add_argument("--quantization", choices=WEIGHTS, nargs="+", default=list(WEIGHTS))
    parser.add_argument("--workloads", choices=loadgen.WORKLOADS, nargs="+", default=list(loadgen.WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3, help="for each start")
    # Where a process's memory happens to lie changes its speed by a percent or two, for as long as it runs.
    parser.add_argument("--starts", type=int, default=1, help="how often to start both servers afresh")
    parser.add_argument("--no-speculation", "--no-guesses", action="store_true", help="run with no draft tokens")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    options = parser.parse_args()
    if not (program := options.llama_server or options.baseline).is_file():
        parser.error(f"{program} is no file.")
    return options


def main() -> None:
    options = parse_arguments()
    folder = models.checkpoint(options.model)
    flags = ["--speculative-tokens", "0"] if options.no_speculation else []
    ceiling, results = Ceiling.measure(), []

    def start_llama(kind: str) -> AbstractContextManager[servers.Running]:
        file = models.gguf(options.model, GGUF_FORMATS[kind], options.llama_server)
        return servers.llama(options.llama_server, file, ceiling.threads)

    def start_baseline(kind: str) -> AbstractContextManager[servers.Running]:
        return servers.hotseat(folder, "--quantization", kind, *flags, python=options.baseline)

    peer = (
        Peer("Baseline", WEIGHTS, start_baseline) if options.baseline else Peer("llama.cpp", GGUF_FORMATS, start_llama)
    )
    columns = ["Weights", "Workload", "Hotseat", peer.name, "Ratio", "Of the ceiling", "Accepted drafts"]
    print(f"{ceiling}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    for kind in options.quantization:
        rounds: dict[str, list[tuple[float, float]]] = {name: [] for name in options.workloads}
        accepted = dict.fromkeys(options.workloads, 0.0)
        for _ in range(options.starts):
            with peer.start(kind) as theirs, servers.hotseat(folder, "--quantization", kind, *flags) as ours:
                asyncio.run(take_turns(ours.url, theirs.url, loadgen.WARM_UP, 1))
                for name in options.workloads:
                    workload, before = loadgen.WORKLOADS[name], ours.count(_ACCEPTED_TOKENS)
                    rounds[name] += asyncio.run(take_turns(ours.url, theirs.url, workload, options.rounds))
                    accepted[name] += ours.count(_ACCEPTED_TOKENS) - before
        for name in options.workloads:
            workload = loadgen.WORKLOADS[name]
            result = Result(
                quantization=kind,
                workload=name,
                rounds=rounds[name],
                ceiling=ceiling.rate(folder, workload, kind == "int8"),
                accepted=accepted[name] / (len(rounds[name]) * workload.requests * workload.output_tokens),
            )
            results.append(result)
            print(result.row(peer), flush=True)
    if options.chart:
        title = f"{models.SOURCES[options.model].rpartition('/')[2]} on {ceiling.threads} cores"
        draw(results, peer, title, options.chart)


if __name__ == "__main__":
    main()
