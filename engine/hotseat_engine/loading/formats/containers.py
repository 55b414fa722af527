"""The table of containers."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from pathlib import Path

from hotseat_engine.loading.formats.checkpoint import Checkpoint
from hotseat_engine.loading.formats.huggingface import HuggingFaceFolder

_CONTAINERS: Sequence[tuple[str, Callable[[Path], Checkpoint]]] = (("*", HuggingFaceFolder),)
"""The first row whose pattern matches a checkpoint's path opens it."""


def open_checkpoint(path: Path) -> Checkpoint:
    return next(container(path) for pattern, container in _CONTAINERS if fnmatch(path.name, pattern))
