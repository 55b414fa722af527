"""A step as flat lists, and those as one array, so that one copy takes all of it to a device."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from hotseat_engine.scheduling.sequence import NO_STATE, Chunk
from hotseat_engine.spec.cache_plan import CachePlan
from hotseat_kernels import BLOCK_SIZE


class Shape(NamedTuple):
    """All that the host knows of a step when it launches kernels."""

    tokens: int
    sequences: int
    outputs: int
    max_query_len: int

    def lengths(self, num_groups: int) -> dict[str, int]:
        """The lists of a Step that start its array, with their padded lengths. The block tables follow them."""
        return {
            "tokens": self.tokens,
            "positions": self.tokens,
            "adapters": self.tokens,
            "output_rows": self.outputs,
            "output_adapters": self.outputs,
            "context_lens": self.sequences,
            "query_starts": self.sequences + 1,
            "slots": self.tokens * num_groups,
            "block_starts": self.sequences * num_groups,
        }


class Step(Struct, tag=True, array_like=True):
    """Plain data, which every rank gets. Batch and Sequences say what most of it means."""

    slots: list[list[int]]
    """A list for each cache group, as in block_starts. The recurrent group has its targets and its sources there."""
    block_starts: list[list[int]]
    tokens: list[int] = []
    positions: list[int] = []
    adapters: list[int] = []
    output_rows: list[int] = []
    output_adapters: list[int] = []
    query_starts: list[int] = []
    context_lens: list[int] = []
    blocks: list[int] = []
    """The block tables of all sequences in all groups, end to end."""
    pending_rows: list[int] = []
    """The rows whose tokens the step in flight is sampling, so that only the device knows them."""
    pending_sources: list[int] = []
    """Where each of those tokens is among that step's samples."""
    soft_prompts: list[tuple[int, int, int, int]] = []
    """A first row, a soft prompt's number, and the start and the end of its part that goes there."""
    has_states: bool = False
    """The last cache group is the recurrent one."""

    def shape(self) -> Shape:
        longest = max(end - start for start, end in itertools.pairwise(self.query_starts))
        return Shape(len(self.tokens), len(self.context_lens), len(self.output_rows), longest)

    def pack(self, shape: Shape) -> NDArray[np.int32]:
        """The lists that `shape.lengths` names, padded. The blocks follow, and last the two lists of pending tokens."""
        fillers = {"adapters": -1, "output_adapters": -1, "slots": -1, "query_starts": len(self.tokens)}
        numbers: list[int] = []
        for name, length in shape.lengths(1).items():
            for own in getattr(self, name) if name in ("slots", "block_starts") else [getattr(self, name)]:
                numbers += own
                is_sources = self.has_states and own is self.block_starts[-1]
                numbers += [NO_STATE if is_sources else fillers.get(name, 0)] * (length - len(own))
        return np.array(numbers + self.blocks + self.pending_rows + self.pending_sources, np.int32)


def lay_out(chunks: Sequence[Chunk], vocab_size: int, long_rope_start: int = 0) -> Step:
    """The chunks' tokens end to end. The RoPE table has the angles of long sequences from `long_rope_start` on.

    The outputs are all the positions that are scored, and then all that are sampled, each in the chunks' order.
    """
    step = Step(slots=[[] for _ in chunks[0].blocks], block_starts=[[] for _ in chunks[0].blocks])
    tokens, scored, sampled = step.tokens, list[int](), list[int]()
    for chunk in chunks:
        first = len(tokens)
        tokens += chunk.tokens
        # A soft prompt's tokens are numbered on from the vocabulary's, and have no row in the embedding table.
        if chunk.tokens[0] >= vocab_size:
            count = sum(token >= vocab_size for token in chunk.tokens)
            tokens[first : first + count] = [0] * count
            step.soft_prompts.append((first, chunk.adapter, chunk.start, chunk.start + count))
        if chunk.pending is not None:
            step.pending_rows.append(len(tokens) - 1)
            step.pending_sources.append(chunk.pending)
        scored += [first + position - chunk.start for position in chunk.scored]
        sampled += range(len(tokens) - chunk.num_sampled, len(tokens))
        own = range(chunk.start, chunk.start + len(chunk.tokens))
        step.positions += range(long_rope_start + own.start, long_rope_start + own.stop) if chunk.long_rope else own
        step.adapters += [chunk.adapter] * len(own)
        step.query_starts.append(first)
        step.context_lens.append(own.stop)
        for blocks, slots, block_starts in zip(chunk.blocks, step.slots, step.block_starts, strict=True):
            slots.extend([blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE for position in own])
            block_starts.append(len(step.blocks))
            step.blocks += blocks
    step.query_starts.append(len(tokens))
    if chunks[0].state_source is not None:
        _add_states(step, chunks)
    step.output_rows = scored + sampled
    step.output_adapters = [step.adapters[row] for row in step.output_rows]
    return step


def _add_states(step: Step, chunks: Sequence[Chunk]) -> None:
    sources, targets = [], [NO_STATE] * len(step.tokens)
    for chunk, first in zip(chunks, step.query_starts, strict=False):
        assert chunk.state_source is not None
        sources.append(chunk.state_source)
        for index, slot in chunk.state_targets.items():
            targets[first + index] = slot
    step.block_starts.append(sources)
    step.slots.append(targets)
    step.has_states = True


def dummy_step(num_tokens: int, num_outputs: int, cache: CachePlan, adapter: int = -1) -> Step:
    """A step for warming up and measuring. It stores nothing, and its sequences read whatever the first block holds."""
    starts = [*range(0, num_tokens, BLOCK_SIZE), num_tokens]
    lengths = [end - start for start, end in itertools.pairwise(starts)]
    has_states = cache.recurrent is not None
    return Step(
        slots=[[-1] * num_tokens] * cache.num_groups,
        block_starts=[[0] * len(lengths)] * len(cache.groups) + [[NO_STATE] * len(lengths)] * has_states,
        tokens=[0] * num_tokens,
        positions=[0] * num_tokens,
        adapters=[adapter] * num_tokens,
        output_rows=[0] * num_outputs,
        output_adapters=[adapter] * num_outputs,
        query_starts=starts,
        context_lens=lengths,
        blocks=[0],
        has_states=has_states,
    )
