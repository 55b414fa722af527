"""Finds out what this process may use: the container's limits, not the host's size."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from hotseat_engine.errors import ModelError
from hotseat_engine.plan import Machine


def find_machine(device: str, require_gpu: bool = False, memory_limit: int | None = None) -> Machine:
    """Takes no GPU memory. With `require_gpu`, the device "auto" may not settle for the CPU."""
    memory = min(filter(None, [psutil.virtual_memory().total, cgroup_memory(), memory_limit]))
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    threads = min(filter(None, [psutil.cpu_count(logical=False), allowed, cgroup_cpus()]), default=1)
    if device != "cpu" and torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
        return Machine(memory, threads, gpu.total_memory, has_bfloat16=gpu.major >= 8)
    if device == "cuda" or (device == "auto" and require_gpu):
        asked = "engine.device is cuda" if device == "cuda" else "The pod was given a GPU"
        cause = "CUDA finds no usable GPU or driver" if torch.version.cuda else "this build of PyTorch has no CUDA"
        raise ModelError("DeviceUnavailable", f"{asked}, but {cause}. To run on the CPU, set engine.device to cpu.")
    return Machine(memory, threads)


def cgroup_memory(root: Path = Path("/")) -> int | None:
    limits = [
        _words(folder / name) for folder in _cgroups(root, "memory") for name in ("memory.max", "memory.limit_in_bytes")
    ]
    return min((int(words[0]) for words in limits if words and words[0].isdigit()), default=None)


def cgroup_cpus(root: Path = Path("/")) -> int | None:
    """The quota in whole cores, rounded down: a throttled thread stalls the others."""
    quotas = [
        _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        for folder in _cgroups(root, "cpu")
    ]
    cores = [int(words[0]) / int(words[1]) for words in quotas if len(words) == 2 and words[0].isdigit()]
    return max(math.floor(min(cores)), 1) if cores else None


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it, since each may set a limit, in either version of cgroups."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (group, *group.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
