"""Runs loadgen's workloads on Hotseat and on llama.cpp in turn: `make bench LLAMA_SERVER=path/to/llama-server`.

It prints the medians, their ratio and Hotseat's share of this machine's ceiling. The machine must be otherwise idle.
"""

import argparse
import asyncio
import random
import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks import loadgen, models, servers
from benchmarks.ceiling import Ceiling

PEER_FORMATS = {"none": "F16", "int8": "Q8_0"}
_RIGHT_GUESSES = "vllm:spec_decode_num_accepted_tokens_total"


@dataclass(frozen=True)
class Result:
    quantization: str
    workload: str
    ours: float
    theirs: float
    ceiling: float
    guessed: float
    """The share of our tokens that prompt lookup had right. The ceiling does not allow for those."""

    def row(self) -> str:
        weights = (
            f"{'16-bit' if self.quantization == 'none' else self.quantization} / {PEER_FORMATS[self.quantization]}"
        )
        figures = (
            f"{self.ours:.1f} | {self.theirs:.1f} | {self.ours / self.theirs:.2f} | {self.ours / self.ceiling:.0%}"
        )
        return f"| {weights} | {self.workload} | {figures} | {self.guessed:.0%} |"


async def medians(urls: tuple[str, str], workload: loadgen.Workload, rounds: int) -> list[float]:
    kind = "prompt" if workload.output_tokens == 1 else "output"
    rates: dict[str, list[float]] = {url: [] for url in urls}
    for number in range(rounds):
        # The same prompts for both servers, and new ones each time, so that none is already cached.
        seed = random.getrandbits(64)
        for url in reversed(urls) if number % 2 else urls:
            result = await loadgen.run(url, servers.NAME, workload, random.Random(seed))
            rates[url].append(result[f"{kind}_tokens_per_s"])
    return [statistics.median(rates[url]) for url in urls]


def draw(results: list[Result], title: str, path: Path) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    kinds = list(dict.fromkeys(result.quantization for result in results))
    figure = Figure(figsize=(4.5 * len(kinds), 3), layout="constrained")
    figure.suptitle(title)
    for axes, kind in zip(figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0], kinds, strict=True):
        shown = [result for result in results if result.quantization == kind]
        places = range(len(shown))
        name = f"Hotseat {'16-bit' if kind == 'none' else kind}"
        ours = axes.bar([at - 0.2 for at in places], [each.ours for each in shown], 0.4, label=name, color="#d9480f")
        peer = f"llama.cpp {PEER_FORMATS[kind]}"
        axes.bar([at + 0.2 for at in places], [each.theirs for each in shown], 0.4, label=peer, color="#868e96")
        axes.bar_label(ours, [f"{each.ours / each.theirs:.1f}x" for each in shown])
        axes.set_xticks(places, [each.workload for each in shown])
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.axes[0].set_ylabel("tokens/s")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "hotseat"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama_server", type=Path, help="llama-quantize must lie beside it")
    parser.add_argument("--model", choices=models.SOURCES, default="135M")
    parser.add_argument("--quantization", choices=PEER_FORMATS, nargs="+", default=list(PEER_FORMATS))
    parser.add_argument("--workloads", choices=loadgen.WORKLOADS, nargs="+", default=list(loadgen.WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-guesses", action="store_true", help="run Hotseat without prompt lookup")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    options = parser.parse_args()
    if not options.llama_server.is_file():
        parser.error(f"{options.llama_server} is no file. Give the path of a native build of llama-server.")
    folder = models.checkpoint(options.model)
    files = {
        kind: models.gguf(options.model, PEER_FORMATS[kind], options.llama_server) for kind in options.quantization
    }
    flags = ["--speculative-tokens", "0"] if options.no_guesses else []
    ceiling, results = Ceiling.measure(), []
    print(
        f"{ceiling}\n\n| Weights | Workload | Hotseat | llama.cpp | Ratio | Of the ceiling | Guessed |\n{'|---' * 7}|",
        flush=True,
    )
    for kind, file in files.items():
        with (
            servers.hotseat(folder, "--quantization", kind, *flags) as ours,
            servers.llama(options.llama_server, file, ceiling.threads) as theirs,
        ):
            asyncio.run(medians((ours.url, theirs.url), loadgen.WARM_UP, 1))
            for name in options.workloads:
                workload = loadgen.WORKLOADS[name]
                before = ours.count(_RIGHT_GUESSES)
                rates = asyncio.run(medians((ours.url, theirs.url), workload, options.rounds))
                tokens = options.rounds * workload.requests * workload.output_tokens
                guessed = (ours.count(_RIGHT_GUESSES) - before) / tokens
                results.append(Result(kind, name, *rates, ceiling.rate(folder, workload, kind == "int8"), guessed))
                print(results[-1].row(), flush=True)
    if options.chart:
        draw(results, f"{models.SOURCES[options.model].rpartition('/')[2]} on {ceiling.threads} cores", options.chart)


if __name__ == "__main__":
    main()
