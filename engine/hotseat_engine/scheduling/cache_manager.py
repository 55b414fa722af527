"""Gives sequences their room in every cache group, so that the scheduler need not know what the groups are."""

from collections.abc import Iterable

from hotseat_engine.scheduling.blocks import NO_BLOCK, BlockPool, BlockTable
from hotseat_engine.scheduling.sequence import Chunk, Sequence
from hotseat_engine.scheduling.states import StateCache
from hotseat_engine.spec.cache_plan import CacheGroup, CachePlan
from hotseat_engine.spec.state import blocks_for
from hotseat_kernels import BLOCK_SIZE


class CacheManager:
    """Owns a pool for each cache group. A call that cannot be met in every group takes no block in any."""

    def __init__(self, plan: CachePlan) -> None:
        self.max_sequences = plan.max_sequences
        self._plan = plan
        self.clear()

    def clear(self) -> None:
        """Forgets what every block holds. No sequence may have any."""
        self._groups = [_PagedGroup(group, self._plan.step_tokens) for group in self._plan.groups]
        self._states = StateCache(self._plan.recurrent) if self._plan.recurrent else None
        self._all_groups: list[_PagedGroup | StateCache] = [*self._groups, *filter(None, [self._states])]

    def usage(self) -> float:
        """The share of the fullest pool that running sequences have, of what they may have."""
        return max(group.usage() for group in self._all_groups)

    def audit(self) -> None:
        """Call it when no sequence runs. A leak would otherwise show much later, as requests that wait for ever."""
        assert all(group.is_unused() for group in self._all_groups), "The cache has lost blocks or state slots."

    def cached(self) -> list[list[int]]:
        """For each group, the blocks or slots that a prefix hit can find."""
        return [sorted(group.pool.by_hash.values()) for group in self._all_groups]

    def begin_step(self) -> None:
        """Call it before planning a step. The step before must have been launched, and its drafts confirmed."""
        if self._states:
            self._states.begin_step()

    def place(self, chunks: Iterable[tuple[Sequence, Chunk]]) -> None:
        """Ends the planning of a step. What no sequence needed goes to snapshots for the prefix cache."""
        if self._states:
            for sequence, chunk in chunks:
                self._states.place(sequence, chunk)

    def match_prefix(self, sequence: Sequence, max_tokens: int) -> int:
        """How many leading tokens, up to `max_tokens`, every group has the state for. It changes nothing."""
        count = max_tokens // BLOCK_SIZE
        hashes = sequence.hash_blocks(count)
        # A group that can resume at one length may be unable to at a shorter one, so all are asked again.
        while (agreed := min(group.match_prefix(hashes, count) for group in self._all_groups)) < count:
            count = agreed
        return count * BLOCK_SIZE

    def request_prefix(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence gets a longer prefix hit after the step being planned, which then keeps it."""
        if self._states is None:
            return False
        cached = self.match_prefix(sequence, sequence.num_reusable) // BLOCK_SIZE
        return self._states.request_snapshot(
            sequence.hashes, range(cached + 1, sequence.num_reusable // BLOCK_SIZE + 1)
        )

    def admit(self, sequence: Sequence, num_cached: int) -> bool:
        """Gives a waiting sequence the prefix that `match_prefix` found, and blocks for the rest of its tokens.

        With fewer than the whole prompt needs, the sequence could be preempted on its next step.
        """
        count, wanted = num_cached // BLOCK_SIZE, []
        for group in self._groups:
            first = group.state.first_block(num_cached)
            shared = [group.pool.by_hash[name] for name in sequence.hashes[first:count]]
            new = group.table_length(first, sequence.length) - count
            if not group.pool.can_take(new, shared):
                return False
            wanted.append((group.pool, first, new, shared))
        if self._states and not self._states.admit(sequence, count):
            return False
        sequence.tables = [
            BlockTable([NO_BLOCK] * first + pool.take(new, shared), first) for pool, first, new, shared in wanted
        ]
        sequence.num_computed, sequence.num_published = num_cached, count
        return True

    def allocate(self, sequence: Sequence, start: int, length: int) -> bool:
        """Makes room for a step from position `start` of `length` tokens, and frees what lies behind its windows."""
        wanted = []
        for group, table in zip(self._groups, sequence.tables, strict=True):
            group.slide(table, start)
            if (new := group.table_length(table.first, length) - len(table.blocks)) > 0:
                if not group.pool.can_take(new):
                    return False
                wanted.append((group.pool, table, new))
        for pool, table, new in wanted:
            table.blocks += pool.take(new)
        return True

    def allocate_drafts(self, sequence: Sequence, start: int, count: int) -> int:
        """Makes room for up to `count` draft tokens in a step from position `start`, and says for how many."""
        if self._states:
            count = min(count, self._states.room_for_drafts())
        if not count or not self.allocate(sequence, start, sequence.length + count):
            return 0
        if self._states:
            self._states.allocate_drafts(sequence, count)
        return count

    def commit(self, sequence: Sequence, num_computed: int) -> None:
        """Counts so many tokens as computed, and offers the blocks that they fill to the prefix cache.

        The scheduler commits a step before it runs, so requests that arrive together share their blocks. That is safe
        because each layer writes the whole step's keys before any sequence attends to them.
        """
        full = min(num_computed, len(sequence.tokens)) // BLOCK_SIZE
        for index in range(sequence.num_published, full):
            name = sequence.hash_blocks(index + 1)[index]
            for group, table in zip(self._groups, sequence.tables, strict=True):
                # A block that a pending token filled is published a step late, and a tiny window may have passed it.
                if index >= table.first:
                    group.pool.publish(table.blocks[index], name)
            if self._states:
                self._states.note_block(sequence, name)
        sequence.num_computed, sequence.num_published = num_computed, full

    def roll_back(self, sequence: Sequence) -> None:
        """Drops the state of draft tokens that were computed but did not join the sequence."""
        keep = blocks_for(sequence.length)
        for group, table in zip(self._groups, sequence.tables, strict=True):
            group.pool.release(table.blocks[keep:])
            del table.blocks[keep:]

    def free(self, sequence: Sequence) -> None:
        """Takes back all of a sequence's blocks. The prefix cache can find them until their room is needed."""
        for group, table in zip(self._groups, sequence.tables, strict=True):
            group.pool.release(table.blocks[table.first :])
        if self._states:
            self._states.free(sequence)
        sequence.tables, sequence.num_computed = [], 0


class _PagedGroup:
    """The pool of the layers that keep keys and values, either all or those within one sliding window."""

    def __init__(self, group: CacheGroup, step_tokens: int) -> None:
        self.state, self.pool, self._step_tokens = group.state, BlockPool(group.num_blocks), step_tokens

    def usage(self) -> float:
        return 1 - self.pool.num_free / self.pool.size

    def is_unused(self) -> bool:
        return self.pool.num_free == self.pool.size

    def match_prefix(self, hashes: list[bytes], max_blocks: int) -> int:
        """The most leading blocks after which a sequence can resume, because all that it would read are cached."""
        longest = run_start = 0
        for index in range(max_blocks):
            if hashes[index] not in self.pool.by_hash:
                if not self.state.window:
                    break
                run_start = index + 1
            elif not run_start or run_start <= self.state.first_block((index + 1) * BLOCK_SIZE):
                longest = index + 1
        return longest

    def table_length(self, first: int, length: int) -> int:
        """How far the table of a sequence of `length` tokens must reach while its window starts at block `first`."""
        return min(blocks_for(length), first + self.state.max_blocks(length, self._step_tokens))

    def slide(self, table: BlockTable, position: int) -> None:
        """Frees the blocks that no query from `position` on reads."""
        if (first := self.state.first_block(position)) > table.first:
            self.pool.release(table.blocks[table.first : first])
            table.blocks[table.first : first] = [NO_BLOCK] * (first - table.first)
            table.first = first
