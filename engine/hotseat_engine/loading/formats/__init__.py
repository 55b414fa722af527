"""How checkpoints are stored. It may know no family and no kind of layer.

A container implements `Checkpoint`, and `open_checkpoint` chooses it. A quantized format implements
`base.StoredWeight`, and a maker's settings are read in `makers`. Both have a row in `quantization`.
"""

from pathlib import Path

from hotseat_engine.loading.formats.checkpoint import Checkpoint
from hotseat_engine.loading.formats.huggingface import HuggingFaceFolder


def open_checkpoint(path: Path) -> Checkpoint:
    return HuggingFaceFolder(path)
