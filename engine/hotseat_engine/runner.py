"""Owns the model and its KV cache, and turns the scheduler's chunks into logits."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotseat_engine.errors import ModelError
from hotseat_engine.models.checkpoint import Checkpoint
from hotseat_engine.models.decoder import Batch, Decoder
from hotseat_engine.prepared import OnProgress, Prepared
from hotseat_engine.scheduler import Chunk
from hotseat_kernels import BLOCK_SIZE
from hotseat_kernels.interface import Sequences
from hotseat_kernels.select import select_kernels

# In a step of more tokens than this, the Python between kernels no longer counts.
_MOST_RECORDED_ROWS = 64
_MOST_RECORDINGS = 128

Inputs = tuple[NDArray[np.int32], ...]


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
        self._decoder = Decoder(config, checkpoint, self.kernels, plan.max_model_len, plan.int8, on_loaded)
        self._caches = [
            self.kernels.new_cache(plan.num_blocks, config.kv_heads, config.head_size) for _ in range(config.layers)
        ]
        self._recordings: OrderedDict[tuple[int, ...], tuple[Tensor, Callable[[], None]]] = OrderedDict()
        # Every recording reads its inputs from the start of these.
        rows, table_width = _MOST_RECORDED_ROWS + 1, -(-plan.max_model_len // BLOCK_SIZE)
        self._fixed = [np.zeros(shape, np.int32) for shape in (*[rows] * 5, (rows, table_width), rows)]

    def run(self, chunks: Sequence[Chunk]) -> Tensor:
        """Rows of logits, valid until the next call.

        First come the positions that are scored, then the end of each sequence that a chunk reaches, then the guesses.
        """
        inputs = _lay_out(chunks)
        tokens, *_, tables, output_rows = inputs
        if not self.kernels.can_record or len(tokens) > _MOST_RECORDED_ROWS:
            return self._forward(inputs)
        shape = (len(tokens), len(tables), len(output_rows))
        fixed = tuple(array[: len(new)] for array, new in zip(self._fixed, inputs, strict=True))
        for array, new in zip(fixed, inputs, strict=True):
            array[..., : new.shape[-1]] = new
        if shape in self._recordings:
            self._recordings.move_to_end(shape)
            self._recordings[shape][1]()
        else:
            self._recordings[shape] = self.kernels.record(lambda: self._forward(fixed))
        if len(self._recordings) > _MOST_RECORDINGS:
            self._recordings.popitem(last=False)
        return self._recordings[shape][0]

    def _forward(self, inputs: Inputs) -> Tensor:
        # On a CPU these share the arrays' memory.
        tensors = (torch.from_numpy(each).to(self.kernels.device) for each in inputs)
        tokens, positions, slots, starts, lengths, tables, output_rows = tensors
        sequences = Sequences(starts, lengths, tables, int(np.diff(inputs[3]).max()))
        return self._decoder.forward(Batch(tokens, positions, slots, sequences, output_rows), self._caches)


def _lay_out(chunks: Sequence[Chunk]) -> Inputs:
    """The chunks' tokens end to end, and what else a Batch has."""
    tokens, positions, slots, starts, lengths, scored, ends, guessed = (list[int]() for _ in range(8))
    tables = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), np.int32)
    for table, chunk in zip(tables, chunks, strict=True):
        blocks, first = chunk.blocks, len(tokens)
        table[: len(blocks)] = blocks
        tokens += chunk.tokens
        scored += [first + position - chunk.start for position in chunk.scored]
        ends += [len(tokens) - 1] * chunk.is_last
        guessed += range(len(tokens), len(tokens) + len(chunk.guess))
        tokens += chunk.guess
        own = range(chunk.start, chunk.start + len(tokens) - first)
        positions += own
        slots += [blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE for position in own]
        starts.append(first)
        lengths.append(own.stop)
    lists = (tokens, positions, slots, [*starts, len(tokens)], lengths)
    return *(np.array(each, np.int32) for each in lists), tables, np.array(scored + ends + guessed, np.int32)
