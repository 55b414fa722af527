# mypy: disable-error-code="import-untyped"
"""What all kernels share: how they are declared, and how work is cut up on a GPU and in Triton's interpreter."""

import functools
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import torch
import triton
import triton.language as tl

# Triton reads the variable as it decorates each function, so its own library shows whether it was set in time.
INTERPRETED: Final[bool] = triton.knobs.runtime.interpret and not isinstance(tl.sum, triton.JITFunction)

MIN_TILE_SIDE = 16
"""The shortest side of a tile that tensor cores multiply."""

inline: Callable[[Callable[..., Any]], Any] = triton.jit
"""The decorator for a device function, which kernels call."""


class GpuProperties(NamedTuple):
    capability: int
    num_sms: int
    shared_bytes: int
    """The most shared memory that one program may have."""


def current_gpu() -> GpuProperties:
    """The interpreter poses as a small GPU, so that the work of small tests is split across programs too."""
    if INTERPRETED:
        return GpuProperties(capability=80, num_sms=4, shared_bytes=99 << 10)
    return _gpu_properties(triton.runtime.driver.active.get_current_device())


@functools.cache
def _gpu_properties(device: int) -> GpuProperties:
    driver = triton.runtime.driver.active
    found = driver.utils.get_device_properties(device)
    return GpuProperties(driver.get_current_target().arch, found["multiprocessor_count"], found["max_shared_mem"])


class Kernel:
    """Launched as a Triton function is. The function's last parameter is PDL, which it hands to `await_inputs`."""

    def __init__(self, function: Callable[..., None], varying: tuple[str, ...]) -> None:
        self._jitted = triton.jit(function, do_not_specialize=varying)
        if not isinstance(self._jitted, triton.JITFunction):
            self._jitted.add_pre_run_hook(_refuse_bfloat16)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., object]:
        pdl = current_gpu().capability >= 90
        # Triton 3.9 warns unless fusion is asked for, as later releases stop fusing multiply and add.
        return functools.partial(self._jitted[grid], PDL=pdl, launch_pdl=pdl, enable_fp_fusion=True)


def kernel(*varying: str) -> Callable[[Callable[..., None]], Kernel]:
    """`varying` names the arguments whose value or alignment changes from step to step.

    Triton would otherwise compile again, in the middle of serving, when one becomes 1 or a multiple of 16.
    """
    return lambda function: Kernel(function, varying)


@inline
def await_inputs(PDL: tl.constexpr) -> None:
    """Waits for the previous kernel. Before this call, a kernel may touch only weights.

    With programmatic dependent launch (PDL), from Hopper on, a kernel starts while the previous one still runs.
    """
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


def _refuse_bfloat16(*args: object, **kwargs: object) -> None:
    if any(isinstance(arg, torch.Tensor) and arg.dtype == torch.bfloat16 for arg in (*args, *kwargs.values())):
        raise ValueError("Triton's interpreter gives wrong results in bfloat16: use float16 or float32 tensors")


# Triton's own versions of these two go through a wrapper that costs microseconds at every launch.
def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_2(size: int) -> int:
    """Each side of a tile must be a power of two."""
    return 1 << max(size - 1, 0).bit_length()


@triton.constexpr_function  # type: ignore[untyped-decorator]
def tile_side(size: int) -> int:
    """`next_power_of_2` for a kernel's constants."""
    return 1 << max(size - 1, 0).bit_length()


def rows_per_program(rows: int, tile_columns: int) -> int:
    """The height of an element-wise kernel's tile. On a GPU it ignores `rows`, so one binary serves every batch."""
    if INTERPRETED:
        # Programs run one after another, and each costs far more than its arithmetic.
        return max(1, min(next_power_of_2(rows), 65536 // tile_columns))
    # This gives four warps that each load 16 bytes a thread.
    return max(1, 1024 // tile_columns)


def elementwise_grid(out: torch.Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid of a kernel that fills this matrix, and the constants that it hands to `elementwise_tile`."""
    tokens, width = out.shape
    # Rows are cut up so that even one token's work spreads over the GPU.
    tile_columns = min(next_power_of_2(width), 1024)
    tile_rows = rows_per_program(tokens, tile_columns)
    grid = ceil_div(tokens, tile_rows), ceil_div(width, tile_columns)
    return grid, {"WIDTH": width, "TILE_ROWS": tile_rows, "TILE_COLUMNS": tile_columns}


@inline
def elementwise_tile(
    tokens: int, WIDTH: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows and columns, and the mask of those that exist."""
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    return row, column, (row < tokens) & (column < WIDTH)


@inline
def sigmoid(logit: tl.tensor) -> tl.tensor:
    """The exponent is never positive, so it cannot overflow."""
    decay = tl.exp(-tl.abs(logit))
    return tl.where(logit >= 0, 1.0, decay) / (1.0 + decay)


def needs_small_tiles(dtype: torch.dtype) -> bool:
    """Exact float32 products bypass the tensor cores and keep their operands in registers.

    The interpreter takes the 16-bit tiles: they are the ones worth testing, and make fewer programs.
    """
    return dtype == torch.float32 and not INTERPRETED
