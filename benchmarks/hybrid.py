"""A random Qwen3.5-0.8B beside `transformers`, and what a long context costs each kind of layer.

python -m benchmarks.hybrid [--parts peer context] [--dtypes bfloat16 float32] [--rounds 5] [--prompt-tokens 512]
"""

import argparse
import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

from benchmarks import models
from hotseat_engine import LLM, SamplingParams
from hotseat_engine.loading.machine import find_machine
from hotseat_kernels.cpu.backend import CpuKernels

_OUTPUT_TOKENS = 32
_WARM_UPS = 3
_CONTEXTS = (256, 2048, 8192)
_NEW_TOKENS = 256
_CONTEXT_ROUNDS = 15
# With a tiny MLP and vocabulary, nearly all of a model's time is spent in the layers that it is meant to show.
_ONLY_MIXERS = {"num_hidden_layers": 2, "intermediate_size": 64, "vocab_size": 1000}


class Seconds(NamedTuple):
    """The time for each token."""

    prompt: float
    decode: float


Run = Callable[[list[int], int], Seconds]


def random_tokens(count: int) -> list[int]:
    return random.choices(range(1000), k=count)


def load(name: str, fields: dict[str, object], **settings: Any) -> LLM:
    # Random weights repeat themselves, so n-gram drafts would flatter the decoding.
    return LLM(models.random_qwen3_5(name, fields), device="cpu", max_model_len=9000, speculative_tokens=0, **settings)


def run_hotseat(llm: LLM, prompt: list[int], output_tokens: int) -> Seconds:
    params = SamplingParams(temperature=0, max_tokens=output_tokens, ignore_eos=True)
    began = time.perf_counter()
    times, deltas = zip(*((time.perf_counter(), delta) for delta in llm.stream(prompt, params)), strict=True)
    assert len(times) == output_tokens
    computed = len(prompt) - deltas[-1].cached_tokens
    return Seconds((times[0] - began) / computed, (times[-1] - times[0]) / (output_tokens - 1))


@torch.inference_mode()
def run_transformers(model: transformers.PreTrainedModel, prompt: list[int], output_tokens: int) -> Seconds:
    """Calls the model itself, which spares it the overhead of `generate`."""
    tokens, cache, times = torch.tensor([prompt]), None, [time.perf_counter()]
    for _ in range(output_tokens):
        out = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        tokens, cache = out.logits.argmax(-1), out.past_key_values
        times.append(time.perf_counter())
    return Seconds((times[1] - times[0]) / len(prompt), (times[-1] - times[1]) / (output_tokens - 1))


def timed(run: Run, prompt_tokens: int, output_tokens: int) -> Seconds:
    # This lets the other library's threads stop spinning.
    time.sleep(0.3)
    return run(random_tokens(prompt_tokens), output_tokens)


def share_of_recurrence(llm: LLM, prompt_tokens: int) -> float:
    """The share of a prompt's time that the delta rule's kernel takes. A replayed step would not be seen here."""
    recur, spent = CpuKernels.recur, []

    def clocked(*arguments: Any) -> torch.Tensor:
        began = time.perf_counter()
        out = recur(*arguments)
        spent.append(time.perf_counter() - began)
        return out

    with mock.patch.object(CpuKernels, "recur", clocked):
        began = time.perf_counter()
        llm.generate([random_tokens(prompt_tokens)], SamplingParams(max_tokens=1))
        return sum(spent) / (time.perf_counter() - began)


def compare_with_transformers(dtypes: list[str], rounds: int, prompt_tokens: int, layers: int) -> None:
    name = f"{layers}-layers"
    fields: dict[str, object] = {"num_hidden_layers": layers}
    torch.set_num_threads(find_machine("cpu").threads)
    folder = models.random_qwen3_5(name, fields)
    peers = {dtype: transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype) for dtype in dtypes}
    # The warm-up touches all of so small a cache, as a server's first requests do with a larger one.
    load_ours = functools.partial(load, name, fields, kv_cache_memory_bytes=256 << 20)
    with load_ours() as plain, load_ours(quantization="int8") as int8:
        ours = {"16-bit": plain, "int8": int8}
        runs: dict[str, Run] = {
            **{weights: functools.partial(run_hotseat, llm) for weights, llm in ours.items()},
            **{dtype: functools.partial(run_transformers, model) for dtype, model in peers.items()},
        }
        for run in [*runs.values()] * _WARM_UPS:
            timed(run, prompt_tokens, 3)
        found = [{key: timed(run, prompt_tokens, _OUTPUT_TOKENS) for key, run in runs.items()} for _ in range(rounds)]
        print(f"\nTokens/s on {torch.get_num_threads()} threads, with the ratios' median and range in {rounds} rounds:")
        for phase, weights, dtype in itertools.product(Seconds._fields, ours, peers):
            own, peer = ([1 / getattr(each[key], phase) for each in found] for key in (weights, dtype))
            ratios = [first / second for first, second in zip(own, peer, strict=True)]
            print(
                f"{phase}: Hotseat {weights} {statistics.median(own):.1f}, "
                f"transformers {dtype} {statistics.median(peer):.1f}: "
                f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            )
        for weights, llm in ours.items():
            share = statistics.median(share_of_recurrence(llm, prompt_tokens) for _ in range(rounds))
            print(f"The recurrence takes {share:.1%} of a prompt's time with {weights} weights.")


def time_by_context(layer_type: str) -> None:
    """Each context is read once. The prefix cache then gives it to requests that add new tokens, and decode."""
    layers = _ONLY_MIXERS["num_hidden_layers"]
    with load(layer_type, _ONLY_MIXERS | {"layer_types": [layer_type] * layers}) as llm:
        contexts = [random_tokens(length) for length in _CONTEXTS]
        for context in contexts:
            run_hotseat(llm, context, 2)
        rounds = [
            [run_hotseat(llm, context + random_tokens(_NEW_TOKENS), _OUTPUT_TOKENS) for context in contexts]
            for _ in range(_CONTEXT_ROUNDS)
        ]
    for length, found in zip(_CONTEXTS, zip(*rounds, strict=True), strict=True):
        prompt, decode = (1e6 * statistics.median(each) / layers for each in zip(*found, strict=True))
        print(f"{layer_type} after {length} tokens: {prompt:.0f} for a prompt's token, {decode:.0f} for a decoded one")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=("peer", "context"), default=("peer", "context"))
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"], help="for transformers")
    parser.add_argument("--layers", type=int, default=24, help="fewer make a quick trial")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    arguments = parser.parse_args()
    random.seed(0)
    if "peer" in arguments.parts:
        compare_with_transformers(arguments.dtypes, arguments.rounds, arguments.prompt_tokens, arguments.layers)
    if "context" in arguments.parts:
        print(f"\nMicroseconds in one layer, as the median of {_CONTEXT_ROUNDS} rounds:")
        for layer_type in ("linear_attention", "full_attention"):
            time_by_context(layer_type)


if __name__ == "__main__":
    main()
