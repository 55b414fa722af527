"""How fast a batch runs with four LoRA adapters in it, beside the same batch with none.

python -m benchmarks.adapters [--rank 16] [--requests 16] [--backend auto]
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import models
from hotseat_engine import LLM, SamplingParams
from tests.support.adapters import write_lora

_ADAPTERS = ("a", "b", "c", "d")
_PROMPT_TOKENS = 64
_OUTPUT_TOKENS = 64
_MAX_ROUNDS = 9
_TIME_BUDGET_SECONDS = 30


def tokens_per_second(llm: LLM, adapters: Sequence[str | None], requests: int, seed: int) -> float:
    # The prompts are new each time, so that none comes from the prefix cache.
    rng = random.Random(seed)
    prompts = [[rng.randrange(100, 40_000) for _ in range(_PROMPT_TOKENS)] for _ in range(requests)]
    params = [
        SamplingParams(temperature=0, max_tokens=_OUTPUT_TOKENS, ignore_eos=True, adapter=adapters[at % len(adapters)])
        for at in range(requests)
    ]
    began = time.perf_counter()
    llm.generate(prompts, params)
    return requests * _OUTPUT_TOKENS / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()
    base, count = models.checkpoint("135M"), arguments.requests
    # Speculative decoding is off, since n-gram drafts would favour whichever model repeats itself more.
    with LLM(base, backend=arguments.backend, speculative_tokens=0) as llm, tempfile.TemporaryDirectory() as folder:
        for seed, name in enumerate(_ADAPTERS):
            llm.load_adapter(name, write_lora(Path(folder, name), base, seed, arguments.rank, size=0.02))
        tokens_per_second(llm, (None, *_ADAPTERS), 5, seed=0)
        print(f"{count} requests of {_PROMPT_TOKENS} + {_OUTPUT_TOKENS} tokens; rank {arguments.rank} on every layer")
        ratios, began = [], time.monotonic()
        while len(ratios) < _MAX_ROUNDS and time.monotonic() - began < _TIME_BUDGET_SECONDS:
            seed = 2 * len(ratios) + 1
            plain, adapted = (
                tokens_per_second(llm, [None], count, seed),
                tokens_per_second(llm, _ADAPTERS, count, seed + 1),
            )
            ratios.append(adapted / plain)
            print(f"Model alone {plain:.0f} tokens/s, with four adapters {adapted:.0f}: {ratios[-1]:.2f}x")
    print(f"Median {statistics.median(ratios):.2f}x, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
