"""Finds out what this process may use: the container's limits, not the host's size."""

import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from hotseat_engine.api.errors import ModelError
from hotseat_engine.distributed.torchrun import find_torchrun
from hotseat_engine.spec.plan import Machine

logger = logging.getLogger(__name__)

_DRIVER_FILE = Path("/dev/nvidiactl")
# In memory.stat, these are the fields of cgroups v2 and v1 for memory that no file backs.
_UNRECLAIMABLE = ("anon", "shmem", "total_rss")
_GET_CUDA = "Install a CUDA build of PyTorch (see pytorch.org/get-started), or use a server image that has one"


def find_machine(device: str, require_gpu: bool = False, memory_limit: int | None = None) -> Machine:
    """Takes no GPU memory. With `require_gpu`, the device "auto" may not settle for the CPU."""
    memory = min(filter(None, [psutil.virtual_memory().total, cgroup_memory(), memory_limit]))
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    threads = min(filter(None, [psutil.cpu_count(logical=False), allowed, cgroup_cpus()]), default=1)
    ranks = torchrun.size if (torchrun := find_torchrun()) else None
    if device != "cpu" and torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
        return Machine(memory, threads, gpu.total_memory, gpu.major >= 8, torch.cuda.device_count(), ranks)
    if device == "cuda" or (device == "auto" and require_gpu):
        asked = "engine.device is cuda" if device == "cuda" else "The pod was given a GPU"
        cause = "CUDA finds no usable GPU or driver" if torch.version.cuda else "this build of PyTorch has no CUDA"
        raise ModelError("DeviceUnavailable", f"{asked}, but {cause}. To run on the CPU, set engine.device to cpu.")
    if device == "auto" and _DRIVER_FILE.exists():
        advice = (
            "Check the driver's version with nvidia-smi, and CUDA_VISIBLE_DEVICES" if torch.version.cuda else _GET_CUDA
        )
        logger.warning(
            "This machine has an NVIDIA GPU that PyTorch %s cannot use, so the model runs on the CPU. %s.",
            torch.__version__,
            advice,
        )
    return Machine(memory, threads, launched_ranks=ranks)


def cgroup_memory(root: Path = Path("/")) -> int | None:
    limits = [
        _words(folder / name) for folder in _cgroups(root, "memory") for name in ("memory.max", "memory.limit_in_bytes")
    ]
    return min((int(words[0]) for words in limits if words and words[0].isdigit()), default=None)


def free_memory(root: Path = Path("/")) -> int:
    """What can be allocated now without a process being killed. Cached files count as free."""
    free = [psutil.virtual_memory().available]
    for folder in _cgroups(root, "memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        words = _words(folder / "memory.stat")
        stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
        if limit and limit[0].isdigit():
            free.append(int(limit[0]) - sum(stat.get(name, 0) for name in _UNRECLAIMABLE))
    return max(min(free), 0)


def cgroup_cpus(root: Path = Path("/")) -> int | None:
    """The quota in whole cores, rounded down, since a throttled thread stalls the others."""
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
