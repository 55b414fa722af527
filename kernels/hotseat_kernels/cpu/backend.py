"""The cpu back end, put together from its groups of operations."""

import torch

from hotseat_kernels.cpu.attention import AttentionKernels
from hotseat_kernels.cpu.matmul import MatmulKernels
from hotseat_kernels.cpu.recurrent import RecurrentKernels
from hotseat_kernels.cpu.rowwise import RowwiseKernels


class CpuKernels(MatmulKernels, RowwiseKernels, AttentionKernels, RecurrentKernels):
    name = "cpu"

    def __init__(self, dtype: torch.dtype, threads: int, portable: bool = False, avx512: bool = True) -> None:
        """`portable` forces the code for CPUs that have no AVX2. Without `avx512`, the widest code is AVX2."""
        super().__init__(dtype, threads, portable, avx512)
