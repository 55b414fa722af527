"""Lists the tensors in a safetensors file or a pickle, and maps them on demand."""

import functools
import json
import math
import mmap
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_engine.loading.formats.checkpoint import StoredTensor
from hotseat_engine.loading.placeholders import is_present

_DTYPES: Mapping[str, torch.dtype] = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}
_MAPS = ContextVar("maps", default=True)


@contextmanager
def without_mapping() -> Iterator[None]:
    """Copies each tensor out of its safetensors file. That is slower, but a truncated file cannot end the process."""
    token = _MAPS.set(False)
    try:
        yield
    finally:
        _MAPS.reset(token)


def read_tensors(path: Path) -> list[StoredTensor]:
    try:
        is_present(path, "BadWeights")
        # Python says why a file cannot be opened, where the libraries may give a wrong cause.
        path.open("rb").close()
        return _safetensors(path) if path.suffix == ".safetensors" else _pickled(path)
    except OSError as error:
        raise ModelError("BadWeights", f"The weights file {path} cannot be read: {error.strerror or error}.") from None
    except SafetensorError as error:
        problem = f"The weights file {path} is truncated or corrupt ({one_line(error)})."
        raise ModelError("BadWeights", problem) from None


def _safetensors(path: Path) -> list[StoredTensor]:
    # The library only checks the header. It would parse that again for each mapping, and a mixture has 50,000 tensors.
    # It opens the file for numpy, since for torch it maps all of it as writable, which fails if memory is smaller.
    with safe_open(path, "numpy"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()
    header.pop("__metadata__", None)
    return [
        StoredTensor(name, tuple(entry["shape"]), entry["dtype"], functools.partial(_map, path, data, entry))
        for name, entry in header.items()
    ]


def _map(path: Path, data: int, entry: Mapping[str, Any], index: int | None = None) -> Tensor:
    dtype, shape = _DTYPES[entry["dtype"]], entry["shape"] if index is None else entry["shape"][1:]
    size = math.prod(shape) * dtype.itemsize
    start = data + entry["data_offsets"][0] + (index or 0) * size
    with path.open("rb") as file:
        if not _MAPS.get():
            file.seek(start)
            flat = torch.empty(size, dtype=torch.uint8)
            if file.readinto(flat.numpy().data) < size:
                raise ModelError("BadWeights", f"The weights file {path} is truncated.")
            return flat.view(dtype).view(shape)
        lead = start % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(file.fileno(), lead + size, access=mmap.ACCESS_COPY, offset=start - lead)
    flat = torch.frombuffer(mapped, dtype=torch.uint8, count=size, offset=lead)
    # Old files do not align their tensors, and vector instructions may count on alignment.
    return (flat.clone() if lead % dtype.itemsize else flat).view(dtype).view(shape)


def _pickled(path: Path) -> list[StoredTensor]:
    @functools.cache
    def load(device: str) -> Any:
        return torch.load(path, device, weights_only=True, mmap=zipfile.is_zipfile(path))

    def view(name: str, index: int | None = None) -> Tensor:
        tensor: Tensor = load("cpu")[name]
        return (tensor if index is None else tensor[index]).detach()

    names = {dtype: name for name, dtype in _DTYPES.items()}
    try:
        return [
            StoredTensor(name, tuple(each.shape), names.get(each.dtype, str(each.dtype)), functools.partial(view, name))
            for name, each in load("meta").items()
        ]
    except Exception as error:  # unpickling can raise anything
        problem = f"is corrupt, or holds more than tensors ({type(error).__name__})"
        raise ModelError("BadWeights", f"The weights file {path} {problem}.") from None
