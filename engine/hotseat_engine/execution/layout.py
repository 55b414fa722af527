"""A step as flat lists, and those as one array, so that one copy takes all of it to a device."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from hotseat_engine.scheduling.scheduler import Chunk
from hotseat_kernels import BLOCK_SIZE


class Shape(NamedTuple):
    """All that the host knows of a step when it launches kernels."""

    tokens: int
    sequences: int
    outputs: int
    max_query_len: int

    def fields(self) -> Iterator[tuple[str, int, int]]:
        """The lists of a Step that start its array: each one's name, its length, and what pads it."""
        yield from (("tokens", self.tokens, 0), ("positions", self.tokens, 0), ("slots", self.tokens, -1))
        yield from (("adapters", self.tokens, -1), ("output_adapters", self.outputs, -1))
        yield from (("output_rows", self.outputs, 0), ("context_lens", self.sequences, 0))
        yield from (("block_starts", self.sequences, 0), ("query_starts", self.sequences + 1, 0))

    def size(self) -> int:
        return sum(length for _, length, _ in self.fields())


class Step(Struct, tag=True, array_like=True):
    """Plain data, which every rank gets. Batch and Sequences say what most of it means."""

    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    adapters: list[int] = []
    output_rows: list[int] = []
    output_adapters: list[int] = []
    query_starts: list[int] = []
    context_lens: list[int] = []
    block_starts: list[int] = []
    blocks: list[int] = []
    pending_rows: list[int] = []
    """Tokens that only the device knows yet."""
    pending_sources: list[int] = []
    """Where each is among those that the step before sampled."""
    soft: list[tuple[int, int, int, int]] = []
    """A first row, a soft prompt's number, and the start and the end of its part that goes there."""

    def shape(self) -> Shape:
        longest = max(end - start for start, end in itertools.pairwise(self.query_starts))
        return Shape(len(self.tokens), len(self.context_lens), len(self.output_rows), longest)

    def pack(self, shape: Shape) -> NDArray[np.int32]:
        """The shape's fields, padded to it. The blocks follow, and last the two lists of what is pending."""
        numbers: list[int] = []
        for name, length, filler in shape.fields():
            own = getattr(self, name)
            numbers += own
            numbers += [len(self.tokens) if name == "query_starts" else filler] * (length - len(own))
        return np.array(numbers + self.blocks + self.pending_rows + self.pending_sources, np.int32)


def lay_out(chunks: Sequence[Chunk], vocab_size: int, far_start: int) -> Step:
    """The chunks' tokens end to end. `far_start` is where the RoPE table has the angles of long sequences.

    The outputs are the positions that are scored, then the end of each sequence that a chunk reaches, then the guesses.
    """
    step = Step()
    tokens, scored, ends, guessed = step.tokens, list[int](), list[int](), list[int]()
    for chunk in chunks:
        blocks, first = chunk.blocks, len(tokens)
        tokens += chunk.tokens
        if chunk.tokens[0] >= vocab_size:
            count = sum(token >= vocab_size for token in chunk.tokens)
            tokens[first : first + count] = [0] * count
            step.soft.append((first, chunk.adapter, chunk.start, chunk.start + count))
        if chunk.pending is not None:
            step.pending_rows.append(len(tokens) - 1)
            step.pending_sources.append(chunk.pending)
        scored += [first + position - chunk.start for position in chunk.scored]
        ends += [len(tokens) - 1] * chunk.is_last
        guessed += range(len(tokens), len(tokens) + len(chunk.guess))
        tokens += chunk.guess
        own = range(chunk.start, chunk.start + len(tokens) - first)
        step.positions += range(far_start + own.start, far_start + own.stop) if chunk.far else own
        step.slots += [blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE for position in own]
        step.adapters += [chunk.adapter] * len(own)
        step.query_starts.append(first)
        step.context_lens.append(own.stop)
        step.block_starts.append(len(step.blocks))
        step.blocks += blocks
    step.query_starts.append(len(tokens))
    step.output_rows = scored + ends + guessed
    step.output_adapters = [step.adapters[row] for row in step.output_rows]
    return step
