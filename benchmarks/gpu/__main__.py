import argparse
import gc
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks.gpu import checkpoint, engines, layers, parking
from benchmarks.gpu.kernels import attention_times, ceilings
from hotseat_engine import LLM
from hotseat_engine.loading.model_config import read_config
from hotseat_kernels.select import select_kernels

TESTS = (
    # A machine with a GPU may not have the cpu back end built.
    *sorted(str(path) for path in Path("tests/kernels").glob("test_*.py") if not path.name.startswith("test_cpu")),
    "tests/engine/test_gpu_path.py",
    "tests/engine/test_parking.py",
    "tests/engine/test_triton_families.py",
    "tests/gpu",
)
SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}


def run_tests() -> bool:
    """Whether they pass. Most of their time goes to compiling, so they use every core."""
    workers = [f"--numprocesses={min(os.cpu_count() or 1, 14)}"] if importlib.util.find_spec("xdist") else []
    command = [sys.executable, "-m", "pytest", "-q", *TESTS, "-k", "triton or test_on_gpu", *workers]
    return subprocess.run(command, check=False).returncode == 0


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def measure_engine(folder: Path, bandwidth: float, flops: float, short: int, long: int) -> list[float]:
    """Prints what it finds, and returns the seconds of the two batches."""
    config = read_config(folder)
    attention, specs = config.layers[0].mixer, config.weights()
    table, attended = config.vocab_size * config.hidden_size, len(config.layers) * attention.head_size
    body = config.num_parameters() - 2 * table
    with LLM(folder) as llm:
        gap = engines.token_seconds(llm, short, short)
        read = 2 * (body + table) + 4 * attended * attention.kv_heads * 1.5 * short
        print(f"Decode, batch 1: {1 / gap:.1f} tokens/s, {read / gap / bandwidth:.0%} of the bandwidth (target 80%)")
        gap = engines.token_seconds(llm, short, short, **SAMPLED)
        print(f"  sampled with a penalty, top-k and top-p: {1 / gap:.1f} tokens/s")

        took = engines.batch_seconds(llm, 4, long, 1)
        # Of a prompt's tokens, the last layer needs only the keys and values.
        skipped = sum(specs[f"0.{key}"].num_parameters for key in ("out", "up", "down"))
        done = 4 * long * (2 * (body - skipped) + 2 * attended * attention.heads * long)
        share = f"{done / took / flops:.0%} of the matmul rate (target 70%)"
        print(f"Prefill, 4 x {long}: {4 * long / took:,.0f} tokens/s, {share}")
        sampled = engines.batch_seconds(llm, 256, short, short, **SAMPLED)
        print(f"Batch 256, sampled likewise: {256 * short / sampled:,.0f} tokens/s")
        return [engines.batch_seconds(llm, count, short, short) for count in (64, 256)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("--tiny", action="store_true", help="a small model, which also runs on a CPU")
    parser.add_argument("--no-tests", action="store_true")
    arguments, began = parser.parse_args(), time.monotonic()
    if not (arguments.tiny or torch.cuda.is_available()):
        sys.exit(f"PyTorch {torch.__version__} finds no GPU. `make gpu-check TINY=1` runs on a CPU.")
    passed = arguments.no_tests or run_tests()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kernels = select_kernels("auto", device, torch.bfloat16, torch.get_num_threads())
    short, long = (8, 128) if arguments.tiny else (128, 2048)
    bandwidth, flops = ceilings(kernels, arguments.tiny)
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}, {kernels.describe()} kernels")
    print(f"Ceilings: {bandwidth / 1e9:,.0f} GB/s, {flops / 1e12:.1f} TFLOP/s")

    shapes = [(4, long, long), (1, 4 * long, 4 * long), (1, 1, 4 * long), (64, 1, long), (256, 1, long // 4)]
    for count, query_len, context in shapes:
        ours, torchs = attention_times(kernels, count, query_len, context)
        ratio = f"{torchs / ours:.2f}x torch's speed"
        print(f"Attention, {count} x {query_len} queries on {context} keys: {ours * 1e6:,.0f} us, {ratio}")

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        checkpoint.write_checkpoint(folder, checkpoint.TINY if arguments.tiny else checkpoint.LLAMA_3_8B, device)
        free_memory()
        batches = measure_engine(folder, bandwidth, flops, short, long)
        free_memory()
        peers = engines.transformers_seconds(folder, device, [64, 256], short, short)
        for count, ours, theirs in zip((64, 256), batches, peers, strict=True):
            ratio = f"{theirs / ours:.1f}x transformers"
            print(f"Batch {count}, {short} in and out: {count * short / ours:,.0f} tokens/s, {ratio}")
        free_memory()
        with LLM(folder, quantization="int8") as llm:
            print(f"Decode, batch 1, int8: {1 / engines.token_seconds(llm, short, short):.1f} tokens/s")
        del llm
        free_memory()
        print(f"Switch: requests are held for {engines.switch_seconds(folder):.1f} s")
        print(*parking.report(folder, long), sep="\n")
    free_memory()
    for line in layers.report(kernels, bandwidth, arguments.tiny):
        print(line)
    print(f"It all took {time.monotonic() - began:.0f} s.")
    if not passed:
        sys.exit("Tests failed. They are named above the figures.")


if __name__ == "__main__":
    main()
