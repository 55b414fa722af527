"""Embedding models for tests."""

from pathlib import Path

from tests.support.models import write_tiny

MINI = "sentence-transformers/all-MiniLM-L6-v2"


def write_tiny_embedder(folder: Path, seed=0):
    """A small random Llama that pools by its last token, and does not normalise."""
    write_tiny(folder, seed=seed)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    (folder / "modules.json").write_text(
        '[{"type": "sentence_transformers.models.Transformer", "path": ""},'
        ' {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]'
    )
    return folder
