"""Chooses the container that a checkpoint is read as."""

from pathlib import Path

from hotseat_engine.loading.formats.checkpoint import Checkpoint
from hotseat_engine.loading.formats.huggingface import HuggingFaceFolder


def open_checkpoint(path: Path) -> Checkpoint:
    return HuggingFaceFolder(path)
