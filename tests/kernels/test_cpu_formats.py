"""FP4 and int8 with zero points on the cpu back end: exact scales, small matrices, and the same bits in any batch."""

from dataclasses import replace

import pytest
import torch

from hotseat_kernels.cpu.backend import CpuKernels
from hotseat_kernels.quantized import Quantized
from tests.support.cpu_kernels import REFERENCE, assert_close, assert_same_bits_in_any_batch, paths, rows
from tests.support.kernels import random_weight


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@paths
@pytest.mark.parametrize(
    ("kind", "inputs", "group"),
    [("nvfp4", 16, 16), ("nvfp4", 203, 16), ("mxfp4", 176, 32), ("mxfp4", 360, 8), ("int8-zeros", 301, 96)],
)
def test_linear_is_right_and_the_same_in_any_batch(kind, inputs, group, portable):
    weight, x, bias = random_weight(kind, 85, inputs, group), rows(20, inputs), torch.randn(85)
    # A shard that starts in the middle of a group repeats each scale for smaller groups.
    scales = weight.scales.repeat_interleave(weight.group // group, 1)[:, : -(-inputs // group)]
    weight = replace(weight, scales=scales, group=group)

    def compute(kernels):
        packed = kernels.pack(weight)
        return lambda some: kernels.linear(x[some], packed, bias)

    assert_close(assert_same_bits_in_any_batch(compute, len(x), portable), compute(REFERENCE)(slice(None)), 2e-4)


@paths
@pytest.mark.parametrize(("dtype", "group"), [(torch.float8_e4m3fn, 16), (torch.float8_e8m0fnu, 32)], ids=str)
def test_every_fp4_value_and_scale_is_exact(dtype, group, portable):
    # Times 6, the largest scales of E8M0 would overflow, so the rows' scales are small.
    scales, codes = torch.arange(256).byte().view(dtype).view(-1, 1), torch.arange(16).byte().expand(256, 16)
    row_scales = torch.where(scales.float().flatten() > 1, 2.0**-20, 1)
    weight, kernels = (
        Quantized(codes, scales, group, fp4=True, row_scales=row_scales),
        CpuKernels(torch.bfloat16, 1, portable),
    )
    # These activations are exact in 16-bit integers too.
    x = torch.eye(16) * 32767 / 2**20
    expected = weight.dequantize().T * x[0, 0]
    torch.testing.assert_close(kernels.linear(x, kernels.pack(weight)), expected, atol=2e-39, rtol=0, equal_nan=True)


@paths
def test_zero_points_neither_overflow_nor_disturb_a_float32_scale(portable):
    kernels, scales = CpuKernels(torch.bfloat16, 1, portable), torch.rand(64, 1) + 0.5
    scales[0] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    values, zeros = torch.tensor([[-128], [127]]).repeat(32, 4096), torch.tensor([[128], [-128]]).repeat(32, 1)
    weight = Quantized(values.char(), scales, 4096, zeros.short())
    actual = kernels.linear(torch.ones(1, 4096), kernels.pack(weight))[0]
    torch.testing.assert_close(actual, weight.dequantize().sum(1), atol=0, rtol=2**-14.5, equal_nan=True)


@pytest.mark.parametrize(
    ("kind", "bytes_per_row"), [("nvfp4", 256 + 32 + 4), ("mxfp4", 256 + 16 + 4), ("int8-zeros", 528)]
)
def test_a_matrix_stays_small(kind, bytes_per_row):
    assert CpuKernels(torch.bfloat16, 1).pack(random_weight(kind, 64, 512, 128)).data.nbytes == 64 * bytes_per_row


def test_a_matrix_that_cannot_be_packed_is_refused():
    kernels, fp4, int8 = (
        CpuKernels(torch.bfloat16, 1),
        random_weight("nvfp4", 4, 48),
        random_weight("int8-zeros", 4, 48),
    )
    for weight, reason in (
        (replace(fp4, scales=fp4.scales.float()), "torch.float32 scales"),
        (replace(fp4, scales=fp4.scales[:, :2]), "expected scales"),
        (replace(fp4, group=20), "groups of 20"),
        (replace(fp4, row_scales=torch.ones(3)), "4 contiguous"),
        (replace(int8, row_scales=torch.ones(4)), "only FP4"),
        (replace(int8, zeros=int8.zeros + 300), "from -128 to 128"),
        (replace(int8, zeros=int8.zeros.byte()), "torch.uint8 zeros"),
    ):
        with pytest.raises(ValueError, match=reason):
            kernels.pack(weight)
