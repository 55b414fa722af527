"""Decides which tokens each step computes.

There is no prefill phase and no decode phase. A sequence has some tokens, of which some are computed, and each step
spends one budget on the rest. Chunked prefill is a budget that runs out, a prefix hit is a head start, and preemption
sets the count back to zero.

Sequences go by priority, and then in turns: every client's first, then every client's second, and so on. That order
hands out the budget, and the last in it is the first to be preempted. The one exception is a prompt too long for a
step, which lets much shorter ones go ahead of it.
"""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from hotseat_engine.api.request import Stats
from hotseat_engine.scheduling.cache_manager import CacheManager
from hotseat_engine.scheduling.sequence import Chunk, Sequence
from hotseat_engine.scheduling.waiting import Load, WaitingQueue, shortest_first
from hotseat_engine.spec.plan import MAX_SCORED_TOKENS

# Each try to admit a sequence searches the prefix cache, so only this many may try to overtake in one step.
_MAX_OVERTAKERS = 16


@dataclass(slots=True)
class _PlannedStep:
    budget: int
    score_budget: int = MAX_SCORED_TOKENS
    place: int = 0
    """The running sequences before this index have been dealt with, and cannot be preempted in this step."""
    may_admit: bool = True
    chunks: list[tuple[Sequence, Chunk]] = field(default_factory=list)


class Scheduler:
    """The cache must have room for the longest sequence by itself. Then the first one always advances."""

    def __init__(self, cache: CacheManager, max_sequences: int, token_budget: int) -> None:
        self.num_scheduled = 0
        """Tokens in the latest step."""
        self.counts = Stats()
        self.running: list[Sequence] = []
        self._cache = cache
        self._max_sequences = min(max_sequences, cache.max_sequences)
        self._token_budget = token_budget
        self._waiting = WaitingQueue()
        self._deferred: list[Sequence] = []
        self._load: Load = Counter()
        self._admissions = itertools.count()
        self._is_sorted = True

    def add(self, sequence: Sequence) -> None:
        sequence.num_uncached = sequence.length - self._cache.match_prefix(sequence, sequence.num_reusable)
        self._waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forgets a sequence that finished or was aborted."""
        if sequence.is_running:
            self._stop_running(sequence)
            self._waiting.end_turn(sequence)
            if not self.running:
                self._cache.audit()
        else:
            self._waiting.remove(sequence)

    def recompute(self, sequence: Sequence) -> None:
        """Queues a sequence again whose tokens or salt have changed. The prefix cache gives back what still holds."""
        self.remove(sequence)
        sequence.hashes.clear()
        self.add(sequence)

    def schedule(self, drafts: Mapping[int, list[int]]) -> list[Chunk]:
        """The next step. Its tokens count as computed from now, so the caller must run it or `restart`.

        `drafts` has tokens that may come next, by sequence id. They count as computed only after `confirm`.
        """
        self._cache.begin_step()
        self._sort_running()
        while self._deferred:
            self._deferred.pop().deferred = False
        step, running = _PlannedStep(self._token_budget), self.running
        newcomer = self._waiting.first(self._load)
        while step.budget > 0:
            is_last = step.place == len(running)
            if newcomer and step.may_admit and (is_last or self._rank(newcomer) < self._rank(running[step.place])):
                if self._defer(newcomer):
                    has_seat = len(running) + len(self._deferred) < self._max_sequences
                    newcomer = self._waiting.first(self._load) if has_seat else None
                    continue
                newcomer = self._waiting.first(self._load) if self._start_newcomer(newcomer, step) else None
            if step.place == len(running) or not self._allocate(sequence := running[step.place], step):
                break
            step.place += 1
            if sequence.is_decoding:
                self._add_chunk(sequence, step, 1, step.score_budget)
                continue
            if sequence.can_step and sequence.num_unread > self._token_budget:
                self._let_shorter_overtake(sequence, step)
                newcomer = newcomer and self._waiting.first(self._load)
            self._add_chunk(sequence, step, self._prompt_budget(step), step.score_budget)
        self._add_drafts(drafts, step)
        self._cache.place(step.chunks)
        self.num_scheduled = self._token_budget - step.budget
        return [chunk for _, chunk in step.chunks]

    def confirm(self, sequence: Sequence) -> None:
        """Ends a step that had draft tokens. Those that the caller has appended to the sequence count as computed."""
        self._cache.commit(sequence, len(sequence.tokens) - 1)
        self._cache.roll_back(sequence)

    def restart(self) -> None:
        """For a step that was scheduled but not run: forgets the cache's content, and queues every sequence again."""
        while self.running:
            self._preempt(self.running[-1])
        self._cache.clear()

    def stats(self) -> Stats:
        return replace(
            self.counts,
            running=len(self.running),
            waiting=len(self._waiting),
            cache_usage=self._cache.usage(),
            step_tokens=self.num_scheduled,
        )

    def _rank(self, sequence: Sequence) -> tuple[int, int]:
        """Its priority and its turn. A waiting sequence would come after all that its client runs."""
        turn = sequence.turn if sequence.is_running else self._load[sequence.priority, sequence.client]
        return sequence.priority, turn

    def _sort_running(self) -> None:
        if self._is_sorted:
            return
        self._is_sorted, self._load = True, Counter()
        self.running.sort(key=lambda sequence: sequence.admission)
        for sequence in self.running:
            sequence.turn = self._load[sequence.priority, sequence.client]
            self._load[sequence.priority, sequence.client] += 1
        self.running.sort(key=self._rank)

    def _defer(self, sequence: Sequence) -> bool:
        """Has a waiting sequence sit out this step, if it would otherwise compute the same prefix as another does."""
        if self._cache.request_prefix(sequence):
            sequence.deferred = True
            self._deferred.append(sequence)
        return sequence.deferred

    def _start_newcomer(self, newcomer: Sequence, step: _PlannedStep) -> bool:
        """If the first waiting sequence finds no room, the room that comes free is kept for it."""
        if self._prompt_budget(step) <= 0:
            return False
        if self._admit(newcomer, step):
            return True
        # Short prompts may use the room meanwhile, but only until all that came before the long one have finished.
        is_long = newcomer.length > self._token_budget and len(self.running) < self._max_sequences
        if is_long and any(each.id < newcomer.id for each in self.running):
            self._let_shorter_overtake(newcomer, step)
        return False

    def _let_shorter_overtake(self, long: Sequence, step: _PlannedStep) -> None:
        """Gives up to half of the budget to prompts of less than half the length, shortest first and in turns.

        Prompts of similar length gain nothing from sharing steps, and would each compute a prefix that they share.
        """
        budget, score_budget = self._prompt_budget(step) // 2, step.score_budget // 2
        for sequence in self._overtakers(long, step) if budget > 0 else ():
            if sequence.is_running:
                self.running.remove(sequence)
                self.running.insert(step.place, sequence)
                self._is_sorted = False
            else:
                # A long prompt that waits for room would preempt a sequence of a later turn again at once.
                may_start = step.may_admit and (long.is_running or self._rank(sequence) <= self._rank(long))
                if not may_start or self._defer(sequence) or not self._admit(sequence, step):
                    continue
            if not self._allocate(sequence, step):
                return
            step.place += 1
            if chunk := self._add_chunk(sequence, step, budget, score_budget):
                budget, score_budget = budget - len(chunk.tokens), score_budget - len(chunk.scored)
            if budget == 0:
                return

    def _overtakers(self, long: Sequence, step: _PlannedStep) -> list[Sequence]:
        limit = (long.num_unread if long.is_running else long.length) // 2
        begun = (each for each in self.running[step.place :] if each.priority == long.priority and not each.is_decoding)
        others = itertools.chain(begun, self._waiting.with_priority(long.priority))
        shorter = (each for each in others if each.num_unread < limit and each is not long and each.can_step)
        return shortest_first(shorter)[:_MAX_OVERTAKERS]

    def _admit(self, sequence: Sequence, step: _PlannedStep) -> bool:
        """Starts a sequence at the step's place, and preempts sequences of a later rank if it needs their room."""
        cache = self._cache
        while len(self.running) >= self._max_sequences or not cache.admit(
            sequence, cache.match_prefix(sequence, sequence.num_reusable)
        ):
            if (victim := self._victim_for(sequence, step)) is None:
                return False
            self._preempt(victim)
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
            self.counts.prompt_tokens += len(sequence.tokens)
            self.counts.cached_tokens += sequence.num_cached
        sequence.admission, sequence.turn = next(self._admissions), self._load[sequence.priority, sequence.client]
        self._load[sequence.priority, sequence.client] += 1
        self._waiting.remove(sequence)
        self.running.insert(step.place, sequence)
        sequence.is_running, self._is_sorted = True, False
        return True

    def _victim_for(self, newcomer: Sequence, step: _PlannedStep) -> Sequence | None:
        rank = self._rank(newcomer)
        later = [each for each in reversed(self.running[step.place :]) if self._rank(each) > rank]
        if not later or later[0].priority > newcomer.priority or len(self.running) >= self._max_sequences:
            return next(iter(later), None)
        # Blocks are short. They come from the client that holds the most tokens, if it is left with no fewer than the
        # newcomer's, so that one long prompt cannot stall many short streams.
        held = Counter[str]()
        for each in self.running:
            held[each.client] += each.length
        victim = max(later, key=lambda each: held[each.client])
        return victim if held[victim.client] - victim.length >= held[newcomer.client] + newcomer.length else None

    def _allocate(self, sequence: Sequence, step: _PlannedStep) -> bool:
        """Makes room for a running sequence's next step by preempting the last ones. False if it is among them."""
        while not self._cache.allocate(sequence, sequence.num_computed, sequence.length):
            # A step that had to preempt has no room for newcomers.
            step.may_admit = False
            self._preempt(last := self.running[-1])
            if last is sequence:
                return False
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._stop_running(sequence)
        self.add(sequence)
        self.counts.preemptions += 1

    def _stop_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._cache.free(sequence)
        self._load[sequence.priority, sequence.client] -= 1
        sequence.is_running, self._is_sorted = False, False

    def _prompt_budget(self, step: _PlannedStep) -> int:
        """Prompts leave a token for each decoding sequence behind them, up to half of the whole budget."""
        decoding = sum(each.is_decoding and each.can_step for each in self.running[step.place :])
        return step.budget - min(decoding, self._token_budget // 2)

    def _add_chunk(self, sequence: Sequence, step: _PlannedStep, budget: int, score_budget: int) -> Chunk | None:
        start, wanted = sequence.num_computed, sequence.to_score
        if budget <= 0 or not sequence.can_step or (wanted and not score_budget):
            return None
        end = min(sequence.length, start + budget)
        if len(wanted) > score_budget:
            end = min(end, wanted.start + score_budget)
        self._cache.commit(sequence, end)
        reaches_end = end == sequence.length
        pending = sequence.pending if reaches_end else None
        chunk = Chunk(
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
        step.chunks.append((sequence, chunk))
        step.budget -= len(chunk.tokens)
        step.score_budget -= len(chunk.scored)
        return chunk

    def _add_drafts(self, drafts: Mapping[int, list[int]], step: _PlannedStep) -> None:
        """Draft tokens come last, so that they get only the budget and the room that no sequence needs."""
        for sequence, chunk in step.chunks:
            if chunk.num_sampled and (own := drafts.get(sequence.id, [])[: step.budget]):
                count = self._cache.allocate_drafts(sequence, chunk.start, len(own))
                chunk.tokens += own[:count]
                chunk.num_sampled += count
                step.budget -= count
