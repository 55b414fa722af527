"""The back ends that the shared tests of kernels run on. With no GPU, Triton's kernels are interpreted."""

import pytest
import torch

from hotseat_kernels.reference import ReferenceKernels
from tests.support.kernels import CPU, TRITON_DEVICE, triton_pair

TYPES = ("bfloat16", "float16", "float32")
# The interpreter is wrong in bfloat16.
PAIRS = [f"{name}-{dtype}" for name in ("cpu", "portable") for dtype in TYPES]
PAIRS += [pytest.param(f"triton-{dtype}", marks=pytest.mark.slow) for dtype in TYPES[TRITON_DEVICE == CPU :]]


@pytest.fixture(scope="module", params=PAIRS)
def pair(request):
    """A back end, and the reference with the same types."""
    name, dtype = request.param.split("-")
    dtype = getattr(torch, dtype)
    if name == "triton":
        return triton_pair(dtype)
    from hotseat_kernels.cpu.backend import CpuKernels

    return CpuKernels(dtype, threads=3, portable=name == "portable"), ReferenceKernels(CPU, dtype)
