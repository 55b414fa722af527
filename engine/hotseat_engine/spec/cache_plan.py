"""Groups a model's layers by their state, and divides the cache's memory among the groups."""

import bisect
import sys
from collections.abc import Sequence
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from hotseat_engine.spec.state import LayerState, PagedKV, RecurrentState, SharedKV, blocks_for
from hotseat_kernels import BLOCK_SIZE

# A sequence that resumes from a cached state reads one slot and writes another.
_MIN_SLOTS = 2
# A cache whose size is not set has no more slots than these, besides some for each sequence.
_SPARE_SLOTS = 16
_SLOTS_PER_SEQUENCE = 4


class CacheGroup(Struct, frozen=True, kw_only=True):
    """Layers with equal keys and values. They share a pool of block numbers, and one block table for each sequence."""

    state: PagedKV
    """As one rank holds it."""
    layers: tuple[int, ...]
    block_bytes: tuple[int, ...]
    """For each pipeline stage, the size of one block in all the group's layers there."""
    num_blocks: int = 0


class RecurrentGroup(Struct, frozen=True, kw_only=True):
    """All recurrent layers. They need their states at the same positions, so they share a pool of slot numbers."""

    states: dict[int, RecurrentState]
    """By layer, as one rank holds them."""
    slot_bytes: tuple[int, ...]
    """For each pipeline stage, the size of one slot in all the group's layers there."""
    num_slots: int = 0

    @property
    def max_sequences(self) -> int:
        """Each running sequence has a slot. A quarter is kept from them, or a busy server would get no prefix hits."""
        return self.num_slots - max(self.num_slots // 4, 1)


class CachePlan(Struct, frozen=True):
    groups: tuple[CacheGroup, ...]
    step_tokens: int
    """The most tokens that one step computes."""
    recurrent: RecurrentGroup | None = None
    """In a step, it is numbered after the other groups."""
    shared: dict[int, int] = {}
    """For each layer that has no cache of its own, the earlier layer whose cache it gets."""

    @classmethod
    def for_layers(
        cls, states: Sequence[LayerState | None], stages: Sequence[range], item_bytes: int, step_tokens: int
    ) -> Self:
        """The groups, with no room yet. `states` has an entry for each layer, and `stages` each stage's layers."""
        groups, group = [], None
        for state in dict.fromkeys(state for state in states if isinstance(state, PagedKV)):
            layers = tuple(layer for layer, other in enumerate(states) if other == state)
            sizes = tuple(state.block_bytes(item_bytes) * sum(layer in stage for layer in layers) for stage in stages)
            groups.append(CacheGroup(state=state, layers=layers, block_bytes=sizes))
        if recurrent := {layer: state for layer, state in enumerate(states) if isinstance(state, RecurrentState)}:
            sizes = tuple(sum(recurrent[layer].slot_bytes for layer in stage if layer in recurrent) for stage in stages)
            group = RecurrentGroup(states=recurrent, slot_bytes=sizes)
        shared = {layer: state.layer for layer, state in enumerate(states) if isinstance(state, SharedKV)}
        return cls(tuple(groups), step_tokens, group, shared)

    @property
    def num_groups(self) -> int:
        return len(self.groups) + (self.recurrent is not None)

    @property
    def num_slots(self) -> int:
        return self.recurrent.num_slots if self.recurrent else 0

    @property
    def max_sequences(self) -> int:
        """How many sequences can run at once, however short they are."""
        return self.recurrent.max_sequences if self.recurrent else sys.maxsize

    @property
    def num_bytes(self) -> int:
        """On the rank that has the most."""
        by_group = [[size * group.num_blocks for size in group.block_bytes] for group in self.groups]
        if self.recurrent:
            by_group.append([size * self.num_slots for size in self.recurrent.slot_bytes])
        return max(map(sum, zip(*by_group, strict=True)))

    @property
    def state_bytes(self) -> int:
        """The size of all slots, on the rank that has the most."""
        return self.num_slots * max(self.recurrent.slot_bytes) if self.recurrent else 0

    def max_context(self, length: int) -> int:
        """The longest sequence, up to `length`, that every pool has room for."""
        short = (group for group in self.groups if group.num_blocks < group.state.max_blocks(length, self.step_tokens))
        return min((group.num_blocks * BLOCK_SIZE for group in short), default=length)

    def with_blocks(self, counts: Sequence[int], num_slots: int = 0) -> Self:
        groups = (replace(group, num_blocks=count) for group, count in zip(self.groups, counts, strict=True))
        recurrent = self.recurrent and replace(self.recurrent, num_slots=num_slots)
        return replace(self, groups=tuple(groups), recurrent=recurrent)

    def for_one_sequence(self, length: int) -> Self:
        """The smallest pools that can run a sequence of `length` tokens."""
        return self.with_blocks([group.state.max_blocks(length, self.step_tokens) for group in self.groups], _MIN_SLOTS)

    def for_small_batch(self, length: int, num_sequences: int, tokens_each: int) -> Self:
        """The smallest pools that can run either a sequence of `length` tokens, or so many short ones at once."""
        states, short = [group.state for group in self.groups], min(length, tokens_each)
        counts = [
            max(state.max_blocks(length, self.step_tokens), num_sequences * state.max_blocks(short, step_tokens=1))
            for state in states
        ]
        # Running sequences get three quarters of the slots.
        return self.with_blocks(counts, num_sequences + max(num_sequences // 3, 1))

    def capped_by(self, other: "CachePlan") -> Self:
        """With no pool larger than the other plan's."""
        counts = [min(one.num_blocks, two.num_blocks) for one, two in zip(self.groups, other.groups, strict=True)]
        return self.with_blocks(counts, min(self.num_slots, other.num_slots))

    def for_full_batch(self, length: int, max_sequences: int) -> Self:
        """The pools that `grown_to` has made by the time that a sequence of `length` tokens fits.

        Sequences that are shorter than a window need as many blocks in one group as in another, so the pools are of
        one size. But a windowed pool gets no more than a full batch can use.
        """
        size = max((group.num_blocks for group in self.for_one_sequence(length).groups), default=0)
        counts = [size] * len(self.groups)
        for index, group in enumerate(self.groups):
            if window := group.state.window:
                full_batch = max_sequences * (blocks_for(window) + 1) + blocks_for(self.step_tokens)
                counts[index] = min(counts[index], full_batch)
        return self.with_blocks(counts, min(self._slots_beside(size), _useful_slots(max_sequences)))

    def grown_to(self, num_bytes: int, length: int, max_sequences: int, is_automatic: bool = True) -> "CachePlan":
        """The pools, enlarged as far as `num_bytes` allows: first to fit `length` tokens, and then further.

        If the size `is_automatic`, they stop at what a full batch can use.
        """
        wanted = self.for_full_batch(length, max_sequences)
        grown = self._grown_evenly(num_bytes, [group.num_blocks for group in wanted.groups], wanted.num_slots)
        max_blocks = max_sequences * blocks_for(length) if is_automatic else sys.maxsize
        max_slots = _useful_slots(max_sequences) if is_automatic else sys.maxsize
        return grown._grown_evenly(num_bytes, [max_blocks] * len(self.groups), max_slots)

    def _grown_evenly(self, num_bytes: int, limits: Sequence[int], max_slots: int) -> "CachePlan":
        """Raises every pool toward one size, the largest that fits, and each no further than its limit."""

        def grown(size: int) -> "CachePlan":
            counts = [max(group.num_blocks, min(size, limit)) for group, limit in zip(self.groups, limits, strict=True)]
            return self.with_blocks(counts, max(self.num_slots, min(self._slots_beside(size), max_slots)))

        return grown(bisect.bisect_right(range(1, num_bytes + 1), num_bytes, key=lambda size: grown(size).num_bytes))

    def _slots_beside(self, num_blocks: int) -> int:
        """The slots that take as much memory as pools of so many blocks. With no such pool, it counts slots itself."""
        if self.recurrent is None:
            return 0
        slot_bytes = sum(self.recurrent.slot_bytes)
        block_bytes = sum(sum(group.block_bytes) for group in self.groups) or slot_bytes
        return max(num_blocks * block_bytes // slot_bytes, _MIN_SLOTS)


def _useful_slots(max_sequences: int) -> int:
    return _SLOTS_PER_SEQUENCE * max_sequences + _SPARE_SLOTS


def reusing_caches(states: Sequence[LayerState | None]) -> list[LayerState | None]:
    """For texts that are each read in one step. A layer then reuses the blocks of the first layer of its shape."""
    read_later = {state.layer for state in states if isinstance(state, SharedKV)}
    first: dict[PagedKV, int] = {}
    reusing = list(states)
    for layer, state in enumerate(states):
        if isinstance(state, PagedKV):
            whole = replace(state, window=0)
            is_own = layer in read_later or first.setdefault(whole, layer) == layer
            reusing[layer] = whole if is_own else SharedKV(layer=first[whole])
    return reusing
