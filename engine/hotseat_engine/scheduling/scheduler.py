"""Decides which tokens each step computes.

There is no prefill phase and no decode phase. A sequence has some tokens, of which some are computed, and each step
spends one budget on the rest, by priority and then by age. Chunked prefill is a budget that runs out, a prefix hit is a
head start, and preemption sets the count back to zero.
"""

import bisect
from collections.abc import Mapping

from msgspec.structs import replace

from hotseat_engine.api.request import Stats
from hotseat_engine.scheduling.cache_manager import CacheManager
from hotseat_engine.scheduling.sequence import Chunk, Sequence
from hotseat_engine.spec.plan import MAX_SCORED_TOKENS


class Scheduler:
    """The cache must have room for the longest sequence by itself. Then the first one always advances."""

    def __init__(self, cache: CacheManager, max_sequences: int, token_budget: int) -> None:
        self.num_scheduled = 0
        """Tokens in the latest step."""
        self.counts = Stats()
        self._cache = cache
        self._max_sequences = max_sequences
        self._token_budget = token_budget
        # Both lists are in order of priority.
        self._waiting: list[Sequence] = []
        self.running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self._waiting, sequence, key=lambda each: (each.priority, each.id))

    def remove(self, sequence: Sequence) -> None:
        """Forgets a sequence that finished or was aborted."""
        (self.running if sequence.tables else self._waiting).remove(sequence)
        self._cache.free(sequence)

    def recompute(self, sequence: Sequence) -> None:
        """Queues a sequence again whose tokens or salt have changed. The prefix cache gives back what still holds."""
        self.remove(sequence)
        sequence.hashes.clear()
        self.add(sequence)

    def schedule(self, drafts: Mapping[int, list[int]]) -> list[Chunk]:
        """The next step. Its tokens count as computed from now, so the caller must run it or `restart`.

        `drafts` has tokens that may come next, by sequence id. They count as computed only after `confirm`.
        """
        scheduled: list[tuple[Sequence, Chunk]] = []
        budget, score_budget, place = self._token_budget, MAX_SCORED_TOKENS, 0
        newcomer = self._first_waiting()
        while budget > 0:
            if newcomer and (place == len(self.running) or newcomer.priority < self.running[place].priority):
                newcomer = self._first_waiting() if self._admit(newcomer, place) else None
            if place == len(self.running):
                break
            sequence, preemptions = self.running[place], self.counts.preemptions
            if not self._allocate(sequence):
                break
            # A step that had to preempt has no room for newcomers.
            if self.counts.preemptions > preemptions:
                newcomer = None
            if sequence.can_step and (score_budget or not sequence.to_score):
                chunk = self._next_chunk(sequence, self._share(place, budget), score_budget)
                budget, score_budget = budget - len(chunk.tokens), score_budget - len(chunk.scored)
                scheduled.append((sequence, chunk))
            place += 1
        # Draft tokens come last, so that they get only the budget and the blocks that no sequence needs.
        for sequence, chunk in scheduled:
            own = drafts.get(sequence.id, [])[:budget]
            if own and chunk.num_sampled and self._cache.allocate(sequence, chunk.start, sequence.length + len(own)):
                chunk.tokens += own
                chunk.num_sampled += len(own)
                budget -= len(own)
        self.num_scheduled = self._token_budget - budget
        return [chunk for _, chunk in scheduled]

    def confirm(self, sequence: Sequence) -> None:
        """Ends a step that had draft tokens. Those that the caller has appended to the sequence count as computed."""
        self._cache.commit(sequence, len(sequence.tokens) - 1)
        self._cache.roll_back(sequence)

    def restart(self) -> None:
        """For a step that was scheduled but not run: forgets the cache's content, and queues every sequence again."""
        while self.running:
            self._preempt()
        self._cache.clear()

    def stats(self) -> Stats:
        return replace(
            self.counts,
            running=len(self.running),
            waiting=len(self._waiting),
            cache_usage=self._cache.usage(),
            step_tokens=self.num_scheduled,
        )

    def _first_waiting(self) -> Sequence | None:
        return next((sequence for sequence in self._waiting if sequence.can_step), None)

    def _admit(self, sequence: Sequence, place: int) -> bool:
        """Starts a sequence ahead of the running ones from `place` on, and preempts those if it needs their room."""
        # Tokens whose logits are wanted must be computed, and the last token's logits always are.
        reusable = sequence.to_score.start if sequence.to_score else sequence.length - 1
        cache = self._cache
        while len(self.running) >= self._max_sequences or not cache.admit(
            sequence, cache.match_prefix(sequence, reusable)
        ):
            if place == len(self.running):
                return False
            self._preempt()
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
            self.counts.prompt_tokens += len(sequence.tokens)
            self.counts.cached_tokens += sequence.num_cached
        self._waiting.remove(sequence)
        self.running.insert(place, sequence)
        return True

    def _allocate(self, sequence: Sequence) -> bool:
        """Makes room for a running sequence's next step by preempting the last ones. False if it is among them."""
        while not self._cache.allocate(sequence, sequence.num_computed, sequence.length):
            if self._preempt() is sequence:
                return False
        return True

    def _preempt(self) -> Sequence:
        last = self.running.pop()
        self._cache.free(last)
        self.add(last)
        self.counts.preemptions += 1
        return last

    def _share(self, place: int, budget: int) -> int:
        """A prompt leaves a token of the budget for each decoding sequence behind it, up to half of the budget."""
        if self.running[place].is_decoding:
            return budget
        return budget - min(sum(each.is_decoding for each in self.running[place + 1 :]), budget // 2)

    def _next_chunk(self, sequence: Sequence, budget: int, score_budget: int) -> Chunk:
        start, wanted = sequence.num_computed, sequence.to_score
        end = min(sequence.length, start + budget)
        if len(wanted) > score_budget:
            end = min(end, wanted.start + score_budget)
        self._cache.commit(sequence, end)
        reaches_end = end == sequence.length
        pending = sequence.pending if reaches_end else None
        return Chunk(
            sequence_id=sequence.id,
            start=start,
            tokens=sequence.tokens[start:end] + [0] * (pending is not None),
            blocks=[table.blocks for table in sequence.tables],
            num_sampled=int(reaches_end),
            scored=range(wanted.start, min(wanted.stop, end)),
            pending=pending,
            adapter=sequence.adapter,
            long_rope=sequence.long_rope,
        )
