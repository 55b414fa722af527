"""Decides which tokens each step computes.

There is no prefill phase and no decode phase. A sequence has some tokens, of which some are computed, and each step
spends one budget on the rest, oldest sequence first. Chunked prefill is a budget that runs out, a prefix hit is a head
start, and preemption sets the count back to zero.
"""

from collections import deque
from dataclasses import dataclass, field

from hotseat_engine.blocks import BlockPool, block_hash
from hotseat_engine.request import Stats
from hotseat_kernels import BLOCK_SIZE


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    tokens: list[int]
    """The prompt and the output so far. The caller appends each token that it samples."""
    num_computed: int = 0
    num_cached: int | None = None
    """Prompt tokens that the cache held when the sequence first ran. None until then."""
    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)

    def hash_blocks(self, count: int) -> list[bytes]:
        """The hashes of at least the first `count` blocks."""
        for index in range(len(self.hashes), count):
            parent = self.hashes[-1] if self.hashes else b""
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


class Scheduler:
    """The pool must have room for the longest sequence by itself. Then the oldest one always advances."""

    def __init__(self, num_blocks: int, max_sequences: int, token_budget: int) -> None:
        self.pool = BlockPool(num_blocks)
        self._max_sequences = max_sequences
        self._token_budget = token_budget
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []
        self._counts = Stats()

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forgets a sequence that finished or was aborted."""
        (self._running if sequence.blocks else self._waiting).remove(sequence)
        self._release(sequence)

    def schedule(self) -> list[Chunk]:
        """The next step. Its tokens count as computed from now, so the caller must run it or `restart`."""
        chunks: list[Chunk] = []
        budget = self._token_budget
        preemptions = self._counts.preemptions
        while budget > 0:
            if len(chunks) < len(self._running):
                if not self._grow(self._running[len(chunks)]):
                    break
            # A step that had to preempt has no room for newcomers.
            elif self._counts.preemptions > preemptions or not self._admit():
                break
            chunks.append(self._advance(self._running[len(chunks)], budget))
            budget -= len(chunks[-1].tokens)
        return chunks

    def restart(self) -> None:
        """For a step that was scheduled but not run: forgets the cache's content, and queues every sequence again."""
        while self._running:
            self._preempt()
        self.pool = BlockPool(self.pool.size)

    def stats(self, generated_tokens: int) -> Stats:
        counts = self._counts
        return Stats(
            running=len(self._running),
            waiting=len(self._waiting),
            cache_usage=1 - self.pool.num_free / self.pool.size,
            prompt_tokens=counts.prompt_tokens,
            cached_tokens=counts.cached_tokens,
            generated_tokens=generated_tokens,
            preemptions=counts.preemptions,
        )

    def _admit(self) -> bool:
        """Starts the first waiting sequence, if all its tokens have room. Less would invite a preemption at once."""
        if not self._waiting or len(self._running) >= self._max_sequences:
            return False
        sequence = self._waiting[0]
        # The last token is always computed, since its logits are what we are after.
        reusable = (len(sequence.tokens) - 1) // BLOCK_SIZE
        found = self.pool.find(sequence.hash_blocks(reusable)[:reusable])
        blocks = self.pool.take(reusable + 1 - len(found), found)
        if blocks is None:
            return False
        sequence.blocks = blocks
        sequence.num_computed = len(found) * BLOCK_SIZE
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
            self._counts.prompt_tokens += len(sequence.tokens)
            self._counts.cached_tokens += sequence.num_cached
        self._running.append(self._waiting.popleft())
        return True

    def _grow(self, sequence: Sequence) -> bool:
        """Makes room for a running sequence's newest token. The youngest give way, which may be this one."""
        while len(sequence.blocks) * BLOCK_SIZE < len(sequence.tokens):
            if block := self.pool.take(1):
                sequence.blocks += block
            elif self._preempt() is sequence:
                return False
        return True

    def _preempt(self) -> Sequence:
        youngest = self._running.pop()
        self._release(youngest)
        self._waiting.appendleft(youngest)
        self._counts.preemptions += 1
        return youngest

    def _advance(self, sequence: Sequence, budget: int) -> Chunk:
        start = sequence.num_computed
        end = sequence.num_computed = min(len(sequence.tokens), start + budget)
        # Blocks are published before they are computed, so requests that arrive together share them. That is safe
        # because each layer writes the whole step's keys before any sequence attends to them.
        for index in range(start // BLOCK_SIZE, end // BLOCK_SIZE):
            self.pool.publish(sequence.blocks[index], sequence.hash_blocks(index + 1)[index])
        return Chunk(sequence.id, start, sequence.tokens[start:end], sequence.blocks, end == len(sequence.tokens))

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.num_computed = 0
