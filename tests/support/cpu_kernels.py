"""What the tests of the cpu back end share."""

import pytest
import torch

from hotseat_kernels.cpu.backend import CpuKernels
from hotseat_kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.bfloat16)
paths = pytest.mark.parametrize("portable", [False, True])


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def rows(count, width):
    """Random rows that are a slice of wider ones."""
    return torch.randn(count, width + 24)[:, 8 : 8 + width]


def assert_close(actual, expected, tolerance):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def assert_same_bits_in_any_batch(compute, count, portable):
    """compute(kernels) gives a function from a slice of the rows to its results."""
    together = compute(CpuKernels(torch.bfloat16, 3, portable))(slice(0, count))
    some = compute(CpuKernels(torch.bfloat16, 1, portable))
    for size in (1, 2, 5, 13):
        parts = [some(slice(first, min(first + size, count))) for first in range(0, count, size)]
        assert torch.equal(torch.cat(parts), together)
    return together


def assert_replays(kernels, work, inputs):
    """The float tensors `inputs` get new values after `work` is recorded."""
    result, replay = kernels.record(work)
    recorded = result.clone()
    for each in inputs:
        each.normal_()
    replay()
    assert torch.equal(result, work())
    assert not torch.equal(result, recorded)
