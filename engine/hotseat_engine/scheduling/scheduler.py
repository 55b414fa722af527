"""Decides which tokens each step computes.

There is no prefill phase and no decode phase. A sequence has some tokens, of which some are computed, and each step
spends one budget on the rest, by priority and then by age. Chunked prefill is a budget that runs out, a prefix hit is a
head start, and preemption sets the count back to zero.
"""

import bisect
import dataclasses
from dataclasses import dataclass, field

from msgspec.structs import replace

from hotseat_engine.api.request import Stats
from hotseat_engine.scheduling.blocks import BlockPool, block_hash, root_hash
from hotseat_kernels import BLOCK_SIZE

SCORES_PER_STEP = 128
"""The most prompt tokens whose logits one step computes. Each takes a row as wide as the vocabulary."""


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    tokens: list[int]
    """The prompt and the output so far. The caller appends each token that it samples."""
    priority: int = 0
    salt: str = ""
    to_score: range = range(0)
    """Positions of the prompt whose logits are still wanted. The caller shortens it as they come."""
    paused: bool = False
    """It keeps its blocks, but takes no step."""
    guess: tuple[int, ...] = ()
    """Tokens that may come next. The next step computes as many as it has room for."""
    pending: int | None = None
    """If one more token has been sampled that only the device knows yet, its place among that step's."""
    limit: int = 2**63
    """At this length the caller must see the last token before another step."""
    adapter: int = -1
    far: bool = False
    """It is past RoPE's threshold."""
    num_computed: int = 0
    num_published: int = 0
    num_cached: int | None = None
    """Prompt tokens that the cache held when the sequence first ran. None until then."""
    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.pending is not None)

    @property
    def is_decoding(self) -> bool:
        return self.num_computed == self.length - 1

    @property
    def can_step(self) -> bool:
        return not self.paused and (self.pending is None or self.length < self.limit)

    def hash_blocks(self, count: int) -> list[bytes]:
        """The hashes of at least the first `count` blocks."""
        for index in range(len(self.hashes), count):
            parent = self.hashes[-1] if self.hashes else root_hash(self.salt)
            self.hashes.append(block_hash(parent, self.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]))
        return self.hashes


@dataclass(frozen=True, slots=True)
class Chunk:
    """Neighbouring tokens of one sequence, for the runner to compute. Valid until the scheduler is next called."""

    sequence_id: int
    start: int
    tokens: list[int]
    blocks: list[int]
    is_last: bool
    """It reaches the end of the sequence, so the next token is to be sampled."""
    scored: range = range(0)
    """The other positions whose logits are wanted."""
    guess: tuple[int, ...] = ()
    """More tokens, past the sequence's end. They count as computed only once the caller confirms them."""
    pending: int | None = None
    """If set, the last token is a stand-in for the sequence's pending one."""
    adapter: int = -1
    far: bool = False


class Scheduler:
    """The pool must have room for the longest sequence by itself. Then the first one always advances."""

    def __init__(self, num_blocks: int, max_sequences: int, token_budget: int) -> None:
        self.pool = BlockPool(num_blocks)
        self.num_scheduled = 0
        """Tokens in the latest step."""
        self._max_sequences = max_sequences
        self._token_budget = token_budget
        # Both are in order of priority.
        self._waiting: list[Sequence] = []
        self._running: list[Sequence] = []
        self.counts = Stats()

    @property
    def running(self) -> list[Sequence]:
        return self._running

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self._waiting, sequence, key=lambda each: (each.priority, each.id))

    def remove(self, sequence: Sequence) -> None:
        """Forgets a sequence that finished or was aborted."""
        (self._running if sequence.blocks else self._waiting).remove(sequence)
        self._release(sequence)

    def schedule(self) -> list[Chunk]:
        """The next step. Its tokens count as computed from now, so the caller must run it or `restart`."""
        chunks: list[Chunk] = []
        stepping: list[Sequence] = []
        budget, scores, place = self._token_budget, SCORES_PER_STEP, 0
        newcomer = self._first_waiting()
        while budget > 0:
            if newcomer and (place == len(self._running) or newcomer.priority < self._running[place].priority):
                newcomer = self._first_waiting() if self._admit(newcomer, place) else None
            if place == len(self._running):
                break
            sequence, preemptions = self._running[place], self.counts.preemptions
            if not self._grow(sequence):
                break
            # A step that had to preempt has no room for newcomers.
            if self.counts.preemptions > preemptions:
                newcomer = None
            if sequence.can_step and (scores or not sequence.to_score):
                chunks.append(self._advance(sequence, self._share(place, budget), scores))
                budget, scores = budget - len(chunks[-1].tokens), scores - len(chunks[-1].scored)
                stepping.append(sequence)
            place += 1
        # Guesses get only what nobody else had a use for.
        for at, sequence in enumerate(stepping):
            guess, sequence.guess = sequence.guess[:budget], ()
            if guess and chunks[at].is_last and self._has_room(sequence, len(guess)):
                chunks[at], budget = dataclasses.replace(chunks[at], guess=guess), budget - len(guess)
        self.num_scheduled = self._token_budget - budget
        return chunks

    def confirm(self, sequence: Sequence) -> None:
        """Says that the tokens which were appended since the step, all but the last, are those that it guessed."""
        self._set_computed(sequence, len(sequence.tokens) - 1)

    def restart(self) -> None:
        """For a step that was scheduled but not run: forgets the cache's content, and queues every sequence again."""
        while self._running:
            self._preempt()
        self.pool = BlockPool(self.pool.size)

    def stats(self) -> Stats:
        return replace(
            self.counts,
            running=len(self._running),
            waiting=len(self._waiting),
            cache_usage=1 - self.pool.num_free / self.pool.size,
            step_tokens=self.num_scheduled,
        )

    def _first_waiting(self) -> Sequence | None:
        return next((sequence for sequence in self._waiting if sequence.can_step), None)

    def _admit(self, sequence: Sequence, place: int) -> bool:
        """Starts a sequence ahead of the running ones from `place` on, which give way if they must."""
        while not self._take_room(sequence):
            if place == len(self._running):
                return False
            self._preempt()
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
            self.counts.prompt_tokens += len(sequence.tokens)
            self.counts.cached_tokens += sequence.num_cached
        self._waiting.remove(sequence)
        self._running.insert(place, sequence)
        return True

    def _take_room(self, sequence: Sequence) -> bool:
        """For all its tokens, since less would invite a preemption at once."""
        if len(self._running) >= self._max_sequences:
            return False
        # Tokens whose logits are wanted must be computed, and the last one's always are.
        last = sequence.length - 1
        reusable = (sequence.to_score.start if sequence.to_score else last) // BLOCK_SIZE
        found = self.pool.find(sequence.hash_blocks(reusable)[:reusable])
        blocks = self.pool.take(last // BLOCK_SIZE + 1 - len(found), found)
        if blocks is None:
            return False
        sequence.blocks, sequence.num_computed, sequence.num_published = blocks, len(found) * BLOCK_SIZE, len(found)
        return True

    def _grow(self, sequence: Sequence) -> bool:
        """Makes room for a running sequence's newest token. The last ones give way, which may be this one."""
        while not self._has_room(sequence):
            if self._preempt() is sequence:
                return False
        return True

    def _preempt(self) -> Sequence:
        last = self._running.pop()
        self._release(last)
        self.add(last)
        self.counts.preemptions += 1
        return last

    def _share(self, place: int, budget: int) -> int:
        """An urgent prompt leaves a token for each stream behind it, up to half of the budget."""
        if self._running[place].is_decoding:
            return budget
        return budget - min(sum(each.is_decoding for each in self._running[place + 1 :]), budget // 2)

    def _advance(self, sequence: Sequence, budget: int, scores: int) -> Chunk:
        start, wanted = sequence.num_computed, sequence.to_score
        end = min(sequence.length, start + budget)
        if len(wanted) > scores:
            end = min(end, wanted.start + scores)
        self._set_computed(sequence, end)
        scored = range(wanted.start, min(wanted.stop, end))
        tokens, is_last = sequence.tokens[start:end], end == sequence.length
        pending = sequence.pending if is_last else None
        tokens += [0] * (pending is not None)
        return Chunk(
            sequence.id, start, tokens, sequence.blocks, is_last, scored, (), pending, sequence.adapter, sequence.far
        )

    def _set_computed(self, sequence: Sequence, count: int) -> None:
        # Blocks are published before they are computed, so requests that arrive together share them. That is safe
        # because each layer writes the whole step's keys before any sequence attends to them.
        known = min(count, len(sequence.tokens)) // BLOCK_SIZE
        for index in range(sequence.num_published, known):
            self.pool.publish(sequence.blocks[index], sequence.hash_blocks(index + 1)[index])
        sequence.num_computed, sequence.num_published = count, known

    def _has_room(self, sequence: Sequence, more: int = 0) -> bool:
        """For its tokens and `more`, which takes one new block at most."""
        if sequence.length + more <= len(sequence.blocks) * BLOCK_SIZE:
            return True
        block = self.pool.take(1)
        sequence.blocks += block or []
        return block is not None

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.num_computed = 0
