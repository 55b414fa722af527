# mypy: disable-error-code="import-untyped"
"""What all kernels share: how they are declared, and how work is cut up on a GPU and in Triton's interpreter.

Every launch passes `enable_fp_fusion`: Triton 3.9 warns without it, as later releases stop fusing multiply and add.
"""

from collections.abc import Callable
from typing import Any, Final

import torch
import triton
import triton.language as tl

# Triton reads the variable as it decorates each function, so its own library shows whether it was set in time.
INTERPRETED: Final[bool] = triton.knobs.runtime.interpret and not isinstance(tl.sum, triton.JITFunction)


def kernel(*varying: str) -> Callable[[Callable[..., None]], Any]:
    """Like `triton.jit`. `varying` names the arguments whose value or alignment changes from step to step.

    Triton would otherwise compile again, in the middle of serving, when one becomes 1 or a multiple of 16.
    """

    def declare(function: Callable[..., None]) -> Any:
        jitted = triton.jit(function, do_not_specialize=varying)
        if not isinstance(jitted, triton.JITFunction):
            jitted.add_pre_run_hook(_refuse_bfloat16)
        return jitted

    return declare


def _refuse_bfloat16(*args: object, **kwargs: object) -> None:
    if any(isinstance(arg, torch.Tensor) and arg.dtype == torch.bfloat16 for arg in (*args, *kwargs.values())):
        raise ValueError("Triton's interpreter gives wrong results in bfloat16: use float16 or float32 tensors")


# Triton's own versions of these two go through a wrapper that costs microseconds at every launch.
def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def padded(size: int) -> int:
    """The power of two that holds `size`, as each side of a tile must be."""
    return 1 << max(size - 1, 0).bit_length()


def rows_per_program(rows: int, tile_columns: int) -> int:
    """The height of an element-wise kernel's tile. On a GPU it ignores `rows`, so one binary serves every batch."""
    if INTERPRETED:
        # Programs run one after another, and each costs far more than its arithmetic.
        return max(1, min(padded(rows), 65536 // tile_columns))
    # Four warps that load 16 bytes a thread.
    return max(1, 1024 // tile_columns)
