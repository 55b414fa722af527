"""What only the compiler can show about the Triton kernels. It runs in a child, since this process may interpret."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is published for Linux only")

SHARED_MEMORY_BYTES = 99 * 1024  # An L4's or an RTX 4090's limit, which Triton checks only on the card.
TENSOR_CORE_PRODUCT = re.compile(r"\b(mma\.sync|wgmma\.mma_async)\S*\.bf16\.bf16")

ELEMENTWISE = [(capability, "bfloat16", "elementwise", 128) for capability in (80, 90)]
ATTENTION = [
    (capability, "bfloat16", step, head_size)
    for capability in (80, 90)
    for step in ("decode", "prefill")
    for head_size in (64, 128, 256)
]
FLOAT32_ATTENTION = (80, "float32", "prefill", 64)
CASES = [*ELEMENTWISE, *ATTENTION, FLOAT32_ATTENTION]


def label(case):
    return "sm_{}-{}-{}-{}".format(*case)


def run_python(*args):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def binaries():
    cases = [dict(zip(("capability", "dtype", "step", "head_size"), case, strict=True)) for case in CASES]
    child = run_python(Path(__file__).with_name("compile_triton.py"), json.dumps(cases))
    assert child.returncode == 0, child.stderr
    return dict(zip(CASES, json.loads(child.stdout), strict=True))


@pytest.mark.parametrize("case", CASES, ids=label)
def test_shared_memory_fits(binaries, case):
    assert max(binary["shared_bytes"] for binary in binaries[case]) <= SHARED_MEMORY_BYTES


@pytest.mark.parametrize("case", ATTENTION, ids=label)
def test_attention_uses_tensor_cores(binaries, case):
    assert TENSOR_CORE_PRODUCT.search(binaries[case][0]["ptx"])


def test_float32_attention_is_not_cut_to_tf32(binaries):
    assert ".tf32" not in binaries[FLOAT32_ATTENTION][0]["ptx"]


@pytest.mark.parametrize("case", CASES, ids=label)
def test_batch_size_causes_no_recompilation(binaries, case):
    elementwise = ["_rope", "_write_kv", *["_add_norm"] * 2, *["_activate"] * 3]
    assert [binary["name"] for binary in binaries[case]] == (elementwise if case in ELEMENTWISE else ["_attention"])


def test_cpu_without_the_interpreter_says_what_to_set():
    child = run_python(
        "-c",
        "import torch; from hotseat_kernels.triton.backend import TritonKernels;"
        "TritonKernels(torch.device('cpu'), torch.float32)",
    )
    assert re.search(r"ValueError: .*TRITON_INTERPRET=1", child.stderr), child.stderr


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter")
def test_interpreter_refuses_bfloat16():
    import torch

    from hotseat_kernels.triton.backend import TritonKernels

    kernels = TritonKernels(torch.device("cpu"), torch.bfloat16)
    with pytest.raises(ValueError, match="bfloat16"):
        kernels.add_norm(torch.ones(1, 8), None, torch.ones(8, dtype=torch.bfloat16), None, 1e-5, centre=False)
