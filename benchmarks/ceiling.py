"""The rates that memory and arithmetic allow on this machine, if nothing else took any time."""

import math
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from benchmarks.loadgen import Workload
from hotseat_engine.loading.machine import find_machine
from hotseat_engine.loading.model_config import read_config
from hotseat_kernels import INT8_GROUP


@dataclass(frozen=True)
class Ceiling:
    threads: int
    bytes_per_s: float
    flops: float

    @classmethod
    def measure(cls) -> Self:
        threads, source = find_machine("cpu").threads, Path(__file__).with_name("roofline.c")
        with tempfile.TemporaryDirectory() as folder:
            flags = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp"]
            subprocess.run(["cc", *flags, source, "-o", f"{folder}/roofline"], check=True)
            return cls(threads, *map(float, subprocess.check_output([f"{folder}/roofline", str(threads)]).split()))

    def __str__(self) -> str:
        return f"{self.threads} threads read {self.bytes_per_s / 1e9:.1f} GB/s and do {self.flops / 1e9:.0f} GFLOP/s."

    def rate(self, model: Path, load: Workload, int8: bool) -> float:
        """The roofline in tokens a second. Matmuls get twice float32's rate, as an instruction takes two inputs."""
        config = read_config(model)
        weights, head = config.num_parameters(), config.vocab_size * config.hidden_size
        # Of a prompt's tokens, the last layer needs only the keys and values.
        specs, attention = config.weights(), config.layers[0].mixer
        skipped = head + sum(math.prod(specs[f"0.{key}"].shape) for key in ("out", "up", "down"))
        length = load.shared_tokens + load.own_tokens

        def computing(parameters: int, context: float) -> float:
            attending = 4 * len(config.layers) * attention.heads * attention.head_size * context
            return (parameters + attending) / self.flops

        shared = load.shared_tokens * computing(weights - skipped, load.shared_tokens / 2)
        own = load.requests * load.own_tokens * computing(weights - skipped, length - load.own_tokens / 2)
        reading = weights * (1 + 2 / INT8_GROUP if int8 else 2) / self.bytes_per_s
        step = max(reading, load.concurrency * computing(weights, length + load.output_tokens / 2))
        seconds = shared + own + step * (load.output_tokens - 1) * load.requests / load.concurrency
        return load.requests * (length if load.output_tokens == 1 else load.output_tokens) / seconds
