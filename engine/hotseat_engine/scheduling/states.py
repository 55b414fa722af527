"""The slots of the recurrent layers: the state of each running sequence, and snapshots for the prefix cache.

A state cannot be rewound, so a prefix hit needs a snapshot at exactly its length. Snapshots are taken at the ends of
blocks, where the other groups can resume too, and are named by the block's hash. One is as large as the keys and values
of a thousand tokens or more, so a sequence keeps only those that a later request is likely to want.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from hotseat_engine.scheduling.sequence import NO_STATE, Chunk, Sequence
from hotseat_engine.scheduling.slots import SlotPool, Worth
from hotseat_engine.spec.cache_plan import RecurrentGroup
from hotseat_kernels import BLOCK_SIZE

# A chat template may drop about so many tokens from the end of a prompt in the next turn, such as an empty thought.
_TEMPLATE_TOKENS = 8
# In blocks. Snapshots at these multiples serve a prompt that parts further back, or one whose last blocks were evicted.
_STRIDES = (16, 256)
# A sequence keeps one such snapshot for this many slots in the pool.
_SLOTS_PER_STRIDED = 8
# Prompts are remembered by their blocks' hashes, for about a million tokens.
_MAX_SEEN_BLOCKS = 1 << 16


@dataclass(slots=True)
class _Table:
    """One sequence's slots. Lengths are in blocks."""

    sequence_id: int
    source: int
    """Has the state that the next step starts from. It is the first of `writable`, a held snapshot, or NO_STATE."""
    writable: list[int]
    """One slot, and until a step has been settled one more for each of its snapshots and draft tokens."""
    partings: list[int] = field(default_factory=list)
    """The lengths at which other prompts part from this one."""
    kept: dict[int, Worth] = field(default_factory=dict)
    """The lengths that should have snapshots, the most useful first."""
    stored: dict[int, int] = field(default_factory=dict)
    """The slots that the latest step writes, by the number of tokens in their states."""
    taken: set[int] = field(default_factory=set)
    """The slots in which it has published snapshots. They may have been reused since."""


class StateCache:
    """A step's snapshots are published when the next step begins, since no step can read a state that it writes."""

    def __init__(self, group: RecurrentGroup) -> None:
        self.pool = SlotPool(group.num_slots)
        self._max_sequences = group.max_sequences
        self._tables: dict[Sequence, _Table] = {}
        # By slot, whose snapshot it is, for as long as no other sequence has wanted it.
        self._takers: dict[int, _Table] = {}
        # The blocks of earlier prompts, and whether each was only ever the end of one.
        self._seen: OrderedDict[bytes, bool] = OrderedDict()
        # The blocks that the step being planned fills, and whose they are.
        self._coming: dict[bytes, Sequence] = {}

    def usage(self) -> float:
        return len(self._tables) / self._max_sequences

    def is_unused(self) -> bool:
        return not self._tables and self.pool.num_free == self.pool.size

    def match_prefix(self, hashes: list[bytes], max_blocks: int) -> int:
        return next((count for count in range(max_blocks, 0, -1) if hashes[count - 1] in self.pool.by_hash), 0)

    def request_snapshot(self, hashes: list[bytes], counts: range) -> bool:
        """Has the step being planned take a snapshot at the longest of these lengths that it computes, if any."""
        for count in reversed(counts):
            if other := self._coming.get(hashes[count - 1]):
                # If the prompts go on alike, a later step will have a better place for it.
                goes_on = count < counts[-1] and other.hashes[count : count + 1] == [hashes[count]]
                if not goes_on and (table := self._tables.get(other)):
                    table.partings = _distinct([*table.partings, count])
                return True
        return False

    def admit(self, sequence: Sequence, count: int) -> bool:
        """Gives a sequence a slot, and holds the snapshot of its first `count` blocks until a step has read it."""
        snapshot = [self.pool.by_hash[sequence.hashes[count - 1]]] if count else []
        if not self.pool.can_take(1, snapshot):
            return False
        self.pool.clock += 1
        own = self.pool.take(1, snapshot)[-1]
        self._tables[sequence] = table = _Table(sequence.id, snapshot[0] if count else NO_STATE, [own])
        if (parting := self._note_prompt(sequence)) > count:
            table.partings.append(parting)
        if (taker := self._takers.get(table.source)) is None:
            # Others have wanted the state before, as they do a system prompt's.
            table.partings += [count] if 0 < count <= _prompt_blocks(sequence) else []
        elif taker.sequence_id != sequence.id:
            # This is most likely a chat's next turn, whose snapshots will serve in place of the last turn's.
            for slot in taker.taken:
                if self._takers.get(slot) is taker:
                    self.pool.set_worth(slot, Worth.LOW)
            del self._takers[table.source]
        self._keep(sequence, table, count)
        return True

    def room_for_drafts(self) -> int:
        """Each draft token's state takes a slot. They may fill half of the pool, so that snapshots survive them."""
        return max(self.pool.num_free - self.pool.size // 2, 0)

    def allocate_drafts(self, sequence: Sequence, count: int) -> None:
        self._tables[sequence].writable += self.pool.take(count)

    def note_block(self, sequence: Sequence, name: bytes) -> None:
        self._coming[name] = sequence

    def place(self, sequence: Sequence, chunk: Chunk) -> None:
        """Says where a committed chunk reads its state, and where it stores states."""
        table, end = self._tables[sequence], sequence.num_computed
        positions = set(range(end, chunk.start + len(chunk.tokens) + 1))
        if (current := end // BLOCK_SIZE) > (first := chunk.start // BLOCK_SIZE):
            self._keep(sequence, table, current)
            for count, worth in table.kept.items():
                if first < count <= current and self._find(sequence, count) is None and self.pool.has_room_for(worth):
                    table.writable += self.pool.take(1)
                    positions.add(count * BLOCK_SIZE)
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
        table = self._tables[sequence]
        self.pool.release(self._publish(sequence, table))
        self._keep(sequence, table, sequence.num_settled // BLOCK_SIZE)
        del self._tables[sequence]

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
                self.pool.set_worth(slot, table.kept.get(count, Worth.LOW))
                self._takers[slot] = table
                table.taken.add(slot)
                table.writable.remove(slot)
        return held

    def _keep(self, sequence: Sequence, table: _Table, current: int) -> None:
        """Chooses the snapshots of a sequence that has `current` blocks, and drops those that it has outgrown."""
        earlier, table.kept = table.kept, self._wanted(sequence, table, current)
        for count in [*(count for count in earlier if count not in table.kept), *reversed(table.kept)]:
            if (slot := self._find(sequence, count)) is None:
                continue
            is_own = slot in self._takers and self._takers[slot].sequence_id == sequence.id
            if count not in table.kept:
                if is_own:
                    # It cannot be discarded while a step starts from it, and is then the next to be evicted.
                    self.pool.set_worth(slot, Worth.LOW)
                    self.pool.discard(slot)
            elif is_own and count not in table.partings:
                # Like the blocks of a running sequence, its snapshots do not age.
                self.pool.set_worth(slot, table.kept[count])
            else:
                self.pool.renew(slot, table.kept[count])
                self._takers.pop(slot, None)

    def _wanted(self, sequence: Sequence, table: _Table, current: int) -> dict[int, Worth]:
        """What `kept` should be now.

        The end of the prompt serves the next turn of a chat, however the template renders the answer. The end of the
        answer serves it better if the template renders what was generated, and serves a preemption and a rewind. These
        and the partings each come with the block before, since a later prompt may lack their last few tokens.
        """
        prompt = _prompt_blocks(sequence)
        strided = ((end // each - back) * each for each in _STRIDES for end in (current, prompt) for back in (0, 1))
        lengths = {
            Worth.HIGH: [*table.partings, _next_turn_blocks(sequence)],
            Worth.MEDIUM: [current, *(count - 1 for count in table.partings)],
            Worth.LOW: [prompt, current - 1, prompt - 1, *_distinct(strided)[: self.pool.size // _SLOTS_PER_STRIDED]],
        }
        wanted: dict[int, Worth] = {}
        for worth, counts in lengths.items():
            wanted |= {count: worth for count in counts if count > 0 and count not in wanted}
        return wanted

    def _find(self, sequence: Sequence, count: int) -> int | None:
        """The snapshot of the sequence's first `count` blocks. The last token of those may still be pending."""
        if count * BLOCK_SIZE > len(sequence.tokens):
            return None
        return self.pool.by_hash.get(sequence.hash_blocks(count)[count - 1])

    def _note_prompt(self, sequence: Sequence) -> int:
        """Remembers a prompt, and returns the length at which it parts from the earlier ones, or 0.

        A prompt that goes on from the end of another is a chat's next turn, and no third is likely to part there.
        """
        count, end = _prompt_blocks(sequence), _next_turn_blocks(sequence)
        hashes = sequence.hash_blocks(count)[:count]
        seen = sum(1 for _ in itertools.takewhile(self._seen.__contains__, hashes))
        parting = 0 if seen and self._seen[hashes[seen - 1]] else seen
        for length in range(count, 0, -1):
            self._seen[hashes[length - 1]] = length > seen and length >= end
            self._seen.move_to_end(hashes[length - 1])
        while len(self._seen) > _MAX_SEEN_BLOCKS:
            self._seen.popitem(last=False)
        return parting


def _distinct(counts: Iterable[int]) -> list[int]:
    return [count for count in dict.fromkeys(counts) if count > 0]


def _prompt_blocks(sequence: Sequence) -> int:
    """The most blocks that the same prompt could reuse, since its last token is always computed."""
    return (sequence.prompt_length - 1) // BLOCK_SIZE


def _next_turn_blocks(sequence: Sequence) -> int:
    """The blocks of the prompt that a chat's next turn will have too, whatever the template."""
    return (sequence.prompt_length - _TEMPLATE_TOKENS) // BLOCK_SIZE
