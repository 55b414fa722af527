"""The one interface through which a checkpoint is read, whatever its container."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_engine.loading.placeholders import is_present
from hotseat_engine.spec.config import Dtype

FLOAT_DTYPES: Mapping[str, Dtype] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    """As its file has it."""
    shape: tuple[int, ...]
    dtype: str
    """As safetensors names it."""
    view: Callable[..., Tensor]
    """Maps the tensor, or the one `index` of its first dimension, and reads none of it. The mapping ends with the view,
    so loading holds no weight twice."""


Tensors = Mapping[str, StoredTensor]
"""By their standard names, which are those that weight specs use."""


class Checkpoint(ABC):
    """Making one reads nothing. Its methods raise ModelError for what is missing or damaged."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    @abstractmethod
    def config_file(self) -> Path:
        """The file that errors in the config should name."""

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """The fields of the model's configuration, as `transformers` names them."""

    @abstractmethod
    def tokenizer_folder(self) -> Path:
        """A folder from which `transformers` can load the tokenizer."""

    @abstractmethod
    def weight_files(self, allow_pickle: bool) -> list[Path]: ...

    @abstractmethod
    def tensors(self, allow_pickle: bool) -> list[tuple[str, StoredTensor]]:
        """Each tensor with its standard name. Only the files' headers are read."""

    def has_file(self, name: str) -> bool:
        return (self.path / name).exists()

    def settings(self, *names: str) -> dict[str, Any]:
        """The fields of the first of these JSON files that the checkpoint has, or none."""
        return next((read_json(self.path / name) for name in names if self.has_file(name)), {})


def read_json(path: Path) -> dict[str, Any]:
    is_present(path, "BadConfig")
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError("BadConfig", f"{path} cannot be read: {one_line(error)}.") from None
    if not isinstance(fields, dict):
        raise ModelError("BadConfig", f"{path} must hold a JSON object.")
    return fields


def find_tensor(
    tensors: Tensors, name: str, shape: tuple[int, ...] | None, dtypes: Sequence[str] = tuple(FLOAT_DTYPES)
) -> StoredTensor:
    """Raises ModelError unless the tensor is there, with one of these types and, if one is given, this shape."""
    if (tensor := tensors.get(name)) is None:
        raise ModelError("BadWeights", f"The weights lack the tensor {name}.")
    if tensor.dtype not in dtypes:
        wanted = "a 16- or 32-bit float" if dtypes[0] in FLOAT_DTYPES else dtypes[0]
        raise ModelError("UnsupportedModel", f"The tensor {name} is {tensor.dtype}, not {wanted}.")
    if shape is None or tensor.shape == shape:
        return tensor
    # A convolution is stored as [channels, 1, width], and a scalar with one axis or none.
    if squeezed(tensor.shape) != squeezed(shape):
        found = f"{tensor.name} is {list(tensor.shape)}"
        raise ModelError("BadWeights", f"The weights do not fit config.json, which needs {list(shape)}: {found}.")
    return StoredTensor(tensor.name, shape, tensor.dtype, lambda: tensor.view().reshape(shape))


def squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
