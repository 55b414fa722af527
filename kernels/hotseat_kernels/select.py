"""Picks a back end. It never falls back to the slow reference back end without a warning."""

import logging
from typing import Literal

import torch

from hotseat_kernels.interface import Kernels
from hotseat_kernels.reference import ReferenceKernels

logger = logging.getLogger(__name__)

Backend = Literal["auto", "cpu", "triton", "reference"]


def select_kernels(backend: Backend, device: torch.device, dtype: torch.dtype, threads: int) -> Kernels:
    """The named back end, or ValueError. With "auto", the device's own, or the reference and a warning."""
    name = backend if backend != "auto" else "cpu" if device.type == "cpu" else "triton"
    if name == "cpu" and device.type != "cpu":
        raise ValueError(f"the cpu back end cannot run on the device {device}")
    try:
        if name == "cpu":
            from hotseat_kernels.cpu.backend import CpuKernels

            return CpuKernels(dtype, threads)
        if name == "triton":
            from hotseat_kernels.triton.backend import TritonKernels
            from hotseat_kernels.triton.checked import CheckedKernels

            return (CheckedKernels if device.type == "cuda" else TritonKernels)(device, dtype)
    except ImportError as error:
        problem = f"the {name} back end cannot be loaded ({error})"
        if backend != "auto":
            raise ValueError(problem) from error
        logger.warning("Falling back to the reference kernels, which are much slower: %s. Reinstall hotseat.", problem)
    return ReferenceKernels(device, dtype)
