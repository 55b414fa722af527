"""The addresses of tensors, after a check that they are what the C++ will take them for. None has the address 0."""

import torch
from torch import Tensor

from hotseat_kernels.cpu import _native


def rows(x: Tensor | None, count: int, width: int) -> tuple[int, int]:
    if x is None:
        return 0, 0
    strides = x.stride()
    if x.dtype is not torch.float32 or x.shape != (count, width) or (strides[1] != 1 and width > 1):
        raise mismatch(x, f"{count} contiguous float32 rows of {width}")
    return x.data_ptr(), strides[0]


def heads(x: Tensor | None, count: int, each: int, size: int) -> tuple[int, int]:
    if x is None:
        return 0, 0
    row, head, element = x.stride()
    if x.dtype is not torch.float32 or x.shape != (count, each, size) or element != 1 or (head != size and each > 1):
        raise mismatch(x, f"{count} contiguous float32 rows of {each} heads of {size}")
    return x.data_ptr(), row


def strided_heads(x: Tensor, count: int, each: int, size: int) -> _native.Heads:
    if x.dtype is not torch.float32 or x.shape != (count, each, size) or (x.stride(2) != 1 and size > 1):
        raise mismatch(x, f"{count} float32 rows of {each} contiguous heads of {size}")
    return _native.Heads(x.data_ptr(), x.stride(0), x.stride(1))


def floats(x: Tensor | None, count: int) -> int:
    if x is None:
        return 0
    if x.dtype is not torch.float32 or x.numel() != count or not x.is_contiguous():
        raise mismatch(x, f"{count} contiguous float32 values")
    return x.data_ptr()


def ints(x: Tensor, count: int) -> int:
    if x.dtype is not torch.int32 or x.numel() != count or not x.is_contiguous():
        raise mismatch(x, f"{count} contiguous int32 values")
    return x.data_ptr()


def mismatch(x: Tensor, expected: str) -> ValueError:
    return ValueError(f"expected {expected}, got {x.dtype} with shape {tuple(x.shape)} and strides {x.stride()}")
