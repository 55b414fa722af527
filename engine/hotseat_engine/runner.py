"""Owns the model and its KV cache, and turns the scheduler's chunks into logits."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hotseat_engine.errors import ModelError
from hotseat_engine.models.checkpoint import Checkpoint
from hotseat_engine.models.decoder import Batch, Decoder
from hotseat_engine.prepared import OnProgress, Prepared
from hotseat_engine.scheduler import Chunk
from hotseat_kernels import BLOCK_SIZE
from hotseat_kernels.interface import Sequences
from hotseat_kernels.select import select_kernels


class Runner:
    def __init__(self, prepared: Prepared, on_progress: OnProgress) -> None:
        config, plan = prepared.config, prepared.plan
        dtype: torch.dtype = getattr(torch, plan.dtype)
        try:
            self.kernels = select_kernels(plan.backend, torch.device(plan.device), dtype, plan.threads)
        except ValueError as error:
            raise ModelError("DeviceUnavailable", f"engine.backend cannot be used: {error}.") from None
        loaded, total = 0, config.num_parameters()

        def on_loaded(count: int) -> None:
            nonlocal loaded
            loaded += count
            on_progress("Loading", loaded * dtype.itemsize, total * dtype.itemsize)

        checkpoint = Checkpoint(Path(prepared.folder), config)
        self._decoder = Decoder(config, checkpoint, self.kernels, plan.max_model_len, on_loaded)
        self._caches = [
            self.kernels.new_cache(plan.num_blocks, config.kv_heads, config.head_size) for _ in range(config.layers)
        ]

    def run(self, chunks: Sequence[Chunk]) -> Tensor:
        """A row of logits for each position that is scored, and after those, one for each chunk that is last."""
        return self._decoder.forward(self._batch(chunks), self._caches)

    def _batch(self, chunks: Sequence[Chunk]) -> Batch:
        counts = np.array([len(chunk.tokens) for chunk in chunks])
        starts = np.array([chunk.start for chunk in chunks])
        ends = counts.cumsum()
        tables = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), np.int32)
        for table, chunk in zip(tables, chunks, strict=True):
            table[: len(chunk.blocks)] = chunk.blocks
        owners = np.repeat(np.arange(len(chunks)), counts)
        offsets = starts - (ends - counts)
        positions = np.arange(ends[-1]) + offsets[owners]
        scored = [position - offsets[index] for index, chunk in enumerate(chunks) for position in chunk.scored]

        def tensor(values: object) -> Tensor:
            return torch.from_numpy(np.asarray(values, np.int32)).to(self.kernels.device)

        return Batch(
            tokens=tensor([token for chunk in chunks for token in chunk.tokens]),
            positions=tensor(positions),
            slots=tensor(tables[owners, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE),
            sequences=Sequences(tensor([0, *ends]), tensor(starts + counts), tensor(tables), int(counts.max())),
            output_rows=tensor([*scored, *(ends - 1)[[chunk.is_last for chunk in chunks]]]),
        )
