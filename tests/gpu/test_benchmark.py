import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_benchmark_of_gpu_check_runs_to_its_end_with_a_tiny_model():
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--no-tests"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    measures = ("Attention", "Decode", "Prefill", "Batch 256", "Switch", "Gated delta", "Mamba-2", "Latent", "NVFP4")
    assert all(measure in printed for measure in (*measures, "Park", "Wake"))
