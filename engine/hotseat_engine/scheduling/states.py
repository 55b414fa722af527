"""The slots of the recurrent layers: the state of each running sequence, and snapshots for the prefix cache.

A state cannot be rewound, so a prefix hit needs a snapshot at exactly its length. Snapshots are taken at the ends of
blocks, where the other groups can resume too, and are named by the block's hash. One is as large as the keys and values
of a thousand tokens or more, so a sequence keeps only those that a later request is likely to want.
"""

import itertools
from collections import OrderedDict
from dataclasses import dataclass, field

from hotseat_engine.scheduling.blocks import BlockPool
from hotseat_engine.scheduling.sequence import NO_STATE, Chunk, Sequence
from hotseat_engine.spec.cache_plan import RecurrentGroup
from hotseat_kernels import BLOCK_SIZE

# In blocks. Snapshots at these multiples serve a prompt that parts further back, or one whose last blocks were evicted.
_STRIDES = (16, 256)
# A sequence keeps one such snapshot for this many slots in the pool.
_SLOTS_PER_STRIDED = 8
# Prompts are remembered by their blocks' hashes, for about a million tokens.
_MAX_SEEN_BLOCKS = 1 << 16


@dataclass(slots=True)
class _Table:
    """One running sequence's slots. Lengths are in blocks."""

    source: int
    """Has the state that the next step starts from. It is the first of `writable`, a held snapshot, or zeros."""
    writable: list[int]
    """One slot, and until a step has been settled one more for each of its snapshots and draft tokens."""
    partings: list[int]
    """The lengths at which other prompts part from this one."""
    kept: list[int] = field(default_factory=list)
    """The lengths that should have snapshots, the most useful first."""
    stored: dict[int, int] = field(default_factory=dict)
    """The slots that the latest step writes, by the number of tokens in their states."""


class StateCache:
    """A step's snapshots are published when the next step begins, since no step can read a state that it writes."""

    def __init__(self, group: RecurrentGroup) -> None:
        self.pool = BlockPool(group.num_slots)
        self._max_sequences = group.max_sequences
        self._tables: dict[Sequence, _Table] = {}
        # By slot, the id of the sequence that took the snapshot, for as long as no other has wanted it.
        self._takers: dict[int, int] = {}
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        # The blocks that the step being planned fills, and whose sequence fills them.
        self._coming: dict[bytes, _Table] = {}

    def usage(self) -> float:
        return len(self._tables) / self._max_sequences

    def match_prefix(self, hashes: list[bytes], max_blocks: int) -> int:
        return next((count for count in range(max_blocks, 0, -1) if hashes[count - 1] in self.pool.by_hash), 0)

    def request_snapshot(self, hashes: list[bytes], counts: range) -> bool:
        """Has the step being planned take a snapshot at the longest of these lengths that it computes, if any."""
        for count in reversed(counts):
            if table := self._coming.get(hashes[count - 1]):
                if count not in table.partings:
                    table.partings.append(count)
                return True
        return False

    def admit(self, sequence: Sequence, count: int) -> bool:
        """Gives a sequence a slot, and holds the snapshot of its first `count` blocks until a step has read it."""
        snapshot = [self.pool.by_hash[sequence.hashes[count - 1]]] if count else []
        if not self.pool.can_take(1, snapshot):
            return False
        own = self.pool.take(1, snapshot)[-1]
        seen = self._note_prompt(sequence)
        # Two prompts may agree for a few tokens past what all share, so the block before counts too.
        partings = [seen, seen - 1] if seen > count else []
        partings += [count] if count <= _prompt_blocks(sequence) else []
        self._tables[sequence] = table = _Table(snapshot[0] if count else NO_STATE, [own], partings)
        self._keep(sequence, table, count)
        return True

    def room_for_drafts(self) -> int:
        """Each draft token's state takes a slot. They may fill half of the pool, so that snapshots survive them."""
        return max(self.pool.num_free - self.pool.size // 2, 0)

    def allocate_drafts(self, sequence: Sequence, count: int) -> None:
        self._tables[sequence].writable += self.pool.take(count)

    def note_block(self, sequence: Sequence, name: bytes) -> None:
        self._coming[name] = self._tables[sequence]

    def place(self, sequence: Sequence, chunk: Chunk) -> None:
        """Says where a committed chunk reads its state, and where it stores states. Snapshots take only free slots."""
        table, end = self._tables[sequence], sequence.num_computed
        positions = set(range(end, chunk.start + len(chunk.tokens) + 1))
        if (current := end // BLOCK_SIZE) > (first := chunk.start // BLOCK_SIZE):
            self._keep(sequence, table, current)
            missing = [each for each in table.kept if first < each <= current and self._find(sequence, each) is None]
            missing = missing[: self.pool.num_free]
            table.writable += self.pool.take(len(missing))
            positions.update(count * BLOCK_SIZE for count in missing)
        table.stored = dict(zip(sorted(positions, reverse=True), table.writable, strict=False))
        chunk.state_source = table.source
        chunk.state_targets = {position - 1 - chunk.start: slot for position, slot in table.stored.items()}

    def begin_step(self) -> None:
        """Settles the step before: each sequence goes on from the state after the last token that it kept."""
        self._coming.clear()
        for sequence, table in self._tables.items():
            if table.stored:
                source = table.stored[sequence.num_computed]
                held = self._publish(sequence, table)
                own = source if source in table.writable else table.writable[0]
                self.pool.release([slot for slot in held if slot not in (source, own)])
                table.source, table.writable, table.stored = source, [own], {}

    def free(self, sequence: Sequence) -> None:
        table = self._tables.pop(sequence)
        self.pool.release(self._publish(sequence, table))
        self._keep(sequence, table, sequence.num_settled // BLOCK_SIZE)

    def _publish(self, sequence: Sequence, table: _Table) -> list[int]:
        """Turns the latest step's states at the ends of blocks into snapshots. Returns all the sequence's slots."""
        held = table.writable[:]
        if table.source != NO_STATE and table.source not in held:
            held.append(table.source)
        for position, slot in reversed(table.stored.items()):
            count, rest = divmod(position, BLOCK_SIZE)
            if rest or position > sequence.num_settled or len(table.writable) == 1:
                continue
            if self._find(sequence, count) is None:
                self.pool.publish(slot, sequence.hashes[count - 1])
                self._takers[slot] = sequence.id
                table.writable.remove(slot)
        return held

    def _keep(self, sequence: Sequence, table: _Table, current: int) -> None:
        """Chooses the snapshots of a sequence that has `current` blocks, and drops those that it has outgrown.

        The end of the answer serves the next turn of a chat, a preemption and a rewind. The end of the prompt serves
        the same prompt again, and a template that renders the answer otherwise than it was generated. Each comes with
        the block before it, since the next prompt may lack its last few tokens.
        """
        prompt = _prompt_blocks(sequence)
        strided = [(end // each - back) * each for each in _STRIDES for end in (current, prompt) for back in (0, 1)]
        strided = list(dict.fromkeys(count for count in strided if count > 0))[: self.pool.size // _SLOTS_PER_STRIDED]
        wanted = dict.fromkeys([*table.partings, prompt - 1, current, prompt, current - 1, *strided])
        for count in table.kept:
            slot = None if count in wanted else self._find(sequence, count)
            if slot is not None and self._takers.get(slot) == sequence.id:
                self.pool.discard(slot)
        table.kept = [count for count in wanted if count > 0]
        # Like the blocks of a running sequence, its snapshots do not age. The least useful is evicted first.
        for count in reversed(table.kept):
            if (slot := self._find(sequence, count)) is not None:
                self.pool.touch(slot)
                if self._takers.get(slot) != sequence.id:
                    self._takers.pop(slot, None)

    def _find(self, sequence: Sequence, count: int) -> int | None:
        """The snapshot of the sequence's first `count` blocks. The last token of those may still be pending."""
        if count * BLOCK_SIZE > len(sequence.tokens):
            return None
        return self.pool.by_hash.get(sequence.hash_blocks(count)[count - 1])

    def _note_prompt(self, sequence: Sequence) -> int:
        """Remembers a prompt, and returns how many of its leading blocks an earlier one had."""
        count = _prompt_blocks(sequence)
        hashes = sequence.hash_blocks(count)[:count]
        seen = sum(1 for _ in itertools.takewhile(self._seen.__contains__, hashes))
        for name in reversed(hashes):
            self._seen[name] = None
            self._seen.move_to_end(name)
        while len(self._seen) > _MAX_SEEN_BLOCKS:
            self._seen.popitem(last=False)
        return seen


def _prompt_blocks(sequence: Sequence) -> int:
    """The most blocks that the same prompt could reuse, since its last token is always computed."""
    return (sequence.prompt_length - 1) // BLOCK_SIZE
