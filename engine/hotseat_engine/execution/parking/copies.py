"""Where parked bytes are kept: a GPU's in pinned memory, and a CPU's in a file, whose pages the kernel can reclaim."""

import contextlib
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import psutil
import torch
from torch import Tensor

from hotseat_engine.api.errors import ModelError, need_text, one_line, size_text
from hotseat_engine.loading.sources.disk import explaining_disk_errors

# Torch rounds pinned memory up to a power of two, so a copy is made of slabs that have such a size already.
_SLAB_BYTES = 64 << 20
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")


class HostCopy(Protocol):
    """Room for a number of bytes. The tensors that are copied to it and from it are flat uint8."""

    def write(self, offset: int, source: Tensor) -> None: ...

    def finish(self) -> None:
        """Call it after the last write."""

    def read(self, offset: int, target: Tensor) -> None: ...


class PinnedCopy:
    """Its copies are queued on the GPU's current stream, so the bus stays busy while the host allocates."""

    def __init__(self, size: int, device: torch.device) -> None:
        lengths = (min(_SLAB_BYTES, size - start) for start in range(0, size, _SLAB_BYTES))
        try:
            self._slabs = [torch.empty(each, dtype=torch.uint8, pin_memory=device.type == "cuda") for each in lengths]
        except RuntimeError as error:
            problem = f"Parking needs {need_text(size)} of pinned host memory, and cannot have it: {one_line(error)}."
            raise ModelError("OutOfMemory", problem) from None

    def write(self, offset: int, source: Tensor) -> None:
        for on_host, on_device in self._pairs(offset, source):
            on_host.copy_(on_device, non_blocking=True)

    def finish(self) -> None:
        """The stream keeps the copies in order, so there is nothing to wait for."""

    def read(self, offset: int, target: Tensor) -> None:
        for on_host, on_device in self._pairs(offset, target):
            on_device.copy_(on_host, non_blocking=True)

    def _pairs(self, offset: int, tensor: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        done = 0
        while done < len(tensor):
            index, start = divmod(offset + done, _SLAB_BYTES)
            part = self._slabs[index][start : start + len(tensor) - done]
            yield part, tensor[done : done + len(part)]
            done += len(part)


class FileCopy:
    """The file has no name, so the system frees it with this object or with the process. It can grow past `size`."""

    def __init__(self, size: int) -> None:
        folder = _folder_on_disk()
        self._place = f"The folder for parked models, {folder},"
        self._sync_error: OSError | None = None
        with self.explaining_errors():
            # Writing until the disk is full would make other programs fail too.
            if size > (free := shutil.disk_usage(folder).free):
                problem = f"Parking needs {need_text(size)} in {folder}, whose disk has {size_text(free)} free."
                raise ModelError("DiskFull", f"{problem} Make room, or set TMPDIR to a folder on another disk.")
            with tempfile.TemporaryFile(dir=folder) as file:
                self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)

    def write(self, offset: int, source: Tensor) -> None:
        data, done = source.numpy().data, 0
        with self.explaining_errors():
            while done < len(data):
                done += os.pwrite(self.descriptor, data[done:], offset + done)

    def finish(self) -> None:
        """Only pages that are on the disk can be reclaimed. They go there in the background, since a model waits."""
        threading.Thread(target=self._sync, name="parking-sync", daemon=True).start()

    def read(self, offset: int, target: Tensor) -> None:
        data, done = target.numpy().data, 0
        with self.explaining_errors():
            while done < len(data):
                if not (count := os.preadv(self.descriptor, [data[done:]], offset + done)):
                    raise OSError("a parked model's file was cut short")
                done += count

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Raises ModelError for an OSError, and also if some of the file could not be put on the disk."""
        with explaining_disk_errors(self._place):
            if self._sync_error is not None:
                raise self._sync_error
            yield

    def _sync(self) -> None:
        try:
            os.fsync(self.descriptor)
        except OSError as error:
            self._sync_error = error


def _folder_on_disk() -> Path:
    """The folder for temporary files, or /var/tmp if that one is in memory, where a file would free nothing."""
    kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    temporary = Path(tempfile.gettempdir()).resolve()
    for folder in (temporary, Path("/var/tmp").resolve()):
        kind = next((kinds[each] for each in (folder, *folder.parents) if each in kinds), None)
        if kind not in _MEMORY_FILE_SYSTEMS and os.access(folder, os.W_OK):
            return folder
    problem = f"Parking would free nothing, since {temporary} is in memory. Set TMPDIR to a folder on a disk."
    raise ModelError("FileSystemError", problem)
