"""A checkpoint's files: which they are, and the tensors in them as they are stored."""

import functools
import json
import math
import mmap
import zipfile
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hotseat_engine.api.errors import ModelError, one_line

SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_DTYPES: Mapping[str, torch.dtype] = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I32": torch.int32,
    "I64": torch.int64,
}


@dataclass(frozen=True, slots=True)
class Stored:
    name: str
    shape: tuple[int, ...]
    dtype: str
    """As safetensors names it."""
    view: Callable[[], Tensor]
    """Maps the tensor, and reads none of it. The mapping ends with the view, so loading holds no weight twice."""


def read_json(path: Path) -> dict[str, Any]:
    """One of a checkpoint's JSON files."""
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError("BadConfig", f"{path} cannot be read: {one_line(error)}.") from None
    if not isinstance(fields, dict):
        raise ModelError("BadConfig", f"{path} must hold a JSON object.")
    return fields


def weight_names(source: object, present: Container[str], folder: Path, allow_pickle: bool) -> list[str]:
    """The files that hold the weights, of those that `source` has. Any index is in `folder`."""
    for single, index in (SAFETENSORS, PICKLES):
        if single not in present and index not in present:
            continue
        names = [single] if single in present else _shard_names(folder / index)
        if not allow_pickle and not all(name.endswith(".safetensors") for name in names):
            advice = "If you trust it, set model.allowPickle or --allow-pickle."
            raise ModelError("BadWeights", f"{source} has only pickled weights, and no safetensors. {advice}")
        return names
    raise ModelError("BadWeights", f"{source} has no {' or '.join(SAFETENSORS)}, and no {PICKLES[0]}.")


def weight_files(folder: Path, allow_pickle: bool) -> list[Path]:
    present = {name for name in SAFETENSORS + PICKLES if (folder / name).exists()}
    return [folder / name for name in weight_names(folder, present, folder, allow_pickle)]


def stored_tensors(path: Path) -> list[Stored]:
    try:
        with path.open("rb") as raw:
            start = raw.read(32)
        if start.startswith(b"version https://git-lfs"):
            raise ModelError("BadWeights", f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        return _safetensors(path) if path.suffix == ".safetensors" else _pickled(path)
    except OSError as error:
        raise ModelError("BadWeights", f"The weights file {path} cannot be read: {error.strerror or error}.") from None
    except SafetensorError as error:
        raise ModelError(
            "BadWeights", f"The weights file {path} is truncated or corrupt ({one_line(error)})."
        ) from None


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ModelError("BadWeights", f"{index} has no weight_map from tensors to files.")
    return sorted(set(weight_map.values()))


def _safetensors(path: Path) -> list[Stored]:
    # The library checks the header. But it would parse it again for each mapping, and a mixture has 50,000 tensors.
    # For torch it would map the file as writable, which the kernel refuses if that is larger than the memory.
    with safe_open(path, "numpy"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()
    header.pop("__metadata__", None)
    return [
        Stored(name, tuple(entry["shape"]), entry["dtype"], functools.partial(_map, path, data, entry))
        for name, entry in header.items()
    ]


def _map(path: Path, data: int, entry: Mapping[str, Any]) -> Tensor:
    start, end = (data + offset for offset in entry["data_offsets"])
    lead = start % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), lead + end - start, access=mmap.ACCESS_COPY, offset=start - lead)
    dtype, shape = _DTYPES[entry["dtype"]], entry["shape"]
    flat = torch.frombuffer(mapped, dtype=torch.uint8, count=math.prod(shape) * dtype.itemsize, offset=lead)
    # Old files do not align their tensors, and vector code may count on it.
    return (flat.clone() if lead % dtype.itemsize else flat).view(dtype).view(shape)


def _pickled(path: Path) -> list[Stored]:
    def load(device: str) -> Any:
        return torch.load(path, device, weights_only=True, mmap=zipfile.is_zipfile(path))

    def view(name: str) -> Tensor:
        tensor: Tensor = loaded()[name]
        return tensor.detach()

    loaded = functools.cache(lambda: load("cpu"))
    names = {dtype: name for name, dtype in _DTYPES.items()}
    try:
        return [
            Stored(name, tuple(tensor.shape), names.get(tensor.dtype, str(tensor.dtype)), functools.partial(view, name))
            for name, tensor in load("meta").items()
        ]
    except Exception as error:  # unpickling can raise anything
        problem = f"is corrupt, or holds more than tensors ({type(error).__name__})"
        raise ModelError("BadWeights", f"The weights file {path} {problem}.") from None
