"""Reads a folder of safetensors files, sharded or not, as the weights that the decoder asks for."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hotseat_engine.errors import ModelError, one_line
from hotseat_engine.models.config import DecoderConfig, Dtype
from hotseat_engine.models.families import FAMILIES, read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_DTYPES: Mapping[str, Dtype] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class _Stored:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ModelError("BadWeights", f"{index} has no weight_map from tensors to files.")
    return sorted(set(weight_map.values()))


def weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if (folder / INDEX_FILE).exists():
        return [folder / name for name in shard_names(folder / INDEX_FILE)]
    raise ModelError("BadWeights", f"{folder} has no {SINGLE_FILE} or {INDEX_FILE}. Only safetensors weights load.")


class Checkpoint:
    """Making one reads only the files' headers, and raises ModelError unless they fit the config."""

    def __init__(self, folder: Path, config: DecoderConfig) -> None:
        self._family = FAMILIES[config.family]
        self.files = weight_files(folder)
        self._stored = {
            tensor.name.removeprefix(self._family.prefix): tensor for file in self.files for tensor in _header(file)
        }
        # A head of its own counts even if the config says that it is tied, as in transformers. Fine-tunes have them.
        if self._stored_names("head.weight")[0] in self._stored:
            config = msgspec.structs.replace(config, tied_head=False)
        self.config = config
        self._parts = {name: self._find(name, shape) for name, shape in config.weight_shapes().items()}
        # Serving only the first layers would give fluent nonsense.
        if (extra := self._stored_names(f"{config.layers}.mlp_norm.weight")[0]) in self._stored:
            raise ModelError("BadWeights", f"The weights have {extra}, but config.json says {config.layers} layers.")

    @property
    def dtype(self) -> Dtype:
        return _DTYPES[self._parts["0.qkv.weight"][0].dtype]

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def read(self, name: str) -> Tensor:
        """The weight on the CPU. It may be a view of the file, so copy what is to be kept."""
        parts = []
        for stored in self._parts[name]:
            # A file is mapped only while its tensor lives, so loading never holds the weights twice.
            with safe_open(stored.file, "pt") as file:
                tensor = file.get_tensor(stored.name)
            parts.append(tensor.T if self._is_transposed(name, stored) else tensor)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _stored_names(self, name: str) -> list[str]:
        *layer, module, kind = name.split(".")
        return [f"{part.format(*layer)}.{kind}" for part in self._family.modules[module]]

    def _is_transposed(self, name: str, stored: _Stored) -> bool:
        return self._family.transposed and name[0].isdigit() and len(stored.shape) == 2

    def _find(self, name: str, expected: tuple[int, ...]) -> list[_Stored]:
        parts = []
        for stored_name in self._stored_names(name):
            if stored_name not in self._stored:
                raise ModelError("BadWeights", f"The weights lack the tensor {stored_name}.")
            parts.append(self._stored[stored_name])
            if parts[-1].dtype not in _DTYPES:
                raise ModelError(
                    "UnsupportedModel", f"The tensor {stored_name} is {parts[-1].dtype}, not a 16- or 32-bit float."
                )
        shapes = [part.shape[::-1] if self._is_transposed(name, part) else part.shape for part in parts]
        if any(not shape or shape[1:] != expected[1:] for shape in shapes) or sum(s[0] for s in shapes) != expected[0]:
            found = " and ".join(f"{part.name} is {list(shape)}" for part, shape in zip(parts, shapes, strict=True))
            raise ModelError(
                "BadWeights", f"The weights do not fit config.json, which needs {list(expected)}: {found}."
            )
        return parts


def _header(path: Path) -> list[_Stored]:
    try:
        with path.open("rb") as raw:
            start = raw.read(32)
        if start.startswith(b"version https://git-lfs"):
            raise ModelError("BadWeights", f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            return [_Stored(path, name, tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()]
    except OSError as error:
        raise ModelError("BadWeights", f"The weights file {path} cannot be read: {error.strerror or error}.") from None
    except SafetensorError as error:
        raise ModelError(
            "BadWeights", f"The weights file {path} is truncated or corrupt ({one_line(error)})."
        ) from None
