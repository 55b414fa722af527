"""What only the compiler can show about the Triton kernels. It runs in a child, since this process may interpret."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")]

# The shared memory that a program may have, which Triton checks only on the GPU.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}
MULTIPLYING = ("_attention", "_matmul", "_shrink", "_expand")
ROOT = Path(__file__).parents[2]


def run_python(*args):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run([sys.executable, *args], env=env, cwd=ROOT, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_fits_and_uses_tensor_cores(capability):
    child = run_python("-m", "tests.compile.gpus", str(capability), str(SHARED_BYTES[capability]))
    assert child.returncode == 0, child.stderr
    binaries = [(case, each) for case, own in json.loads(child.stdout).items() for each in own]
    sources = "".join(path.read_text() for path in (ROOT / "kernels/hotseat_kernels/triton").glob("*.py"))
    assert {each["name"] for _, each in binaries} == set(re.findall(r"@kernel\(.*\)\ndef (\w+)", sources))
    for case, binary in binaries:
        assert binary["shared_bytes"] <= SHARED_BYTES[capability], case
        assert not binary["is_late"], f"{case} compiles {binary['name']} again for another batch size"
        # In float32 there are none, since tensor cores would cut it to TF32.
        products = [] if case.endswith("float32") else ["f16" if case.endswith("float16") else "bf16"]
        if binary["name"] == "_recur":
            # The chunked kernel multiplies states as TF32, and the recurrent one has no matmul.
            assert binary["products"] in ([], products and [*products, "tf32"]), case
        else:
            assert binary["products"] == (products if binary["name"] in MULTIPLYING else []), case
    chunked = {case for case, binary in binaries if binary["name"] == "_recur" and binary["products"]}
    assert chunked == {"delta", "mamba"}


def test_cpu_without_the_interpreter_says_what_to_set():
    child = run_python(
        "-c",
        "import torch; from hotseat_kernels.triton.backend import TritonKernels;"
        "TritonKernels(torch.device('cpu'), torch.float32)",
    )
    assert re.search(r"ValueError: .*TRITON_INTERPRET=1", child.stderr), child.stderr
