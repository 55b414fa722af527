"""Groups a model's layers by their state, and divides the KV cache's memory among the groups."""

import bisect
import sys
from collections.abc import Sequence
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from hotseat_engine.spec.state import PagedKV, blocks_for
from hotseat_kernels import BLOCK_SIZE


class CacheGroup(Struct, frozen=True, kw_only=True):
    """Layers with equal state. They share a pool of block numbers, and one block table for each sequence."""

    state: PagedKV
    """As one rank holds it."""
    layers: tuple[int, ...]
    block_bytes: tuple[int, ...]
    """For each pipeline stage, the size of one block in all the group's layers there."""
    num_blocks: int = 0


class CachePlan(Struct, frozen=True):
    groups: tuple[CacheGroup, ...]
    step_tokens: int
    """The most tokens that one step computes."""

    @classmethod
    def for_layers(cls, states: Sequence[PagedKV], stages: Sequence[range], item_bytes: int, step_tokens: int) -> Self:
        """The groups, with no blocks yet. `states` has an entry for each layer, and `stages` each stage's layers."""
        groups = []
        for state in dict.fromkeys(states):
            layers = tuple(layer for layer, other in enumerate(states) if other == state)
            sizes = tuple(state.block_bytes(item_bytes) * sum(layer in stage for layer in layers) for stage in stages)
            groups.append(CacheGroup(state=state, layers=layers, block_bytes=sizes))
        return cls(tuple(groups), step_tokens)

    @property
    def num_bytes(self) -> int:
        """On the rank that has the most."""
        by_group = ([size * group.num_blocks for size in group.block_bytes] for group in self.groups)
        return max(map(sum, zip(*by_group, strict=True)))

    def max_context(self, length: int) -> int:
        """The longest sequence, up to `length`, that every pool has room for."""
        short = (group for group in self.groups if group.num_blocks < group.state.max_blocks(length, self.step_tokens))
        return min((group.num_blocks * BLOCK_SIZE for group in short), default=length)

    def with_blocks(self, counts: Sequence[int]) -> Self:
        groups = (replace(group, num_blocks=count) for group, count in zip(self.groups, counts, strict=True))
        return replace(self, groups=tuple(groups))

    def for_one_sequence(self, length: int) -> Self:
        """The smallest pools that can run a sequence of `length` tokens."""
        return self.with_blocks([group.state.max_blocks(length, self.step_tokens) for group in self.groups])

    def for_full_batch(self, length: int, max_sequences: int) -> Self:
        """The pools that `grown_to` has made by the time that a sequence of `length` tokens fits.

        Sequences that are shorter than a window need as many blocks in one group as in another, so the pools are of
        one size. But a windowed pool gets no more than a full batch can use.
        """
        counts = [max(group.num_blocks for group in self.for_one_sequence(length).groups)] * len(self.groups)
        for index, group in enumerate(self.groups):
            if window := group.state.window:
                full_batch = max_sequences * (blocks_for(window) + 1) + blocks_for(self.step_tokens)
                counts[index] = min(counts[index], full_batch)
        return self.with_blocks(counts)

    def grown_to(self, num_bytes: int, length: int, max_sequences: int, max_blocks: int = sys.maxsize) -> Self:
        """The pools, enlarged as far as `num_bytes` allows: first to fit `length` tokens, then to `max_blocks` each."""
        wanted = [group.num_blocks for group in self.for_full_batch(length, max_sequences).groups]
        return self._grown_evenly(num_bytes, wanted)._grown_evenly(num_bytes, [max_blocks] * len(self.groups))

    def _grown_evenly(self, num_bytes: int, limits: Sequence[int]) -> Self:
        """Raises every pool toward one size, the largest that fits, and each no further than its limit."""

        def counts(size: int) -> list[int]:
            return [max(group.num_blocks, min(size, limit)) for group, limit in zip(self.groups, limits, strict=True)]

        sizes = range(1, min(max(limits), num_bytes) + 1)
        largest = bisect.bisect_right(sizes, num_bytes, key=lambda size: self.with_blocks(counts(size)).num_bytes)
        return self.with_blocks(counts(largest))
